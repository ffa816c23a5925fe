import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import halimede
from halimede import LLM, InvalidRequest, LoadError, RequestError, SamplingParams
from tests.checkpoints import load_oracle, oracle_logits
from tests.servers import wait_until

USER = [{"role": "user", "content": "Name a colour."}]
SEEDED = SamplingParams(seed=3, max_tokens=20, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, kv_cache_dtype="float32", max_queue_size=8) as llm:
        yield llm


def test_a_real_model_answers(smollm2):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(smollm2, max_model_len=256) as llm:
        (result,) = llm.chat(question, SamplingParams(temperature=0, stop="."))
        assert result.outputs[0].text == "The capital of France is Paris"
        shape = {"json": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}}
        shape["json"]["additionalProperties"] = False
        (result,) = llm.chat(question, SamplingParams(temperature=0, structured_outputs=shape))
        assert json.loads(result.outputs[0].text) == {"city": "Paris"}
    with pytest.raises(RequestError, match="unavailable"):
        llm.generate("Hello")


def test_outputs_are_shaped_as_in_vllm_with_the_logprobs_of_transformers(llm, tiny_model):
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=2, prompt_logprobs=1)
    ids = llm.tokenize("Hello there")
    results = llm.generate(["Hello there", {"prompt_token_ids": ids}], params)
    tokens = ids + results[0].outputs[0].token_ids
    expected = oracle_logits(load_oracle(tiny_model), tokens).log_softmax(-1)
    for result in results:
        (output,) = result.outputs
        assert (result.prompt, result.prompt_token_ids, result.finished) == ("Hello there", ids, True)
        assert output.token_ids == expected[len(ids) - 1 : -1].argmax(-1).tolist()
        assert (output.text, output.finish_reason) == (llm.detokenize(output.token_ids, True), "length")
        first, *scores = result.prompt_logprobs + output.logprobs
        assert first is None
        for row, token, score in zip(expected[:-1], tokens[1:], scores, strict=True):
            assert {token, int(row.argmax())} <= score.keys()
            assert [each.logprob for each in score.values()] == pytest.approx(row[list(score)].tolist(), abs=1e-3)
        chosen = [score[token].logprob for token, score in zip(output.token_ids, output.logprobs, strict=True)]
        assert output.cumulative_logprob == pytest.approx(sum(chosen))


def test_streams_join_to_the_whole(llm):
    for whole, pieces in (
        (llm.generate("Hello", SEEDED), llm.stream("Hello", SEEDED)),
        (llm.chat([USER], SEEDED), llm.stream_chat(USER, SEEDED)),
    ):
        pieces = list(pieces)
        assert "".join(piece.outputs[0].text for piece in pieces) == whole[0].outputs[0].text
        assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]


def test_a_batch_larger_than_the_queue_keeps_its_order_and_threads_get_the_same(llm):
    prompts = [[10 + number] for number in range(40)]
    params = [SamplingParams(seed=number, max_tokens=1 + number % 5, ignore_eos=True) for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        alone = [result[0].outputs[0].token_ids for result in pool.map(llm.generate, prompts, params)]
    assert [result.outputs[0].token_ids for result in llm.generate(prompts, params)] == alone
    assert llm.generate([]) == []


def test_leaving_a_stream_or_a_bad_prompt_cancels_the_rest(llm):
    before = llm.engine.stats().generated_tokens
    long = SamplingParams(n=4, ignore_eos=True)
    for _ in llm.stream("Hello", long):
        break
    with pytest.raises(InvalidRequest, match="1003"):
        llm.generate(["Hello", [1003]], long)
    wait_until(lambda: not (stats := llm.engine.stats()).running and not stats.waiting)
    assert llm.engine.stats().generated_tokens - before < 4000  # either call alone would make more


def test_mistakes_are_named(llm, tiny_model):
    with pytest.raises(LoadError, match="max_model_length"):
        LLM(tiny_model, max_model_length=10)
    with pytest.raises(InvalidRequest, match="sampling_params"):
        llm.generate(["a", "b"], [SEEDED])
    with pytest.raises(InvalidRequest, match="lora_request"):
        llm.generate("a", lora_request=1)
    with pytest.raises(InvalidRequest, match="prompt_embeds"):
        llm.generate({"prompt": "a", "prompt_embeds": [0.5]})


def test_every_public_name_exists():
    assert all(getattr(halimede, name).__name__ == name for name in halimede.__all__)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import halimede.serving.client, halimede.serving.gateway.app", {"torch", "transformers", "tokenizers"}),
        ("halimede.LLM(sys.argv[1]).generate('a', halimede.SamplingParams(max_tokens=1))", {"transformers", "grpc"}),
    ],
)
def test_only_what_is_needed_is_imported(tiny_model, code, absent):
    program = f"import sys, halimede; {code}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program, tiny_model], capture_output=True, text=True, check=True)
    assert not absent & set(loaded.stdout.split())
