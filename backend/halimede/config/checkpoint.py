"""Finds a checkpoint and reads its small files. No weights are read here."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halimede.config.engine import EngineConfig
from halimede.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_model
from halimede.config.pooling import LEARNED_POSITIONS, Pooling, read_pooling
from halimede.config.text import read_json
from halimede.protocol.errors import LoadError
from halimede.protocol.weights import WeightUpdate

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")

_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")
_ROPE_KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")  # under a new scaling
_LABEL_HEAD = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")
_OFTEN_TEXT = (
    "gemma3",
    "gemma4",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
)  # their fine-tunes often lack the files for images


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder, and what every layer needs to know about it under the given settings."""

    path: Path
    config: dict[str, Any]  # config.json
    generation: dict[str, Any]  # generation_config.json, or nothing
    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]
    overridden: bool = False  # `config` is not the file's
    text_only: bool = False  # no image or video will come
    adapter: Path | None = None  # the folder of a LoRA adapter that is part of the model
    pooling: Pooling | None = None  # None for a model that generates
    update: WeightUpdate | None = None

    @property
    def weights_path(self) -> Path:
        return Path(self.update.folder) if self.update else self.path

    @property
    def text_config(self) -> dict[str, Any]:
        return _text_config(self.config)

    def for_transformers(self, trust_remote_code: bool) -> Any:
        """`config`, in transformers' class for it."""
        from transformers import AutoConfig

        stored = AutoConfig.from_pretrained(self.path, trust_remote_code=trust_remote_code)
        if not self.overridden:
            return stored
        changed = type(stored).from_dict(json.loads(json.dumps(self.config)))
        changed.name_or_path = stored.name_or_path
        return changed

    def refusal(self, reason: str) -> LoadError:
        """Why this model cannot run, under the name of its architecture."""
        names = f"model_type {self.config.get('model_type')!r}, architectures {self.config.get('architectures')}"
        return LoadError(f"{self.path} ({names}) cannot run: {reason}")


def open_checkpoint(settings: EngineConfig, weights: bool = True) -> Checkpoint:
    """Without `weights`, none are downloaded, so the result serves to check the model and not to load it."""
    path = find_model(settings, weights)
    adapter = path if (path / ADAPTER_CONFIG).exists() else None
    path = _base_of(path, settings, weights) if adapter and not (path / "config.json").exists() else path
    config = _completed(read_json(path / "config.json"), path)
    config = _overridden(_as_classifier(config, adapter) if adapter else config, settings.hf_overrides or {})
    has_generation = (path / "generation_config.json").exists()
    generation = read_json(path / "generation_config.json") if has_generation else {}
    text = _text_config(config)
    vocab_size = text.get("vocab_size", text.get("padded_vocab_size"))
    if type(vocab_size) is not int or vocab_size < 1:
        raise LoadError(f"{path / 'config.json'}: vocab_size must be a positive integer (got {vocab_size!r})")
    ends = _end_tokens(text, path / "config.json") | _end_tokens(config, path / "config.json")
    ends |= _end_tokens(generation, path / "generation_config.json")
    in_vocabulary = frozenset(token for token in ends if 0 <= token < vocab_size)
    length, overridden = _max_model_len(text, settings), bool(settings.hf_overrides)
    if pooling := read_pooling(path, config, settings):
        length = _pooled_length(config, settings, length, pooling)
    text_only = bool(pooling) or _text_only(config, path, settings)
    return Checkpoint(
        path, config, generation, vocab_size, length, in_vocabulary, overridden, text_only, adapter, pooling
    )


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """RoPE settings in one shape, from the old layout (rope_theta, rope_scaling) or the new (rope_parameters)."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise LoadError(f"config.json: rope_scaling and rope_parameters must be objects (got {given!r})")
    outer = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    merged = {key: config.get(key) for key in outer} | {key: value for key, value in given.items() if value is not None}
    kind = given.get("rope_type") or given.get("type") or "default"
    merged["rope_type"] = "default" if kind == "mrope" else kind  # Qwen2.5-VL's name for three axes with no scaling
    return {key: value for key, value in merged.items() if value is not None}


def _base_of(adapter: Path, settings: EngineConfig, weights: bool) -> Path:
    about = read_json(adapter / ADAPTER_CONFIG)
    name, revision = about.get("base_model_name_or_path"), about.get("revision")
    try:
        if not (name and isinstance(name, str) and isinstance(revision, str | None)):
            raise LoadError("it is not named")
        return find_model(settings.model_copy(update={"model": name, "revision": revision}), weights)
    except LoadError as error:
        advice = "serve the base, and give the adapter with --lora-modules"
        raise LoadError(f"{adapter / ADAPTER_CONFIG}: its base model cannot be had ({error}); {advice}") from None


def _as_classifier(config: dict[str, Any], adapter: Path) -> dict[str, Any]:
    """An adapter for classification brings its own head, whose shape alone tells the number of labels."""
    if read_json(adapter / ADAPTER_CONFIG).get("task_type") != "SEQ_CLS":
        return config
    config = config | {"architectures": ["PeftModelForSequenceClassification"]}
    if not (file := adapter / ADAPTER_WEIGHTS[0]).exists():
        return config

    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "np") as tensors:
            heads = [name for name in tensors.keys() if _LABEL_HEAD.search(name)]  # noqa: SIM118 (it is no dict)
            labels = tensors.get_slice(heads[0]).get_shape()[:1] if heads else []
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{file}: truncated, or not safetensors: {error}") from None
    if not labels or labels == [len(config.get("id2label") or ())]:
        return config
    return config | {"num_labels": labels[0], "id2label": {}}


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A nested config is updated key by key, and gets those top-level keys that only it has."""
    result, rest = dict(config), dict(overrides)
    if isinstance(text := config.get("text_config"), dict):
        own = {key: rest.pop(key) for key in overrides if key not in config and (key in text or key in _ROPE_KEYS)}
        result["text_config"] = _overridden(text, own)
    if rope := {key: rest.pop(key) for key in _ROPE_KEYS if key in rest}:  # the file may have either layout
        merged = _overridden_rope(config, rope)
        result = {key: value for key, value in result.items() if key not in _ROPE_KEYS} | {"rope_parameters": merged}
    for key, value in rest.items():
        nested = key.endswith("_config") and key != "quantization_config" and isinstance(result.get(key), dict)
        result[key] = _overridden(result[key], value) if nested and isinstance(value, dict) else value
    return result


def _overridden_rope(config: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    """Where each kind of layer has settings of its own, plain overrides are for the layers that see everything."""
    stored = rope_settings(config)
    given = rope_settings({"rope_scaling": rope.get("rope_scaling", rope.get("rope_parameters"))})
    if isinstance(full := stored.get("full_attention"), dict) and "full_attention" not in given:
        kinds = {kind: own for kind, own in stored.items() if isinstance(own, dict)}
        return kinds | {"full_attention": _overridden_rope({"rope_parameters": full}, rope)}
    scaling = rope.get("rope_scaling", rope.get("rope_parameters", stored))
    kept = {key: value for key, value in stored.items() if key in _ROPE_KEPT}
    return kept | rope_settings({"rope_scaling": scaling}) | {key: rope[key] for key in rope.keys() & {"rope_theta"}}


def _completed(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """A nested text_config may hold only what differs from transformers' defaults."""
    text = config.get("text_config")
    if text is not None and not isinstance(text, dict):
        raise LoadError(f"{path / 'config.json'}: text_config must be an object (got {text!r})")
    if not text or "vocab_size" in text:
        return config

    from transformers import AutoConfig

    try:
        whole = AutoConfig.from_pretrained(path, trust_remote_code=False).get_text_config().to_dict()
    except Exception as error:  # each model's config raises what it likes
        raise LoadError(f"{path / 'config.json'}: text_config has no vocab_size, and no default: {error}") from None
    return config | {"text_config": whole}


def _pooled_length(config: dict[str, Any], settings: EngineConfig, length: int, pooling: Pooling) -> int:
    if config.get("model_type") in LEARNED_POSITIONS:  # all but BERT skip some
        pad = config.get("pad_token_id")
        skipped = 0 if config["model_type"] == "bert" else 1 + (pad if isinstance(pad, int) else 1)
        most = (config.get("max_position_embeddings") or 512) - skipped
        if settings.max_model_len and length > most:
            raise LoadError(f"max_model_len: this encoder has embeddings for {most} positions only")
        length = min(length, most)
    return length if settings.max_model_len else min(length, pooling.length or length)


def _text_only(config: dict[str, Any], path: Path, settings: EngineConfig) -> bool:
    if not (settings.image_limit or settings.video_limit):
        return True
    sees = "vision_config" in config and any(path.glob("*processor_config.json"))
    return not sees and config.get("model_type") in _OFTEN_TEXT


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("text_config") or config


def _end_tokens(values: dict[str, Any], file: Path) -> set[int]:
    value = values.get("eos_token_id")
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in tokens):
        raise LoadError(f"{file}: eos_token_id must be an integer or a list of them (got {value!r})")
    return set(tokens)


def _max_model_len(config: dict[str, Any], settings: EngineConfig) -> int:
    trained = next((config[key] for key in _LENGTH_KEYS if config.get(key)), None)
    if trained is None:
        return settings.max_model_len or 2048
    if not isinstance(trained, int) or trained < 2:
        raise LoadError(f"config.json: max_position_embeddings must be an integer above 1 (got {trained!r})")
    rope, limit = rope_settings(config), trained
    if "full_attention" in rope:
        rope = rope_settings({"rope_parameters": rope["full_attention"]})
    if rope["rope_type"] in ("linear", "dynamic", "yarn") and isinstance(rope.get("factor"), int | float):
        original = rope.get("original_max_position_embeddings", trained) if rope["rope_type"] == "yarn" else trained
        try:
            limit = max(trained, int(float(original) * rope["factor"]))
        except (TypeError, ValueError, OverflowError) as error:
            raise LoadError(f"config.json: bad RoPE settings {rope!r:.200}: {error}") from None
    if settings.max_model_len is None:
        return trained
    if settings.max_model_len > limit and not settings.allow_long_max_model_len:
        raise LoadError(
            f"max_model_len: {settings.max_model_len} is above the model's limit of {limit}; "
            "set allow_long_max_model_len to allow it, or for a command VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"
        )
    return settings.max_model_len
