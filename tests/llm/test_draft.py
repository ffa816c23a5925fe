"""Real draft models beside a tiny target: every output equals that of plain decoding."""

import json
import shutil

import pytest
import torch
from loguru import logger

from halimede import LLM, SamplingParams
from halimede.engine.speculation.costs import CostCurve
from halimede.protocol.errors import LoadError
from tests.checkpoints import edit_json, make_checkpoint
from tests.models.test_loading import edit_tensors

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
CONTROLS = [
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0.2, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.3},
    {"temperature": 0, "stop": ["ab", "q0"], "logit_bias": {1002: 3}},
    {"temperature": 0, "structured_outputs": {"json_schema": SCHEMA}},
    {"temperature": 0.3, "structured_outputs": {"regex": "[a-f]{30}"}, "watermark": True},
]


@pytest.fixture(autouse=True)
def drafts_always_pay(monkeypatch):
    """A tiny model's step is all overhead, so measured costs would soon turn its draft off."""
    add = CostCurve.add
    monkeypatch.setattr(CostCurve, "add", lambda curve, rows, _: add(curve, rows, 1))
    monkeypatch.setattr("halimede.engine.speculation.model.ModelProposer._seconds", lambda _, rows, __: 0.01 + 0 * rows)


@pytest.fixture
def warnings():
    lines = []
    sink = logger.add(lines.append, level="WARNING", format="{message}")
    yield lines
    logger.remove(sink)


def answers(model, **settings):
    """Each request alone and then all together, with the share of the draft tokens that were accepted."""
    params = [SamplingParams(max_tokens=40, seed=3, **controls) for controls in CONTROLS]
    prompts = [f"the ferry leaves at {index}" for index in range(len(params))]
    with LLM(str(model), **settings) as llm:
        found = [llm.generate(*pair)[0].outputs for pair in zip(prompts, params, strict=True)]
        assert found == [result.outputs for result in llm.generate(prompts, params)]
        stats = llm.engine.stats()
    return found, stats.accepted_tokens / stats.generated_tokens


@pytest.fixture(scope="module")
def plain(tiny_model):
    return answers(tiny_model)[0]


def resized(model, folder, size):
    def resize(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.cat([tensors[name], 9 * tensors[name]])[:size].clone()

    shutil.copytree(model, folder)
    edit_tensors(folder, resize)
    edit_json(folder / "config.json", vocab_size=size)
    return str(folder)


def test_a_models_own_int4_copy(tiny_model, plain):
    found, accepted = answers(tiny_model, self_draft=True)
    assert found == plain and accepted > 0.15


@pytest.mark.parametrize("size", [1000, 1003, 1100])
def test_a_draft_that_is_the_model_itself_but_for_padding_is_nearly_always_right(tiny_model, plain, tmp_path, size):
    found, accepted = answers(tiny_model, draft_model=resized(tiny_model, tmp_path / "draft", size))
    assert found == plain and accepted > 0.55


def test_a_draft_of_another_family_that_is_always_wrong(tiny_model, plain, tmp_path):
    draft = make_checkpoint(tmp_path, "qwen3", num_hidden_layers=1, seed=1)
    found, accepted = answers(tiny_model, speculative_config={"model": str(draft), "quantization": "int8"})
    assert found == plain and accepted < 0.15


def test_a_draft_with_a_shorter_context_stops_there(tiny_model, tmp_path):
    edit_json(shutil.copytree(tiny_model, tmp_path / "draft") / "config.json", max_position_embeddings=24)
    lookup = {"model": str(tmp_path / "draft"), "prompt_lookup_min": 99}
    with LLM(str(tiny_model), speculative_config=lookup) as llm:
        (result,) = llm.generate([5, 6], SamplingParams(temperature=0, max_tokens=100, ignore_eos=True))
        assert len(result.outputs[0].token_ids) == 100 and 12 < llm.engine.stats().accepted_tokens < 24


def test_the_drafts_cache_is_inside_the_budget(tiny_model):
    blocks = []
    for settings in ({}, {"self_draft": True}):
        with LLM(str(tiny_model), kv_cache_memory_bytes=1 << 22, **settings) as llm:
            blocks.append(llm.engine.stats().blocks_total)
    assert blocks[1] == blocks[0] // 2


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ({"tensor_parallel_size": 2}, 2),
        pytest.param({"tensor_parallel_size": 2}, 1, marks=pytest.mark.long),
        ({"pipeline_parallel_size": 2}, 1),
        pytest.param({"pipeline_parallel_size": 2, "tensor_parallel_size": 2}, 2, marks=pytest.mark.long),
        pytest.param({"data_parallel_size": 2}, 1, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_ranks(tiny_model, plain, layout, ranks, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)  # as in conda's Python
    draft = {"model": str(tiny_model), "draft_tensor_parallel_size": ranks}
    found, accepted = answers(tiny_model, speculative_config=draft, num_blocks=12, **layout)
    assert accepted > 0.3
    if "tensor_parallel_size" in layout:  # its sums differ from one rank's in their last bits
        plain = answers(tiny_model, **layout)[0]
    assert found == plain


def test_a_target_on_transformers_code(tiny_model):
    settings = {"model_impl": "transformers", "dtype": "float32"}
    params = SamplingParams(temperature=0, max_tokens=30)
    with (
        LLM(str(tiny_model), **settings) as llm,
        LLM(str(tiny_model), draft_model=str(tiny_model), **settings) as drafted,
    ):
        assert drafted.generate("the ferry", params)[0].outputs == llm.generate("the ferry", params)[0].outputs
        assert drafted.engine.stats().accepted_tokens > 15


def test_another_vocabulary_is_refused_at_its_first_difference(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(LoadError, match=f"another vocabulary: its token {ids['b']} is 'b', and the model's is 'a'"):
        LLM(str(tiny_model), draft_model=str(file.parent))


def test_a_head_that_only_its_config_gives_away_warns_once_and_serves(tiny_model, plain, tmp_path, warnings):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "architectures": ["EagleLlamaForCausalLM"]}')
    assert answers(tiny_model, draft_model=str(tmp_path)) == (plain, 0)
    assert len(warnings) == 1 and "'eagle' is not supported" in warnings[0]


def test_drafts_that_cannot_run_are_refused_by_name(tiny_model, tmp_path):
    with pytest.raises(LoadError, match=r"the draft model: model: .*absent is not a folder"):
        LLM(str(tiny_model), draft_model=str(tmp_path / "absent"))
    with pytest.raises(LoadError, match="self_draft: the model is quantized already"):
        LLM(str(tiny_model), self_draft=True, quantization="int4")
    edit_json(shutil.copytree(tiny_model, tmp_path / "draft") / "config.json", model_type="olmo2")
    with pytest.raises(LoadError, match=r"the draft model: .*none of the native families"):
        LLM(str(tiny_model), draft_model=str(tmp_path / "draft"))
