"""Widely deployed checkpoints, cut down in size but in their published layout and format, against transformers."""

import json

import pytest
import torch

from halimede.config.engine import EngineConfig
from halimede.llm.inspection import inspect_model
from tests.config.test_cards import SAMPLES
from tests.models.published.writers import auto_class, write_published
from tests.models.ranks import llm_on_threads, open_ranks
from tests.runner.driver import all_logits, random_tokens

FOLDERS = sorted(path.name for path in (SAMPLES / "configs").glob("*--*"))
ON_TRANSFORMERS = ["meta-models--Muse-Glimmer-30B"]
UNBATCHED = ["nvidia--MiniMax-M3-NVFP4"]
REFUSED = {"moonshotai--Kimi-K3": "own code", "stepfun-ai--Step-3.7-Flash": "sliding_window"}
PROMPT = random_tokens(50, vocab=1000)

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", FOLDERS)
def test_inspect_says_how_it_runs(name):
    found = inspect_model(EngineConfig(model=str(SAMPLES / "configs" / name)))
    if name in REFUSED:
        assert not found.runs and REFUSED[name] in found.reason
    else:
        assert found.runs, found.reason
        assert (found.native, found.batched) == (name not in ON_TRANSFORMERS + UNBATCHED, name not in UNBATCHED)


@pytest.mark.parametrize("name", [name for name in FOLDERS if name not in REFUSED])
def test_it_gives_transformers_logits(name, tmp_path):
    if name.startswith("nvidia"):
        pytest.importorskip("modelopt")
    model, twin = write_published(SAMPLES / "configs" / name, tmp_path)
    config = json.loads((model / "config.json").read_text())
    oracle = auto_class(config).from_pretrained(twin, dtype=torch.float32).requires_grad_(False)
    expected = oracle(input_ids=torch.tensor([PROMPT]))[0][0]
    settings = {"dtype": "float32", "max_model_len": 512, "num_blocks": 256}
    if config["model_type"] == "bert":
        with llm_on_threads(model, **settings) as llm:
            (found,) = llm.embed([PROMPT], add_special_tokens=False, use_activation=False)
        assert (torch.tensor(found.outputs.embedding) - expected[0]).abs().max() < 1e-3
        return
    chunk = len(PROMPT) if name in UNBATCHED else 37
    with open_ranks(model, kernels="reference", **settings) as ranks:
        assert (all_logits(ranks, [PROMPT], chunk)[0] - expected).abs().max() < 1e-3
    # The CPU's kernels round activations to 8 bits for quantized weights, which sends some tokens to other experts.
    with open_ranks(model, **settings) as ranks:
        errors = (all_logits(ranks, [PROMPT], chunk)[0] - expected).abs().mean(dim=1)
    assert errors.median() < 0.1 * expected.std()
