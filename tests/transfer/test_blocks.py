"""Real Mooncake between two engines: every cache kind and layout gives what one server gives."""

import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from halimede import LLM, SamplingParams
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.workers.identity import cache_identity
from tests.models.ranks import llm_on_threads
from tests.models.test_loading import edit_tensors
from tests.pictures import conversation, make_image_checkpoint, noise
from tests.transfer.pairs import (
    ONE,
    PARAMS,
    decoder,
    prefill,
    prefiller,
    prompt,
    split,
    transfer_config,
    wait_until_free,
)

DRAFTS = {"speculative_tokens": 3}
CASES = [  # the family, both sides' settings, the prefiller's and the decoder's
    ("llama", {"kv_cache_dtype": "float16"}, {}, {}),
    ("llama", {"kv_cache_dtype": "int8", "block_size": 32}, {"pp": 2}, {"pp": 3, "enable_prefix_caching": False}),
    ("llama", {}, {"tp": 2, "enable_prefix_caching": False}, {"pp": 2}),
    pytest.param("llama", {}, {"pp": 2}, {"tp": 4}, marks=pytest.mark.long),
    ("llama", {"kernels": "reference"}, {"tp": 2}, {}),
    ("llama", {"kernels": "reference", "kv_cache_dtype": "int8"}, {}, {"tp": 2}),
    ("mistral", {}, {}, {}),
    ("gemma3_text", {}, {}, {"pp": 2}),
    ("gemma3_text", {}, {"tp": 2}, {}),
    ("deepseek_v3", {}, {"pp": 2}, {}),
    pytest.param("deepseek_v3", {}, {"tp": 2}, {"tp": 2, "pp": 2}, marks=pytest.mark.long),
    ("qwen3_5_text", {}, {}, DRAFTS),
    ("qwen3_next", {}, {"tp": 2, **DRAFTS}, {"pp": 2}),
]


def assert_alike(found, wanted, exact):
    for ours, theirs in zip(found.outputs, wanted.outputs, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.logprobs == theirs.logprobs or not exact
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=0.02)


@pytest.mark.parametrize(("kind", "both", "first", "second"), CASES, ids=str)
def test_each_cache_kind_and_layout_gives_one_servers_output(family, kind, both, first, second):
    path, exact = family(kind)[0], "kernels" not in both and not any("tp" in side for side in (first, second))
    with (
        llm_on_threads(path, **both) as alone,
        prefiller(path, **both | first) as reading,
        decoder(path, **both | second) as decoding,
    ):
        stride = max(group.span for group in alone.engine._replicas[0].scheduler.pool.groups)
        for length in (150, 192, 257):
            found = split(reading, decoding, prompt(length, length))
            assert_alike(found, alone.generate(prompt(length, length), PARAMS)[0], exact)
            assert found.num_cached_tokens == (length - 1) // stride * stride > 0
        wait_until_free(reading, decoding)
        assert decoding.engine.stats().kv_transfers == 3


@pytest.fixture(scope="module")
def pair(tiny_model):
    with prefiller(tiny_model) as reading, decoder(tiny_model) as decoding, llm_on_threads(tiny_model) as alone:
        yield reading, decoding, alone


def test_only_what_the_decoder_lacks_is_moved(pair):
    reading, decoding, _ = pair
    block, moved = decoding.engine._replicas[0].footprint.lazy_block_bytes, []
    for length, n in ((81, 1), (161, 3), (161, 1), (10, 1)):
        before = decoding.engine.stats().kv_transfer_bytes
        found = split(reading, decoding, prompt(length, 1), SamplingParams(n=n, max_tokens=2))
        moved.append(((decoding.engine.stats().kv_transfer_bytes - before) / block, found.num_cached_tokens))
    assert moved == [(5, 80), (5, 160), (0, 160), (0, 0)]
    wait_until_free(reading, decoding)


def test_prompt_logprobs_are_computed_by_the_decoder(pair):
    reading, decoding, alone = pair
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
    found = split(reading, decoding, prompt(70, 2), params)
    assert found.prompt_logprobs == alone.generate(prompt(70, 2), params)[0].prompt_logprobs
    wait_until_free(reading, decoding)


def test_a_claim_that_comes_while_its_prompt_is_being_queued_waits(pair, monkeypatch):
    (reading, decoding, _), text, name = pair, prompt(60, 77), {"transfer_id": "xfer-slow"}
    address = "{remote_host}:{remote_port}".format(**(words := prefill(reading, prompt(3))))
    decoding.generate(prompt(3), ONE, kv_transfer_params=words)
    put, answers = reading.engine._queue.put, []

    def slow_put(seq, **how):
        pulling = name | {"do_remote_prefill": True, "remote_bootstrap_addr": address}
        answers.append(thread.submit(decoding.generate, text, ONE, kv_transfer_params=pulling))
        wait(answers, 0.5)
        put(seq, **how)

    monkeypatch.setattr(reading.engine._queue, "put", slow_put)
    with ThreadPoolExecutor(1) as thread:
        reading.generate(text, ONE, kv_transfer_params=name | {"do_remote_decode": True})
    assert answers[0].result()[0].num_cached_tokens == 48


def test_both_requests_at_once_as_infinilms_proxy_sends_them(pair):
    reading, decoding, alone = pair
    address = "http://{remote_host}:{remote_port}".format(**(words := prefill(reading, prompt(3))))
    decoding.generate(prompt(3), ONE, kv_transfer_params=words)

    def both(index):
        text, name = prompt(40 + 23 * (index % 12), 100 + index), {"transfer_id": f"xfer-{index}"}
        pulling = name | {"do_remote_prefill": True, "remote_bootstrap_addr": address, "remote_engine_id": "x"}
        answer = threads.submit(decoding.generate, text, PARAMS, kv_transfer_params=pulling)
        reading.generate(text, ONE, kv_transfer_params=name | {"do_remote_decode": True})
        assert_alike(answer.result()[0], alone.generate(text, PARAMS)[0], exact=True)
        return answer.result()[0].num_cached_tokens

    with ThreadPoolExecutor(12) as callers, ThreadPoolExecutor(12) as threads:  # together they overfill both pools
        assert all(callers.map(both, range(36)))
    wait_until_free(reading, decoding)


def test_arrivals_do_not_spoil_what_they_push_into_host_space(pair, tiny_model):
    reading, _, alone = pair
    with decoder(tiny_model, num_blocks=16, swap_space=0.01) as decoding:
        for seed in (11, 12, 13, 11, 12):
            found = split(reading, decoding, prompt(200, seed))
            assert_alike(found, alone.generate(prompt(200, seed), PARAMS)[0], exact=True)
        assert decoding.engine.stats().kv_transfers == 3


def test_images_are_encoded_by_the_prefiller_alone(tmp_path, monkeypatch):
    model = make_image_checkpoint(tmp_path, "qwen3_vl")
    messages = conversation(noise(64, 64), "what is in this picture, and what would you say about it? " * 3)
    with llm_on_threads(model) as alone, prefiller(model) as reading, decoder(model) as decoding:
        words = reading.chat(messages, ONE, kv_transfer_params={"do_remote_decode": True})[0].kv_transfer_params
        wanted = alone.chat(messages, PARAMS)[0]
        monkeypatch.setattr("halimede.runner.runner.ModelRunner.encode", None)
        assert_alike(decoding.chat(messages, PARAMS, kv_transfer_params=words)[0], wanted, exact=True)


def test_ranks_in_other_processes_and_both_roles(pair, tiny_model):
    reading, decoding, alone = pair
    settings = {"kv_cache_dtype": "float32", "num_blocks": 64, "kv_transfer_config": transfer_config("kv_both", "fail")}
    with LLM(tiny_model, pipeline_parallel_size=2, **settings) as both:
        for seed, sides in enumerate([(reading, both), (both, decoding)], 20):
            found = split(*sides, prompt(100, seed))
            assert_alike(found, alone.generate(prompt(100, seed), PARAMS)[0], exact=True)
            assert found.num_cached_tokens == 96
        wait_until_free(both)


def test_on_one_machine_mooncake_takes_no_connection_from_another_interface(tiny_model):
    with prefiller(tiny_model):
        listeners = [each for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"]
        wide = [each.fd for each in listeners if each.laddr.ip in ("0.0.0.0", "::")]
        assert wide
        for descriptor in wide:
            with socket.socket(fileno=os.dup(descriptor)) as listener:
                assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) == b"lo\0"


def test_checkpoints_that_differ_in_one_weight_are_told_apart(tiny_model, tmp_path):
    tuned = shutil.copytree(tiny_model, tmp_path / "tuned")
    edit_tensors(tuned, lambda _: None)
    config = EngineConfig(model=str(tuned))
    before = cache_identity(config, open_checkpoint(config))
    edit_tensors(tuned, lambda tensors: tensors["model.embed_tokens.weight"][-1].neg_())
    assert cache_identity(config, open_checkpoint(config)) != before
