import argparse

import pytest

from halimede.config.engine import EngineConfig
from halimede.config.flags import add_engine_flags, engine_config
from halimede.config.speculation import read_speculation
from halimede.protocol.errors import LoadError


def read(*flags):
    add_engine_flags(parser := argparse.ArgumentParser())
    return read_speculation(engine_config(parser.parse_args(["big", *flags])))


def vllm(text, *flags):
    return read("--speculative-config", text, *flags)


def test_each_spelling_names_the_same_draft():
    spellings = [
        vllm('{"method": "draft_model", "model": "small", "num_speculative_tokens": 3}'),
        vllm('{"model": "small", "num_speculative_tokens": 3}'),
        read("--draft-model", "small", "--num-draft-tokens", "3"),
        read("--draft-model", "small", "--speculative-tokens", "3"),
    ]
    assert {(each.draft.model, each.tokens, each.lookup, len(each.notes)) for each in spellings} == {
        ("small", 3, (2, 4), 0)
    }


def test_a_draft_takes_neither_the_targets_quantization_nor_its_revision():
    own = ["--quantization", "int8", "--revision", "v2"]
    plain, copy = read("--draft-model", "small", *own).draft, read("--self-draft", *own).draft
    assert (plain.quantization, plain.revision) == (None, None)
    assert (copy.model, copy.quantization, copy.revision) == ("big", "int4", "v2")
    assert vllm('{"model": "small", "quantization": "fp8"}').draft.quantization == "fp8"


@pytest.mark.parametrize(
    ("keys", "lookup"),
    [({}, (5, 5)), ({"prompt_lookup_max": 4}, (4, 4)), ({"prompt_lookup_min": 2, "prompt_lookup_max": 7}, (2, 7))],
)
def test_the_lookup_sizes_default_as_in_vllm(keys, lookup):
    for naming in ({"method": "ngram"}, {"model": "[ngram]"}):
        found = read_speculation(EngineConfig(model="big", speculative_config=naming | keys))
        assert (found.lookup, found.tokens, found.draft) == (lookup, 7, None)


def test_it_is_off_unless_asked_for():
    assert read().tokens == read("--draft-model", "small", "--num-draft-tokens", "0").tokens == 0
    assert read("--speculative-tokens", "4").tokens == 4


@pytest.mark.parametrize(
    ("text", "method"),
    [
        ('{"method": "medusa", "model": "a/b", "num_speculative_tokens": 2}', "medusa"),
        ('{"method": "mtp", "model": "another/head"}', "MTP head from another checkpoint"),
        ('{"model": "yuhuili/EAGLE-LLaMA3-Instruct-8B"}', "eagle"),
    ],
)
def test_a_method_that_we_lack_is_one_warning(text, method):
    found = vllm(text)
    assert (found.tokens, found.draft, len(found.notes)) == (0, None, 1) and method in found.notes[0]


@pytest.mark.parametrize("method", ["mtp", "deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp", "glm4_moe_mtp"])
def test_mtp_under_each_of_its_names(method):
    found = vllm(f'{{"method": "{method}", "num_speculative_tokens": 2}}')
    assert (found.mtp, found.tokens, found.draft, found.notes) == (True, 2, None, [])


def test_keys_with_no_effect_are_named():
    found = vllm(
        '{"method": "ngram", "num_speculative_token": 2, "quantization": "int4", "num_speculative_tokens": 24}'
    )
    assert found.tokens == 16
    for part in ("did you mean num_speculative_tokens?", "no use for quantization", "not 24"):
        assert part in " ".join(found.notes)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["{model: small}"], "speculative_config: .*dictionary"),
        (['{"method": "draft_model"}'], "model: the method draft_model needs it"),
        (['{"method": "ngram", "model": "small"}'], "ngram takes no draft model"),
        (['{"model": "a"}', "--draft-model", "b"], "model: a contradicts draft_model: b"),
        (['{"model": "a"}', "--self-draft"], "give one of them"),
        (['{"num_speculative_tokens": 2}', "--num-draft-tokens", "3"], "2 contradicts num_draft_tokens: 3"),
        (['{"num_speculative_tokens": true}'], "num_speculative_tokens: .*integer"),
        (['{"prompt_lookup_min": 5, "prompt_lookup_max": 2}'], "5 is above prompt_lookup_max"),
        (['{"model": "a", "draft_tensor_parallel_size": 2}'], "must be 1 or tensor_parallel_size"),
        (['{"model": "a", "quantization": "int3"}'], "speculative_config: quantization"),
    ],
)
def test_refusals_name_the_cause(flags, message):
    with pytest.raises(LoadError, match=message):
        vllm(*flags)
