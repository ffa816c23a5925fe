"""Finds a checkpoint and reads its small files. No weights are read here."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halimede.config.engine import EngineConfig
from halimede.config.hub import find_model
from halimede.config.text import read_text
from halimede.protocol.errors import LoadError

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder, and what every layer needs to know about it under the given settings."""

    path: Path
    config: dict[str, Any]  # config.json
    generation: dict[str, Any]  # generation_config.json, or nothing
    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]

    @property
    def text_config(self) -> dict[str, Any]:
        return _text_config(self.config)

    def refusal(self, reason: str) -> LoadError:
        """Why this model cannot run, under the name of its architecture."""
        names = f"model_type {self.config.get('model_type')!r}, architectures {self.config.get('architectures')}"
        return LoadError(f"{self.path} ({names}) cannot run: {reason}")


def open_checkpoint(settings: EngineConfig) -> Checkpoint:
    path = find_model(settings)
    if (path / "adapter_config.json").exists():
        raise LoadError(
            f"{path / 'adapter_config.json'}: LoRA adapters are not supported, and the model would answer without this "
            "one; merge it into the weights with PEFT's merge_and_unload, or remove the file to serve the base model"
        )
    config = _completed(read_json(path / "config.json"), path)
    has_generation = (path / "generation_config.json").exists()
    generation = read_json(path / "generation_config.json") if has_generation else {}
    text = _text_config(config)
    vocab_size = text.get("vocab_size", text.get("padded_vocab_size"))
    if type(vocab_size) is not int or vocab_size < 1:
        raise LoadError(f"{path / 'config.json'}: vocab_size must be a positive integer (got {vocab_size!r})")
    ends = _end_tokens(text, path / "config.json") | _end_tokens(config, path / "config.json")
    ends |= _end_tokens(generation, path / "generation_config.json")
    in_vocabulary = frozenset(token for token in ends if 0 <= token < vocab_size)
    return Checkpoint(path, config, generation, vocab_size, _max_model_len(text, settings), in_vocabulary)


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, in any encoding that `read_text` knows."""
    try:
        value = json.loads(read_text(path))
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path}: expected a JSON object")
    return value


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """RoPE settings in one shape, from the old layout (rope_theta, rope_scaling) or the new (rope_parameters)."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise LoadError(f"config.json: rope_scaling and rope_parameters must be objects (got {given!r})")
    outer = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    merged = {key: config.get(key) for key in outer} | {key: value for key, value in given.items() if value is not None}
    merged["rope_type"] = given.get("rope_type") or given.get("type") or "default"
    return {key: value for key, value in merged.items() if value is not None}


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
            "set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to allow it"
        )
    return settings.max_model_len
