"""No request, and no model, takes what another needs."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from weakref import WeakSet

import pytest
from loguru import logger

from halimede import LLM, ErrorKind, InvalidRequest, Processor, RequestError, SamplingParams
from halimede.engine.images import EncoderCache
from halimede.engine.scheduler import Scheduler
from halimede.llm.frontend import Frontend
from halimede.models.vision.encoder import Encoder
from halimede.processing import grammar
from halimede.protocol import schema, validation
from halimede.runner.memory import plan as cache
from halimede.workers import group
from tests.pictures import conversation, make_image_checkpoint, noise
from tests.servers import wait_until

SHORT = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
PROMPT = [3 + index % 900 for index in range(400)]
PICTURE = conversation("what is", noise(70, 45))


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, max_num_seqs=8, max_model_len=1 << 17, allow_long_max_model_len=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    return make_image_checkpoint(tmp_path_factory.mktemp("images"), "qwen3_vl")


class Stall:
    """Makes a method wait, in the calls that `chosen` picks, until the test is done with them."""

    def __init__(self, monkeypatch, owner, name, chosen=lambda *_: True):
        self.reached, self.release, method = threading.Semaphore(0), threading.Event(), getattr(owner, name)

        def stalled(*arguments):
            if chosen(*arguments):
                self.reached.release()
                self.release.wait(60)
            return method(*arguments)

        monkeypatch.setattr(owner, name, stalled)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release.set()


def begin(service, **fields):
    woken = queue.SimpleQueue()
    stream = service.open(
        validation.validate(schema.GenerateRequest, {"prompts": ["hi"], **fields}), lambda: woken.put(None)
    )

    def answer(seconds=20):
        while not (reply := stream.read()):
            woken.get(timeout=seconds)
        return reply

    return answer


@pytest.mark.parametrize("caching", [True, False])
def test_a_prompt_is_computed_once_for_all_its_choices(tiny_model, caching):
    params = {"max_tokens": 2, "prompt_logprobs": 2, "logprobs": 0}
    with LLM(tiny_model, enable_prefix_caching=caching) as llm, closing(Frontend(llm.engine)) as service:
        choices = begin(service, prompts=[PROMPT], sampling={"n": 6, "seed": 0, **params})()["choices"]
        stats = llm.engine.stats()
        assert stats.prompt_tokens - stats.cached_tokens == len(PROMPT) + 5 * 16
        for seed, choice in enumerate(choices):
            reply = begin(service, prompts=[PROMPT], sampling={"seed": seed, **params})()
            assert reply["choices"] == [choice | {"index": 0}]
        cached = begin(service, prompts=[PROMPT], sampling={"n": 6, "seed": 0, **params})()  # its others end first
        assert cached["choices"] == choices
        assert (llm.generate([PROMPT], SHORT)[0].num_cached_tokens > 0) == caching


def test_many_choices_make_way_for_another_request_and_keep_their_tokens(llm, monkeypatch):
    endless = SamplingParams(n=24, seed=0, max_tokens=100_000, ignore_eos=True)
    with closing(llm.stream([5, 6], endless)) as crowd:
        next(crowd)
        wait_until(lambda: llm.engine.stats().running == 8)
        assert len(llm.generate([7, 8], SHORT, timeout=20)[0].outputs[0].token_ids) == 3

    many = endless.model_copy(update={"max_tokens": 60})
    alone = [output.token_ids for output in llm.generate([5, 6], many)[0].outputs]
    preempted = llm.engine.stats().preemptions

    def full_and_decoding(scheduler):
        return len(scheduler.running) == 8 and len(scheduler.running[-1].tokens) > 20

    with ThreadPoolExecutor(2) as threads, Stall(monkeypatch, Scheduler, "schedule", full_and_decoding) as stall:
        crowd = threads.submit(llm.generate, [5, 6], many)
        assert stall.reached.acquire(timeout=20)
        wait_until(lambda: llm.engine.stats().waiting == 16)
        other = threads.submit(llm.generate, [7, 8], SHORT)
        wait_until(lambda: llm.engine.stats().waiting == 17)
    assert other.result()[0].finished
    assert [output.token_ids for output in crowd.result()[0].outputs] == alone
    assert llm.engine.stats().preemptions == preempted + 1


def test_a_timeout_runs_while_the_request_is_tokenized_or_waits_for_that(llm, monkeypatch):
    with closing(Frontend(llm.engine)) as service, Stall(monkeypatch, Processor, "process"):
        for answer in [begin(service, timeout=0.2) for _ in range(4)]:
            with pytest.raises(RequestError) as caught:
                answer()
            assert caught.value.kind is ErrorKind.DEADLINE


def test_slow_grammars_hold_up_neither_text_nor_other_grammars(llm, monkeypatch):
    def shaped(pattern):
        return {"max_tokens": 4, "structured_outputs": {"regex": pattern}}

    stall = Stall(monkeypatch, grammar.Grammars, "_compile", lambda _, lark, field: "slow" in lark)
    with closing(Frontend(llm.engine)) as service, stall:
        slow = [begin(service, sampling=shaped(f"slow{index}")) for index in range(2)]
        assert stall.reached.acquire(timeout=20)
        assert begin(service, sampling=shaped("ab"))()["choices"][0]["text"] == "ab"
        assert begin(service, sampling={"max_tokens": 1})()["final"]
        stall.release.set()
        assert all(answer()["final"] for answer in slow)


def test_text_is_served_while_an_image_is_encoded(image_model, monkeypatch):
    with LLM(image_model) as llm, ThreadPoolExecutor(2) as threads, Stall(monkeypatch, Encoder, "__call__") as stall:
        picture = threads.submit(llm.chat, PICTURE, SHORT)
        assert stall.reached.acquire(timeout=20)
        assert threads.submit(llm.generate, "words", SHORT).result(20)[0].finished and not picture.done()
        stall.release.set()
        assert picture.result()[0].finished


def test_an_encoder_out_of_memory_fails_its_request_alone(image_model, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr(EncoderCache, "poll", lambda _: [])  # the next request comes before the failure is cleared
    with LLM(image_model) as llm:
        with monkeypatch.context() as patch, pytest.raises(RequestError, match=r"internal: an image .*out of memory"):
            patch.setattr(Encoder, "__call__", fail)
            llm.chat(PICTURE, SHORT)
        assert llm.chat(PICTURE, SHORT)[0].finished and llm.engine.stats().restarts == 0


def test_a_hung_encoder_ends_its_request(image_model, monkeypatch):
    stall = Stall(monkeypatch, Encoder, "__call__")
    with LLM(image_model, step_timeout=1) as llm, stall, pytest.raises(RequestError, match="step_timeout"):
        llm.chat(PICTURE, SHORT)


def test_pixels_go_to_the_ranks_once_however_the_prompt_is_cut(image_model, monkeypatch):
    sent, pack = [], group.pack
    monkeypatch.setattr(group, "pack", lambda message: sent.append(pack(message)) or sent[-1])
    with LLM(image_model, pipeline_parallel_size=2, max_num_batched_tokens=4) as llm:
        llm.chat(PICTURE, SHORT)
    assert len(sent) > 5 and sum(len(data) > 2000 for data in sent) == 1


def test_two_models_share_the_memory(tiny_model, monkeypatch):
    monkeypatch.setattr("halimede.llm.assemble._engines", WeakSet(), raising=False)  # not those of other tests
    monkeypatch.setattr(cache, "available_memory", lambda: 64 << 20)
    block = 5 * 2 * 16 * 2 * 16 * 2  # layers, K and V, tokens, heads, their size, bytes
    most = {"gpu_memory_utilization": 0.9}
    with LLM(tiny_model, **most) as first, LLM(tiny_model, **most) as second:
        sizes = [llm.engine.stats().blocks_total * block / (64 << 20) for llm in (first, second)]
        assert sizes == pytest.approx([0.9, 0.09], abs=0.001)
        with LLM(tiny_model, **most) as third:  # nothing is left, but it still takes any one request
            assert third.engine.stats().blocks_total == 1024 // 16
    with LLM(tiny_model, **most) as later:
        assert later.engine.stats().blocks_total * block / (64 << 20) == pytest.approx(0.9, abs=0.001)


def test_one_line_says_what_was_loaded(tiny_model):
    lines = []
    sink = logger.add(lines.append, format="{message}")
    LLM(tiny_model, num_blocks=100, kernels="reference").close()
    logger.remove(sink)
    summary = "on cpu (reference kernels): 1 MiB of bfloat16 weights, and a float16 KV cache of 1,600 tokens"
    assert f"Loaded {tiny_model} {summary} (1,024,000 bytes)\n" in lines


@pytest.mark.parametrize("long", [[5] * 200_000, "a" * 3_000_000], ids=["ids", "text"])
def test_a_refused_prompt_of_a_batch_is_named_by_its_index(llm, long):
    with pytest.raises(InvalidRequest, match=r"^invalid_argument: prompt: .*\(the prompt at index 2\)$"):
        llm.generate(["a", "b", long], SHORT)
    with closing(Frontend(llm.engine)) as service, pytest.raises(InvalidRequest, match=r"at index 1\)$"):
        begin(service, prompts=["a", long], sampling={"max_tokens": 1})()


@pytest.mark.parametrize(
    "shape",
    [
        {"choice": [f"{index:06}" for index in range(16_384)]},
        {"json": {"type": "object", "properties": {f"day{i}": {"format": "date"} for i in range(800)}}},
        {"json": {"enum": list(range(18_000))}},
    ],
    ids=["choices", "dates", "numbers"],
)
def test_a_grammar_is_measured_as_its_user_wrote_it(llm, shape):
    (output,) = llm.generate("a", SamplingParams(max_tokens=2, structured_outputs=shape))[0].outputs
    assert output.text[0] in "{0123456789"


def test_a_grammar_too_long_is_refused_with_the_users_own_count(llm):
    with pytest.raises(InvalidRequest, match="is 100001 characters long, and the limit is 100000"):
        llm.generate("a", SamplingParams(structured_outputs={"choice": ["a" * 100_000, "b"]}))
