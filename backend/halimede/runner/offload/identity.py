"""All that the bytes of a page depend on, beside the tokens, images, adapter and salt that its hash covers."""

import hashlib
import json

import torch

from halimede.config.caches import code_digest, content_digests
from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.speculation import open_draft, read_speculation
from halimede.kernels.gpu.card import find_card
from halimede.models.weights.files import weight_files
from halimede.runner.model import Model

_SETTINGS = {
    *("quantization", "load_format", "attn", "model_impl", "enable_expert_parallel", "mm_processor_kwargs"),
    *("speculative_config", "draft_model", "self_draft"),  # a head keeps its input in the model's blocks
}


def describe_weights(config: EngineConfig, checkpoint: Checkpoint) -> list[str]:
    """Only a tier that outlives the weights needs it. An update comes too often for its files to be read twice."""
    if not config.kv_offloading_path:
        return []
    draft = open_draft(config, checkpoint, read_speculation(config))
    found = list(checkpoint.update.fingerprints) if checkpoint.update else []
    for each in filter(None, (checkpoint, draft)):
        found.append(json.dumps(each.config, sort_keys=True))
        if not each.update and config.load_format != "dummy":
            found += content_digests(weight_files(each.path)).values()
    return found


def describe_blocks(weights: list[str], config: EngineConfig, model: Model) -> bytes:
    if not config.kv_offloading_path:
        return b""
    platform, kernels = model.platform, model.kernels
    hardware = find_card(platform.device) if platform.device.type != "cpu" else platform.kernels_name
    facts = [weights, config.model_dump(include=_SETTINGS), model.checkpoint.max_model_len, model.rank.parallel]
    facts += [platform.kind, platform.precision, hardware, torch.__version__]
    facts += [kernels.layout.name, kernels.batch.groups, list(model.block_bytes.values())]
    return hashlib.sha256(ascii(facts).encode() + code_digest("kernels", "models", "vision", "runner")).digest()
