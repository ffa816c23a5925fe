"""The tensors that a checkpoint may hold without their being read. Any other that nothing reads stops the load."""

import re

from halimede.config.checkpoint import Checkpoint

TOWER = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector|mm_projector|connector|patch_merge_mlp)\."
)
"""The start of a name in an encoder of images or sound."""

# Buffers that older libraries saved, and that config.json implies. The last are causal masks.
_DERIVED = re.compile(
    r"inv_freq$|\.(position_ids|token_type_ids|cos_cached|sin_cached)$|^rope_(freqs|factors_long|factors_short)\.weight$"
    r"|\.(attn|attention)\.(masked_)?bias$"
)
_MTP = re.compile(r"(model\.)?mtp(_layers)?\.")
_LAYER = re.compile(r"[\w.]*?layers\.(\d{1,9})\.")
_TRAINING_HEADS = re.compile(r"(v_head|value_head|multiple_choice_head)\.")
_TOKEN_HEADS = re.compile(r"((language_model\.)?lm_head|cls|decoder)\.")
_LABEL_HEADS = re.compile(r"(score|classifier|qa_outputs|head)\.")
_POOLER = re.compile(r"(bert\.|roberta\.|mpnet\.|nomic_bert\.)?pooler\.")


def is_derived(name: str) -> bool:
    return bool(_DERIVED.search(name))


def is_idle(name: str, checkpoint: Checkpoint) -> bool:
    """Whether leaving it out changes no result. An encoder that is loaded checks its own tensors."""
    if is_derived(name) or TOWER.match(name) or _TRAINING_HEADS.match(name) or _of_mtp_head(name, checkpoint):
        return True
    pooling = checkpoint.pooling
    if pooling is None:
        return bool(_LABEL_HEADS.match(name))
    if pooling.tokens:  # its score comes from rows of the token head
        return bool(_LABEL_HEADS.match(name) or (_TOKEN_HEADS.match(name) and not name.endswith("bias")))
    return bool(
        _TOKEN_HEADS.match(name) or _POOLER.match(name) or (pooling.task == "embed" and _LABEL_HEADS.match(name))
    )


def _of_mtp_head(name: str, checkpoint: Checkpoint) -> bool:
    """It only drafts. Some checkpoints store it as further layers."""
    layers, heads = (checkpoint.text_config.get(key) for key in ("num_hidden_layers", "num_nextn_predict_layers"))
    layer = _LAYER.match(name)
    if layer and isinstance(layers, int) and isinstance(heads, int):
        return layers <= int(layer[1]) < layers + heads or bool(_MTP.match(name))
    return bool(_MTP.match(name))
