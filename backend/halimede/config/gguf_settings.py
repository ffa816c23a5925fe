"""Translates a GGUF header's keys into config.json and the other small files."""

from typing import Any

from halimede.config.gguf_architectures import model_config
from halimede.config.gguf_keys import Keys

TOKENIZER = "gguf_tokenizer.json"  # the header's own keys, which processing/gguf_tokenizer.py builds a tokenizer from
UNAPPLIED_KEY = "gguf_unapplied"  # in generation_config.json: the header's sampling settings that Halimede lacks

_SAMPLING_KEYS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING_KEYS |= {"penalty_repeat": "repetition_penalty"}
# A header has room for one end token of each kind, so llama.cpp also knows these by their text.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|observation|>")
_CONTROL_ENDS = (
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
)  # other vocabularies have them as text
_END_KINDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_CONTROL = 3
_USUAL_IDS = {  # where the header names none
    "llama": {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "bert": {"unknown_token_id": 100, "bos_token_id": 101, "seperator_token_id": 102},
    "t5": {"unknown_token_id": 2, "eos_token_id": 1},
}


def small_files(metadata: dict[str, Any], shapes: dict[str, list[int]], rope: dict[str, list[float]]) -> dict[str, Any]:
    """Their JSON, by name. `rope` has the tensors of frequencies. Raises KeyError and ValueError."""
    vocabulary = Keys("tokenizer.ggml.", metadata).values
    vocabulary = _USUAL_IDS.get(str(vocabulary.get("model")), {}) | vocabulary
    if vocabulary.get("suppress_tokens"):
        raise ValueError("its header sets tokenizer.ggml.suppress_tokens, which Halimede does not apply")
    vocabulary["model_name"] = metadata.get("general.name", "")
    tokens = vocabulary.get("tokens", [])
    ids = {name: vocabulary.get(f"{name}_token_id") for name in ("bos", "eos", "unknown", "padding")}
    files = {
        "config.json": model_config(metadata, shapes, rope) | {"eos_token_id": _end_tokens(vocabulary)},
        "generation_config.json": _sampling_defaults(Keys("general.sampling.", metadata)),
    }
    if tokens:
        names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
        settings: dict[str, Any] = {
            name: tokens[ids[key]] for key, name in names.items() if ids[key] in range(len(tokens))
        }
        templates = Keys("tokenizer.chat_template.", metadata).values
        templates["default"] = metadata.get("tokenizer.chat_template")
        files |= {TOKENIZER: vocabulary, "tokenizer_config.json": settings | {"chat_template": templates}}
    return files


def _end_tokens(vocabulary: dict[str, Any]) -> list[int]:
    tokens = vocabulary.get("tokens", [])
    ends = {vocabulary[key] for kind in _END_KINDS if (key := f"{kind}_token_id") in vocabulary}
    ends |= {tokens.index(text) for text in _ENDS if text in tokens}
    if {"<|end|>", "<|return|>", "<|call|>"} <= set(tokens):  # gpt-oss ends each part of a reply with the first
        ends.discard(tokens.index("<|end|>"))
    kinds = zip(tokens, vocabulary.get("token_type", []), strict=False)
    ends |= {token for token, (text, kind) in enumerate(kinds) if kind == _CONTROL and text in _CONTROL_ENDS}
    return sorted(ends)


def _sampling_defaults(sampling: Keys) -> dict[str, Any]:
    unapplied = [key for key in ("mirostat", "xtc_probability", "sequence") if sampling.get(key)]
    if sampling.get("penalty_repeat", 1) != 1 and sampling.get("penalty_last_n", -1) != -1:
        unapplied.append("penalty_last_n")
    return sampling.renamed(_SAMPLING_KEYS) | ({UNAPPLIED_KEY: unapplied} if unapplied else {})
