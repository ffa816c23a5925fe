"""Adapters and pooling through the whole engine, on the gpu kernels."""

import pytest
import torch
import transformers

from halimede import LLM, SamplingParams
from tests.adapters import logprob_errors, make_adapter
from tests.checkpoints import make_checkpoint
from tests.pooling.models import TEXTS, make_pooling_model, run, vectors

pytestmark = pytest.mark.gpu
SMALL = {"dtype": "float32", "kv_cache_dtype": "float32", "num_blocks": 16, "max_model_len": 128}
SMALL |= {"max_num_batched_tokens": 64, "max_num_seqs": 4}


def with_adapter(device, model, adapter, method, *arguments):
    with LLM(model, lora_modules={"a": adapter}, **SMALL, **device.settings) as llm:
        return getattr(llm, method)(*arguments, lora_name="a")


def test_an_adapter_gives_pefts_logprobs(device, tmp_path):
    base = make_checkpoint(tmp_path / "base", num_hidden_layers=1)
    oracle = make_adapter(tmp_path / "a", base, target_modules=["q_proj", "up_proj", "embed_tokens", "lm_head"])
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    (found,) = device.run(with_adapter, device, base, tmp_path / "a", "generate", "the sea", params)
    assert logprob_errors(oracle, found).max() < 1e-3


def test_an_adapted_encoder_gives_transformers_vectors(device, tmp_path):
    make_pooling_model(base := tmp_path / "base", modes=["mean_tokens"], num_hidden_layers=1)
    oracle = make_adapter(tmp_path / "a", base, load=transformers.AutoModel.from_pretrained, target_modules=["value"])
    found = vectors(device.run(with_adapter, device, base, tmp_path / "a", "embed", TEXTS[::2]))
    wanted = torch.cat([run(oracle, base, text).last_hidden_state.mean(1) for text in TEXTS[::2]])
    assert (found - wanted).abs().max() < 1e-3
