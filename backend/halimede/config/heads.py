"""The configs of trained draft heads, EAGLE-3 and DFlash, in their authors' layouts and in that of `speculators`.

A head's Checkpoint has its layers' settings as an ordinary model's, its own vocabulary's size, and the rest under KEY.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from halimede.config.checkpoint import Checkpoint
from halimede.protocol.errors import LoadError, first_problem

KEY = "draft_head"
METHODS = ("eagle3", "dflash")

_OTHER_KINDS = re.compile(r"eagle|medusa|speculator|dflash|dspark|mtp", re.IGNORECASE)


class HeadSettings(BaseModel):
    method: Literal["eagle3", "dflash"]
    taps: list[NonNegativeInt]  # it reads the inputs of these layers of the target; that of the first is the embedding
    target_vocab_size: PositiveInt
    target_hidden_size: PositiveInt
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    block_size: PositiveInt = 1
    mask_token_id: NonNegativeInt | None = None
    sample_from_anchor: bool = False
    sliding_window_non_causal: bool = True

    @property
    def block_tokens(self) -> int:
        """That one pass guesses, if it runs a block. Else 0."""
        return self.block_size - (not self.sample_from_anchor) if self.method == "dflash" else 0


def head_settings(checkpoint: Checkpoint) -> HeadSettings | None:
    return HeadSettings(**checkpoint.config[KEY]) if KEY in checkpoint.config else None


def head_method(config: dict[str, Any]) -> str | None:
    """None for an ordinary model. It may be a method that is not in METHODS."""
    names = f"{config.get('model_type')} {config.get('architectures')}"
    if kind := config.get("speculators_model_type"):
        return str(kind)
    if "DFlashDraftModel" in names:
        return "dspark" if config.get("markov_rank") else "dflash"
    if "eagle3" in names.lower() or "draft_vocab_size" in config:
        return "eagle3"
    found = _OTHER_KINDS.search(names)
    return found and {"dflash": "dflash2"}.get(found[0].lower(), found[0].lower())


def open_head(path: Path, given: dict[str, Any], target: Checkpoint) -> Checkpoint:
    """Raises LoadError, also where the config shows that it was made for another model."""
    layers, text, method = given.get("transformer_layer_config", given), target.text_config, head_method(given)
    if text.get("model_type") == "nemotron_h":
        raise LoadError("Nemotron-H takes no draft head, since its layers run in pairs and a head reads single ones")
    depth = text.get("num_hidden_layers") or text.get("n_layer") or 0
    try:
        own = given | (given.get("eagle_config") or {}) | (given.get("dflash_config") or {})
        facts = {"method": method, "taps": _taps(own, depth), "target_vocab_size": layers.get("vocab_size")}
        facts["target_hidden_size"] = own.get("target_hidden_size") or layers.get("hidden_size")
        head = HeadSettings.model_validate(own | facts)
        trained_for = ((given.get("speculators_config") or {}).get("verifier") or {}).get("architectures")
    except ValidationError as error:
        raise LoadError("{}: {}: {}".format(path / "config.json", *first_problem(error))) from None
    except (TypeError, AttributeError) as error:
        raise LoadError(f"{path / 'config.json'}: is no config of a draft head: {error}") from None
    sizes = {
        "hidden_size": (head.target_hidden_size, text.get("hidden_size") or text.get("n_embd")),
        "vocab_size": (head.target_vocab_size, target.vocab_size),
        "number of layers": (own.get("num_target_layers") or max(*head.taps, depth), depth),
        "architectures": (trained_for, target.config.get("architectures") if trained_for else trained_for),
    }
    for name, (wanted, found) in sizes.items():
        if wanted != found and found is not None:
            raise LoadError(f"it is a head for a model whose {name} is {wanted!r:.80}, and this one's is {found!r:.80}")
    if method == "dflash" and not (head.block_tokens and head.mask_token_id in range(target.vocab_size)):
        raise LoadError(f"{path / 'config.json'}: needs a block_size above 1, and a mask_token_id of the vocabulary")
    vocab_size = given.get("draft_vocab_size") or target.vocab_size
    config = _as_a_model(layers, head) | {
        KEY: head.model_dump(),
        "vocab_size": vocab_size,
        "tie_word_embeddings": False,
    }
    config |= {key: given[key] for key in ("quantization_config", "dtype", "torch_dtype") if key in given}
    return replace(target, path=path, config=config, vocab_size=vocab_size, adapter=None, text_only=True)


def _taps(own: dict[str, Any], depth: int) -> Any:
    if "target_layer_ids" in own:  # these count outputs
        return [layer + 1 for layer in own["target_layer_ids"]]
    given = own.get("eagle_aux_hidden_state_layer_ids") or own.get("aux_hidden_state_layer_ids")
    return given or [2, depth // 2, depth - 3]


def _as_a_model(layers: dict[str, Any], head: HeadSettings) -> dict[str, Any]:
    kind, slides = layers.get("model_type", "llama"), "sliding_attention" in (layers.get("layer_types") or ())
    if head.method == "dflash" or kind == "qwen3":
        head_dim = layers.get("head_dim") or (None if kind == "qwen3" else _usual_head_dim(layers))
        return (
            layers
            | {"model_type": "qwen3", "use_sliding_window": slides}
            | ({"head_dim": head_dim} if head_dim else {})
        )
    if kind != "llama":
        raise LoadError(f"its layers are {kind!r:.80}, and only those of llama and qwen3 are read")
    return layers | {"model_type": "ministral" if slides else "llama"}


def _usual_head_dim(layers: dict[str, Any]) -> int | None:
    width, heads = layers.get("hidden_size"), layers.get("num_attention_heads")
    return width // heads if isinstance(width, int) and isinstance(heads, int) and heads else None
