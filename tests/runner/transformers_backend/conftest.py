import functools
import shutil
from pathlib import Path

import pytest

from tests.checkpoints import edit_json, make_checkpoint, write_tokenizer

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
MODELS = {
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2},
    "gemma3_text": {"head_dim": 16, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
    "deepseek_v3": {
        **{"q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4},
        **{"moe_intermediate_size": 32, "first_k_dense_replace": 1},
    },
    "gemma2": {"head_dim": 16, "sliding_window": 24, "attn_logit_softcapping": 2.0},
    "afmoe": {"head_dim": 16, "num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24},
    "bloom": {},
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    """The folder of a random model that has no native family. "ferry" brings its own code."""

    @functools.cache
    def build(kind):
        path = tmp_path_factory.mktemp(kind)
        if kind != "ferry":
            return make_checkpoint(path, kind, num_hidden_layers=2, **MODELS[kind])

        import torch

        from tests.runner.transformers_backend.modeling_ferry import FerryConfig, FerryForCausalLM

        torch.manual_seed(0)
        FerryForCausalLM(FerryConfig(initializer_range=0.2, max_position_embeddings=1024)).save_pretrained(path)
        shutil.copy(Path(__file__).with_name("modeling_ferry.py"), path)
        classes = {"AutoConfig": "FerryConfig", "AutoModelForCausalLM": "FerryForCausalLM"}
        edit_json(path / "config.json", auto_map={auto: f"modeling_ferry.{name}" for auto, name in classes.items()})
        write_tokenizer(path)
        return path

    return build


@pytest.fixture(scope="session", autouse=True)
def private_module_cache(tmp_path_factory):
    """transformers copies a checkpoint's code into the user's cache. Servers inherit the variable."""
    from transformers import dynamic_module_utils

    folder = str(tmp_path_factory.mktemp("modules"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", folder)
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", folder)
        yield
