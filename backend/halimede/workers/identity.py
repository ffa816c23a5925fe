"""What must be equal on all the nodes of a model, and on servers that share KV blocks."""

import json
from importlib.metadata import PackageNotFoundError, version

from halimede.config.caches import content_digests
from halimede.config.checkpoint import Checkpoint, rope_settings
from halimede.config.engine import AT_LOAD, EngineConfig
from halimede.config.kv_transfer import read_transfer
from halimede.config.layout import Layout
from halimede.config.lora import lora_limits
from halimede.config.speculation import open_draft, read_speculation
from halimede.version import __version__

_OWN_SETTINGS = {
    *("model", "revision", "tokenizer", "chat_template", "mmproj"),  # paths and names; the files are compared
    *("served_model_name", "served_model_aliases", "download_dir", "generation_config"),
    *("speculative_config", "draft_model"),
    *("node_rank", "master_addr", "master_port", "device_ids", "threads", "response_rate"),
    *("kv_transfer_config", "lora_modules", "allow_runtime_lora_updating"),
    *("allowed_media_domains", "allowed_local_media_path", "limit_mm_per_prompt", "mm_processor_kwargs"),
    *("max_image_pixels", "max_image_bytes", "media_timeout"),  # only node 0 reads images
    *("max_video_bytes", "max_video_seconds", "max_video_frames", "max_decoded_pixels", "video_timeout"),
    *("scheduling_policy", "max_tokenize_tokens", "enable_log_requests", "enable_log_outputs", "max_log_len"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "swap_space"),  # the ranks agree on the smallest cache
    *(
        "enable_rollout_api",
        "weight_transfer_config",
        "kv_offloading_path",
        "kv_offloading_disk_size",
        "shutdown_timeout",
    ),
}


def identity(config: EngineConfig, checkpoint: Checkpoint, layout: Layout) -> dict[str, str]:
    """Named facts, as text."""
    facts = {f"the version of {package}": _version(package) for package in ("halimede", "torch")}
    settings = config.model_dump(exclude=_OWN_SETTINGS) | {"nnodes": layout.nnodes}
    facts |= {name: json.dumps(value) for name, value in settings.items()}
    facts["kv_transfer_config"] = str((transfer := read_transfer(config)) and (transfer.consumes, transfer.protocol))
    facts["the room for adapters"] = str(lora_limits(config, checkpoint))
    speculation = read_speculation(config)
    if (draft := open_draft(config, checkpoint, speculation)) and (own := speculation.draft):
        facts["the draft's settings"] = json.dumps([own.quantization, draft.max_model_len, speculation.draft_ranks])
        facts |= {f"the draft's {name.removeprefix('the ')}": value for name, value in _files(own, draft).items()}
    return facts | _files(config, checkpoint)


def cache_identity(config: EngineConfig, checkpoint: Checkpoint) -> dict[str, str]:
    """What must be equal on two servers, for the KV blocks of one to be right on the other."""
    facts = {"the version of halimede": __version__}
    facts["quantization"] = config.quantization if config.quantization in AT_LOAD else "as stored"
    facts["mm_processor_kwargs"] = json.dumps(config.mm_processor_kwargs or {}, sort_keys=True)
    if rope_settings(checkpoint.text_config).get("rope_type") in ("dynamic", "longrope"):  # these follow the length
        facts["max_model_len"] = str(checkpoint.max_model_len)
    return facts | _files(config, checkpoint)


def _files(config: EngineConfig, checkpoint: Checkpoint) -> dict[str, str]:
    facts = {}
    for key, value in checkpoint.config.items():
        if key not in ("_name_or_path", "transformers_version"):
            facts[f"{key} in config.json"] = json.dumps(value, sort_keys=True)
    if config.load_format != "dummy":
        from halimede.models.weights.files import weight_files  # it brings in torch

        facts |= {
            f"the content of {file.name}": digest[:16]
            for file, digest in content_digests(weight_files(checkpoint.path)).items()
        }
    return facts


def _version(package: str) -> str:
    try:
        return version(package).partition("+")[0]
    except PackageNotFoundError:  # run from a checkout
        return "unknown"
