"""Models with no native family, against transformers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from loguru import logger
from safetensors.torch import load_file

from halimede import LLM, LoadError, RequestError, SamplingParams
from halimede.runner.runner import ModelRunner
from halimede.runner.transformers_backend.loading import spread
from tests.checkpoints import edit_json, make_checkpoint, oracle_logits
from tests.engine.fakes import wait_until
from tests.models.ranks import open_ranks
from tests.runner.driver import all_logits, random_tokens
from tests.servers import tritonserver, write_repository
from tests.serving.triton.streams import Stream, joined

PROMPTS = [random_tokens(length, seed=length, vocab=1000) for length in (70, 41, 35)]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
SETTINGS = {"trust_remote_code": True, "kv_cache_dtype": "float32", "num_blocks": 64, "max_num_batched_tokens": 32}


def trusted_oracle(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True, attn_implementation="eager")
    return model.requires_grad_(False)


def assert_greedy(path, outputs):
    """Each output is what transformers picks at every position, reading the whole sequence with no cache."""
    oracle = trusted_oracle(path)
    for prompt, tokens in zip(PROMPTS, outputs, strict=True):
        assert len(tokens) == GREEDY["max_tokens"]
        assert oracle_logits(oracle, prompt + tokens)[len(prompt) - 1 : -1].argmax(dim=-1).tolist() == tokens


def generate(llm, **params):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], SamplingParams(**GREEDY, **params))


def tokens_of(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def refusal(path, **settings):
    with pytest.raises(LoadError) as caught:
        LLM(path, **settings).close()
    return str(caught.value)


def changed(path, folder, **changes):
    copy = shutil.copytree(path, folder / "model")
    edit_json(copy / "config.json", **changes)
    return copy


@pytest.fixture
def notices():
    lines = []
    sink = logger.add(lines.append, level="INFO", format="{message}")
    yield lines
    logger.remove(sink)


@pytest.mark.long
def test_three_architectures_match_transformers_through_triton(foreign, tmp_path):
    kinds = ("gpt_neox", "ferry", "mamba")
    for kind in kinds:
        write_repository(tmp_path, kind, model=foreign(kind), **SETTINGS)
    with tritonserver(tmp_path) as server:
        for kind in kinds:
            with Stream(server, kind) as a, Stream(server, kind) as b, Stream(server, kind) as c:
                streams = [s.send(GREEDY, INPUT_IDS=prompt) for s, prompt in zip((a, b, c), PROMPTS, strict=True)]
                assert_greedy(foreign(kind), [joined(stream.responses()) for stream in streams])
        assert server.log().count("with its own cache, which is slower") == 2


@pytest.mark.parametrize("kind", ["gpt_neox", "opt", "gemma3_text", "phi3", "deepseek_v3", "afmoe"])
def test_paged_logits_match_batched_and_chunked(foreign, kind):
    with open_ranks(foreign(kind), model_impl="transformers") as runner:
        assert runner.capabilities.chunking and runner.capabilities.prefix_reuse
        found = all_logits(runner, PROMPTS, chunk=19)
    oracle = trusted_oracle(foreign(kind))
    for prompt, logits in zip(PROMPTS, found, strict=True):
        assert (logits - oracle_logits(oracle, prompt)).abs().max() < 1e-3


def test_paged_requests_share_prefixes_and_survive_swapping(foreign):
    settings = SETTINGS | {"num_blocks": 9, "swap_space": 0.01, "speculative_tokens": 3}
    with LLM(foreign("gpt_neox"), **settings) as llm:
        first, second = tokens_of(generate(llm)), tokens_of(generate(llm))
        assert llm.engine.stats().cached_tokens > 0
    assert first == second
    assert_greedy(foreign("gpt_neox"), first)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("gemma2", "capped scores"),
        ("bloom", "attention interface"),
        ("mamba", "layers"),
        ("lfm2", "conv layers"),
        ("ferry", "attention interface"),
    ],
)
def test_own_cache_matches_and_says_that_it_is_slower(foreign, notices, kind, reason):
    with LLM(foreign(kind), **SETTINGS) as llm:
        outputs = generate(llm, prompt_logprobs=0)
    assert any(reason in line and "own cache, which is slower" in line for line in notices)
    assert_greedy(foreign(kind), tokens_of(outputs))
    expected = oracle_logits(trusted_oracle(foreign(kind)), PROMPTS[0]).log_softmax(dim=-1)
    for row, (token, scores) in enumerate(zip(PROMPTS[0][1:], outputs[0].prompt_logprobs[1:], strict=True)):
        assert scores[token].logprob == pytest.approx(float(expected[row, token]), abs=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tokens_that_meet_outside_attention_are_found_by_the_trial(foreign, notices, monkeypatch, dtype):
    def paged():
        with open_ranks(foreign("gpt_neox"), dtype=dtype) as runner:
            return runner.capabilities.chunking

    assert paged()
    mlp = transformers.models.gpt_neox.modeling_gpt_neox.GPTNeoXMLP
    plain = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: plain(self, x + x.cumsum(dim=1)))
    assert not paged()
    assert any("meet outside plain attention" in line for line in notices)


@pytest.mark.parametrize("flaw", ["broken cache", "shared cache"])
def test_a_cache_that_does_not_work_is_not_used(foreign, tmp_path, notices, flaw):
    with LLM(changed(foreign("ferry"), tmp_path, flaw=flaw), **SETTINGS) as llm:
        assert_greedy(foreign("ferry"), tokens_of(generate(llm)))
    assert any("no cache that works" in line for line in notices)


def test_preempted_requests_start_their_cache_again_and_ended_ones_drop_it(foreign, monkeypatch):
    held, submit = [], ModelRunner.submit
    monkeypatch.setattr(
        ModelRunner, "submit", lambda r, *step: (submit(r, *step), held.append(len(r.step.compiled._kept)))
    )
    with LLM(foreign("mamba"), **SETTINGS | {"num_blocks": 8, "max_num_batched_tokens": 512}) as llm:
        llm.pause("keep")  # so that all three compete from the first step
        with ThreadPoolExecutor(1) as thread:
            outputs = thread.submit(generate, llm)
            wait_until(lambda: llm.engine.stats().waiting == len(PROMPTS))
            llm.resume()
        assert_greedy(foreign("mamba"), tokens_of(outputs.result()))
        assert llm.engine.stats().preemptions > 0
        wait_until(lambda: held[-1] == 0)
    assert max(held) > 1


def test_a_failure_in_the_models_code_ends_only_its_request(foreign, tmp_path):
    with LLM(changed(foreign("ferry"), tmp_path, flaw="fails on 1000"), **SETTINGS) as llm:
        with pytest.raises(RequestError, match="no ferry today"):
            llm.generate([5, 1000])
        assert len(llm.generate([5, 6], SamplingParams(max_tokens=1))) == 1
        assert llm.engine.stats().restarts == 0


def test_a_native_family_can_be_run_on_transformers_code(tiny_model, notices):
    with LLM(tiny_model, **SETTINGS) as native, LLM(tiny_model, model_impl="transformers", **SETTINGS) as general:
        assert tokens_of(generate(native)) == tokens_of(generate(general))
    assert sum("on transformers' code" in line for line in notices) == 1


@pytest.mark.parametrize("kind", ["gpt_neox", "ferry"])
def test_two_devices_take_a_layer_each(foreign, notices, kind):
    with LLM(foreign(kind), pipeline_parallel_size=2, **SETTINGS) as llm:
        assert_greedy(foreign(kind), tokens_of(generate(llm)))
    assert "Layers by device: 1 on cpu, 1 on cpu\n" in notices


def test_a_spread_layer_holds_its_weights_and_fetches_its_inputs(foreign):
    model = trusted_oracle(foreign("ferry"))
    model.layers.extend([type(model.layers[0])(32) for _ in range(2)])
    assert spread(model, [torch.device("cpu"), torch.device("meta")]) == [1, 3]  # the tables outweigh the layers
    assert [layer.qkv.weight.is_meta for layer in model.layers] == [False, True, True, True]
    assert not model.head.weight.is_meta
    assert model.layers[1](torch.zeros(1, 2, 32), past=(torch.zeros(1, 3, 32),) * 2)[0].is_meta


def test_dummy_weights(foreign, tmp_path):
    model = changed(foreign("gpt_neox"), tmp_path)
    (model / "model.safetensors").unlink()
    with LLM(model, load_format="dummy", **SETTINGS) as a, LLM(model, load_format="dummy", **SETTINGS) as b:
        assert tokens_of(generate(a)) == tokens_of(generate(b))


def test_a_checkpoints_code_does_not_run_unless_trusted(foreign, tmp_path):
    model, mark = changed(foreign("ferry"), tmp_path), tmp_path / "ran"
    (model / "modeling_ferry.py").write_text(f"open({str(mark)!r}, 'w').close()\n")
    message = refusal(model)
    assert "FerryForCausalLM" in message and "--trust-remote-code" in message and not mark.exists()
    assert "could not load" in refusal(model, trust_remote_code=True) and mark.exists()


@pytest.mark.parametrize(
    ("changes", "settings", "reason"),
    [
        ({"model_type": "nobody"}, {}, "does not know it"),
        ({"model_type": "vit"}, {}, "not a decoder-only"),
        ({"is_encoder_decoder": True}, {}, "has an encoder"),
        ({"architectures": ["GPTNeoXForSequenceClassification"]}, {}, "pooling needs a native decoder"),
        ({"architectures": ["GPTNeoXForTokenClassification"]}, {}, "does not predict the next token"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "bitsandbytes is not read"),
        ({"num_hidden_layers": 3}, {}, "no tensor gpt_neox.layers.2."),
        ({"num_hidden_layers": 1}, {}, "no place for gpt_neox.layers.1."),
        ({"intermediate_size": 128}, {}, "has shape"),
        ({}, {"pipeline_parallel_size": 2, "data_parallel_size": 2}, "cannot be combined"),
    ],
)
def test_a_model_that_cannot_run_is_refused_by_name(foreign, tmp_path, changes, settings, reason):
    message = refusal(changed(foreign("gpt_neox"), tmp_path, **changes), **settings)
    assert "GPTNeoXFor" in message and reason in message


def test_an_encoder_is_refused(tmp_path):
    assert "--convert embed" in refusal(make_checkpoint(tmp_path / "native", "bert", num_hidden_layers=1))
    assert "later tokens" in refusal(make_checkpoint(tmp_path / "other", "electra", num_hidden_layers=1))


def test_limits_of_devices_and_positions(foreign):
    assert "too many for 2 layers" in refusal(foreign("opt"), tensor_parallel_size=3)
    assert "cannot reach 2000" in refusal(foreign("opt"), max_model_len=2000, allow_long_max_model_len=True)


def test_bin_files_load_and_damaged_files_are_named(foreign, tmp_path):
    model = changed(foreign("gpt_neox"), tmp_path)
    file = model / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    file.write_bytes(file.read_bytes()[:-100])
    assert "model.safetensors" in refusal(model)
    file.unlink()
    torch.save(tensors, model / "pytorch_model.bin")
    with LLM(model, **SETTINGS) as llm:
        assert_greedy(foreign("gpt_neox"), tokens_of(generate(llm)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["gpt_neox", "deepseek_v3"])
def test_the_tolerance_passes_rounding_and_catches_a_planted_fault(foreign, monkeypatch, kind, dtype):
    def paged():
        with open_ranks(foreign(kind), dtype=dtype, model_impl="transformers") as runner:
            return runner.capabilities.chunking

    assert paged()
    attend, factor = torch.nn.functional.scaled_dot_product_attention, 0.7 if dtype == "bfloat16" else 0.9

    def blurred(q, k, v, *arguments, **options):  # the traced attention alone, whose tensors have no batch axis
        return attend(q * (factor if q.dim() == 3 else 1), k, v, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", blurred)
    assert not paged()
