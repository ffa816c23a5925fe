"""Random draft heads, laid out as EAGLE's and DFlash's authors publish theirs."""

import json

import torch
from safetensors.torch import save_file

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig

LAYERS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96}


def write_head(folder, target, method, **changes):
    text, generator = open_checkpoint(EngineConfig(model=str(target))).text_config, torch.Generator().manual_seed(0)
    width, vocabulary = text["hidden_size"], text["vocab_size"]
    depth = text.get("num_hidden_layers") or len(text["layers_block_type"])
    config = LAYERS | {"hidden_size": width, "vocab_size": vocabulary}
    shapes = {"fc": (width, 3 * width), "norm": (width,)}
    if method == "eagle3":
        config |= {"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 300}
        config |= {"num_hidden_layers": 1, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, depth]}}
        shapes |= {"lm_head": (300, width), "midlayer.hidden_norm": (width,)} | _layer("midlayer.", width, 2 * width)
    else:
        config |= {
            "model_type": "qwen3",
            "architectures": ["DFlashDraftModel"],
            "num_hidden_layers": 2,
            "block_size": 5,
        }
        config |= {
            "num_target_layers": depth,
            "dflash_config": {"target_layer_ids": [0, 1, depth - 1], "mask_token_id": 9},
        }
        shapes |= {"hidden_norm": (width,)} | _layer("layers.0.", width, width) | _layer("layers.1.", width, width)
        shapes |= {f"layers.{layer}.self_attn.{part}_norm": (16,) for layer in range(2) for part in "qk"}
    tensors = {
        f"{name}.weight": 0.15 * torch.randn(shape, generator=generator) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    if method == "eagle3":  # the first hundred tokens, and then every other one
        offsets = (torch.arange(300) - 100).clamp(min=0)
        known = torch.zeros(vocabulary, dtype=torch.bool).index_fill_(0, offsets + torch.arange(300), True)
        tensors |= {"d2t": offsets, "t2d": known}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def _layer(prefix, width, inputs):
    shapes = {"input_layernorm": (width,), "post_attention_layernorm": (width,), "self_attn.o_proj": (width, 64)}
    shapes |= {f"self_attn.{part}_proj": (size, inputs) for part, size in zip("qkv", (64, 32, 32), strict=True)}
    shapes |= {"mlp.gate_proj": (96, width), "mlp.up_proj": (96, width), "mlp.down_proj": (width, 96)}
    return {prefix + name: shape for name, shape in shapes.items()}
