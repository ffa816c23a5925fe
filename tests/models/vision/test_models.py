"""Tiny random image models against transformers."""

import contextlib
import itertools
from dataclasses import replace

import pytest
import torch

from halimede import LLM, SamplingParams, processor_class, register_processor
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.models.vision import decoder
from halimede.models.vision.encoder import Encoder
from halimede.processing import processor as processors
from halimede.processing.processor import load_processor
from halimede.protocol.schema import TokenizeRequest
from halimede.protocol.step import Chunk
from tests.models.ranks import open_ranks
from tests.pictures import conversation, load_image_oracle, make_image_checkpoint, noise, oracle_inputs
from tests.runner.driver import all_logits

CHATS = [
    ("what is", noise(70, 45), "and", noise(20, 60, 1), noise(30, 30, 2), "these?"),
    ("only words, which run beside the pictures " * 4,),
    (noise(70, 45), "the same picture elsewhere"),
]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module", params=["idefics3", "qwen3_vl"])
def model(request, tmp_path_factory):
    return make_image_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def encoded(monkeypatch):
    """The pixels of each piece that goes through an encoder."""
    seen, encode = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, a: (seen.append(a["pixels"].tobytes()), encode(self, a))[1])
    return seen


def open_llm(model, **settings):
    return contextlib.closing(LLM(model, **{"kv_cache_dtype": "float32", "num_blocks": 128} | settings))


def chunked_logits(model, chunk, chats=CHATS, **settings):
    config = EngineConfig(model=str(model))
    processor = load_processor(config, open_checkpoint(config))
    texts = [processor.apply_chat_template(TokenizeRequest(messages=conversation(*parts))) for parts in chats]
    prompts = [processor.process(*text, False) for text in texts]
    if processor.checkpoint.config["model_type"] in ("gemma3", "gemma4"):  # whose images the scheduler never cuts
        spans = [(item.start, item.end) for prompt in prompts for item in prompt.media]
        chunk = next(n for n in itertools.count(chunk) if all(start // n == (end - 1) // n for start, end in spans))
    with open_ranks(model, num_blocks=512, max_num_batched_tokens=2048, **settings) as ranks:
        submit, sent = ranks.submit, set()

        def with_media(plan):
            chunks = [
                Chunk(i, prompts[i].token_ids[start : start + count], start, (), media=prompts[i].media)
                for i, start, count in plan.chunks[:3].T.tolist()
            ]
            media = processor.batch_media(chunks)
            for image in (image for image in media["images"] if image["digest"] not in sent):
                sent.add(image["digest"])
                for runner in ranks.runners:
                    if (
                        runner.model.features
                        and runner.step.parallel.tp_rank == len(sent) % runner.step.parallel.tp_size
                    ):
                        runner.encode(image["digest"], image, lambda error: None)
            submit(replace(plan, media=media))

        ranks.submit = with_media
        return all_logits(ranks, [prompt.token_ids for prompt in prompts], chunk)


def assert_like_transformers(model, found):
    oracle = load_image_oracle(model)
    for parts, logits in zip(CHATS, found, strict=True):
        assert (logits - oracle(**oracle_inputs(model, *parts)).logits[0]).abs().max() < 1e-3


@pytest.mark.parametrize("layout", [{}, {"kernels": "reference"}, {"tp": 2}, {"pp": 2}, {"tp": 3, "pp": 4}], ids=str)
def test_logits_are_those_of_transformers_batched_and_chunked(model, layout):
    assert_like_transformers(model, chunked_logits(model, 23, **layout))


def test_smolvlm2_is_the_same_model_under_another_name(tmp_path):
    model = make_image_checkpoint(tmp_path, "smolvlm")
    assert_like_transformers(model, chunked_logits(model, 100))


def test_chunking_changes_no_bit(model):
    assert all(map(torch.equal, chunked_logits(model, 7), chunked_logits(model, 1000)))


def test_each_piece_is_encoded_once(model, encoded):
    with open_llm(model, max_num_batched_tokens=7) as llm:
        llm.chat([conversation(*parts) for parts in CHATS], GREEDY)
    assert len(encoded) == len(set(encoded)) >= 3


def test_an_image_in_progress_stays_when_there_is_no_room_for_others(model, encoded, monkeypatch):
    monkeypatch.setattr(decoder, "_SPARE_BYTES", 0)
    with open_llm(model, max_num_batched_tokens=5, enable_prefix_caching=False) as llm:
        llm.chat(conversation(*CHATS[0]), GREEDY)
        pieces = len(encoded)
        llm.chat(conversation(*CHATS[0]), GREEDY)
    assert len(set(encoded)) == pieces and len(encoded) == 2 * pieces


def assert_generates_like_transformers(model, llm):
    oracle = load_image_oracle(model)
    for parts, result in zip(CHATS, llm.chat([conversation(*parts) for parts in CHATS], GREEDY), strict=True):
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        theirs, ours = oracle.generate(**oracle_inputs(model, *parts), max_new_tokens=6, **options), result.outputs[0]
        assert result.prompt_token_ids + ours.token_ids == theirs.sequences[0].tolist()
        scores = [step[token].logprob for token, step in zip(ours.token_ids, ours.logprobs, strict=True)]
        assert scores == pytest.approx([row.log_softmax(-1).max().item() for row in theirs.logits], abs=1e-3)


@pytest.mark.parametrize("settings", [{}, {"speculative_tokens": 3}], ids=str)
def test_chat_generates_what_transformers_does(model, settings):
    with open_llm(model, max_num_batched_tokens=37, **settings) as llm:
        assert_generates_like_transformers(model, llm)


@pytest.mark.parametrize("model", ["qwen3_vl"], indirect=True)
def test_images_and_positions_reach_ranks_in_other_processes(model):
    with open_llm(model, max_num_batched_tokens=37, tensor_parallel_size=2) as llm:
        assert_generates_like_transformers(model, llm)


def test_the_cache_serves_only_the_same_image_and_salt(model, encoded):
    def ask(llm, seed, **options):
        (result,) = llm.chat(conversation("some words first " * 4, noise(64, 64, seed), "what?"), GREEDY, **options)
        return result.num_cached_tokens, result.outputs[0].logprobs, result.prompt_token_ids

    with open_llm(model) as llm:
        cold, pieces = ask(llm, 0), len(encoded)
        warm, other = ask(llm, 0), ask(llm, 1)
        assert len(encoded) == 2 * pieces
        assert ask(llm, 0, cache_salt="s") == cold and len(encoded) == 3 * pieces
    with open_llm(model) as llm:
        assert other[1:] == ask(llm, 1)[1:]
    ids = cold[2]
    assert warm == ((len(ids) - 1) // 16 * 16, *cold[1:])
    assert other[2] == ids and other[1] != cold[1] and 0 < other[0] <= ids.index(1001)


def test_generate_takes_images_as_vllm_does(model):
    parts = noise(40, 30), "?"
    with open_llm(model) as llm:
        (chat,) = llm.chat(conversation(*parts), GREEDY)
        (plain,) = llm.generate({"prompt": chat.prompt, "multi_modal_data": {"image": parts[0]}}, GREEDY)
    assert (plain.prompt_token_ids, plain.outputs) == (chat.prompt_token_ids, chat.outputs)


def test_a_batch_whose_images_do_not_fit_in_memory_waits_its_turn(model, monkeypatch):
    monkeypatch.setattr("halimede.processing.images.processor.available_memory", lambda: 8 * 200_000)
    with open_llm(model) as llm:
        results = llm.chat([conversation(noise(64, 64, seed)) for seed in range(30)], GREEDY)
    assert [len(result.outputs[0].token_ids) for result in results] == [6] * 30


@pytest.mark.parametrize("model", ["qwen3_vl"], indirect=True)
def test_a_users_processor_takes_all_three_steps(model, monkeypatch):
    monkeypatch.setattr(processors, "_PROCESSORS", dict(processors._PROCESSORS))
    with open_llm(model) as llm:
        (wanted,) = llm.chat(conversation(noise(40, 30).convert("L"), "SHOUT"), GREEDY)
    steps = []

    @register_processor("qwen3_vl")
    class Own(processor_class("qwen3_vl")):
        def apply_chat_template(self, call):
            text, images = super().apply_chat_template(call)
            return text.replace("shout", "SHOUT"), images

        def cut(self, image):
            return super().cut(image.convert("L").convert("RGB"))

        def batch_media(self, chunks):
            steps.append(len(chunks))
            return super().batch_media(chunks)

    with open_llm(model) as llm:
        (found,) = llm.chat(conversation(noise(40, 30), "shout"), GREEDY)
    assert found.outputs == wanted.outputs and set(steps) == {1}
    assert len(steps) in (7, 8)  # the encoder, six tokens, and perhaps the text that ran while it encoded
