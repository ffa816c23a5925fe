"""What a batch's answers depend on beside their requests, so that a run goes on only from its own."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halimede.config.caches import content_digests
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.gguf import INDEX
from halimede.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_adapter, given_tokenizer
from halimede.config.lora import named_adapters
from halimede.config.speculation import with_verifier
from halimede.models.weights.files import weight_files

# Settings that change no answer. A limit among them only makes a request fail, and those are tried again.
_NEUTRAL = {
    *("served_model_name", "served_model_aliases", "download_dir", "trust_remote_code", "allow_long_max_model_len"),
    *(
        "threads",
        "tuning_seconds",
        "enforce_eager",
        "device_ids",
        "pipeline_parallel_size",
        "data_parallel_size",
        "kv_transfer_config",
    ),
    *("nnodes", "node_rank", "master_addr", "master_port", "rank_timeout", "step_timeout", "recovery_timeout"),
    *("max_num_seqs", "max_num_batched_tokens", "max_num_prefills", "max_queue_size", "scheduling_policy"),
    *("speculative_config", "draft_model", "self_draft", "num_draft_tokens"),
    *("enable_lora", "max_loras", "max_lora_rank", "max_cpu_loras", "allow_runtime_lora_updating"),
    *("block_size", "num_blocks", "kv_cache_memory_bytes", "gpu_memory_utilization", "enable_prefix_caching"),
    *("kv_offloading_size", "kv_offloading_path", "kv_offloading_disk_size"),
    *("enable_rollout_api", "weight_transfer_config"),
    *("swap_space", "max_swaps_per_step", "response_rate", "shutdown_timeout", "max_logprobs", "max_tokenize_tokens"),
    *("allowed_media_domains", "allowed_local_media_path", "limit_mm_per_prompt", "language_model_only", "max_videos"),
    *("max_image_pixels", "max_image_bytes", "media_timeout", "max_video_bytes", "max_video_seconds"),
    *("max_video_frames", "max_decoded_pixels", "video_timeout"),
    *("enable_log_requests", "enable_log_outputs", "max_log_len"),
}
_PLACES = {"model", "revision", "tokenizer", "lora_modules", "load_format"}  # it is their files that count
_NOT_IN_0_2 = {
    *("scheduling_policy", "max_logprobs", "max_tokenize_tokens", "tuning_seconds", "cpu_products", "logprobs_mode"),
    *("enable_log_requests", "enable_log_outputs", "max_log_len"),
}
_DESCRIPTIONS = (  # the small files of a model or a tokenizer
    *("*config.json", "*tokenizer.json", "modules.json", "config_sentence_transformers.json", "[0-9]*_*/*"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*"),
)


@dataclass(frozen=True)
class Provenance:
    """The digests are hexadecimal."""

    models: dict[str | None, str]  # of the files' content: under None the model's, and by name with each adapter's
    settings: str
    changed_at: float  # when the newest of those files was written, or came to this machine
    settings_in_0_2: set[str]  # as that version put them into its ids, in each spelling

    def model_for(self, name: Any) -> str:
        return self.models[name if isinstance(name, str) and name in self.models else None]


def find_origin(config: EngineConfig) -> Provenance:
    """It downloads the model, and reads each file whose digest is not in the cache. Raises LoadError."""
    checkpoint = open_checkpoint(with_verifier(config))
    settings = config.model_dump(exclude_defaults=True, exclude=_NEUTRAL | _PLACES)
    files = _described_by(checkpoint.path, config.trust_remote_code)
    if config.load_format == "dummy":
        settings["load_format"] = "dummy"
    else:
        files += weight_files(checkpoint.path)
    if folder := given_tokenizer(config):
        files += _described_by(folder, config.trust_remote_code)
    if checkpoint.adapter:
        files += _described_by(checkpoint.adapter, False) + _adapter_files(checkpoint.adapter)
    named = {"chat_template": "", "generation_config": "generation_config.json"}  # settings that may name a file
    for name, inside in named.items():
        if (
            name in settings
            and "{" not in settings[name]
            and (file := Path(settings[name], inside).expanduser()).is_file()
        ):
            files.append(file)
            settings[name] = "a file"

    groups: dict[str | None, list[Path]] = {None: files}
    for name, source in named_adapters(config).items():
        groups[name] = files + _adapter_files(find_adapter(source, config.download_dir))
    digests = content_digests(sorted({file for group in groups.values() for file in group}))
    unpacked = checkpoint.path if (checkpoint.path / INDEX).exists() else None  # a cache, which may be newer
    given = config.model_dump_json(exclude_unset=True, exclude=_NOT_IN_0_2)
    given = given.replace('"kv_cache_dtype":"fp8"', '"kv_cache_dtype":"int8"')
    return Provenance(
        {name: _digest([digests[file] for file in group]) for name, group in groups.items()},
        _digest(settings),
        max((file.stat().st_ctime for file in digests if file.parent != unpacked), default=0),
        {given, given.replace('"num_draft_tokens":', '"speculative_tokens":')},
    )


def _described_by(folder: Path, with_code: bool) -> list[Path]:
    if (folder / INDEX).exists():  # these come from a GGUF file's header, so that file stands for them
        return weight_files(folder)
    patterns = (*_DESCRIPTIONS, "*.py") if with_code else _DESCRIPTIONS
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def _adapter_files(folder: Path) -> list[Path]:
    return [folder / name for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if (folder / name).is_file()]


def _digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
