"""Each image family, as its makers publish it, against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.vision import VISION_FAMILIES
from halimede.models import registry
from halimede.processing.chat.messages import read_messages
from halimede.protocol.errors import InvalidRequest, LoadError
from tests.checkpoints import edit_json
from tests.models.vision.test_models import (
    CHATS,
    GREEDY,
    assert_generates_like_transformers,
    assert_like_transformers,
    chunked_logits,
    open_llm,
)
from tests.pictures import IMAGE_FAMILIES, conversation, load_image_oracle, make_image_checkpoint, noise, oracle_inputs
from tests.processing.images.test_processor import open_processor, prompt_of
from tests.videos import film, video_part

NEWER = sorted(IMAGE_FAMILIES.keys() - {"idefics3", "smolvlm", "qwen3_vl"})  # those are in test_models.py


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    made = {}
    return lambda name: (
        made.get(name) or made.setdefault(name, make_image_checkpoint(tmp_path_factory.mktemp(name), name))
    )


@pytest.fixture(params=NEWER)
def model(request, checkpoint):
    return checkpoint(request.param)


def test_every_family_has_a_case():
    assert VISION_FAMILIES.keys() <= IMAGE_FAMILIES.keys()


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"tp": 2, "pp": 2},
        *(pytest.param(x, marks=pytest.mark.long) for x in ({"tp": 2}, {"pp": 2}, {"kernels": "reference"})),
    ],
    ids=str,
)
def test_logits_are_those_of_transformers(model, layout):
    assert_like_transformers(model, chunked_logits(model, 23, **layout))


def test_the_engine_generates_what_transformers_does_cold_and_after_a_prefix_hit(model):
    with open_llm(model, max_num_batched_tokens=21, num_blocks=512) as llm:
        assert_generates_like_transformers(model, llm)
        assert llm.engine.stats().cached_tokens == 0
        assert_generates_like_transformers(model, llm)
        assert llm.engine.stats().cached_tokens > 0


@pytest.mark.long
@pytest.mark.parametrize("family", NEWER)
def test_a_checkpoint_that_transformers_has_just_saved(tmp_path, family):
    model = make_image_checkpoint(tmp_path, family, published=False)
    assert_like_transformers(model, chunked_logits(model, 100))


@pytest.mark.long
@pytest.mark.parametrize("layout", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}], ids=str)
def test_ranks_in_other_processes(model, layout):
    with open_llm(model, max_num_batched_tokens=21, num_blocks=512, **layout) as llm:
        assert_generates_like_transformers(model, llm)


@pytest.mark.parametrize(("method", "least"), [("int8", 0.9), pytest.param("int4", 0.7, marks=pytest.mark.long)])
def test_quantized_at_load(model, method, least):
    exact, rounded = (torch.cat(chunked_logits(model, 1000, quantization=each)) for each in (None, method))
    assert not torch.equal(exact, rounded) and torch.cosine_similarity(exact, rounded).mean() > least


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"])
def test_a_video_beside_an_image_gives_the_logits_of_transformers(checkpoint, family):
    """transformers' model gets our ids and frames. Those are held to its processors' in test_video.py."""
    model, frames = checkpoint(family), [noise(40, 24, seed) for seed in range(37)]
    parts = "see", video_part(film(frames, rate=7)), "and", noise(20, 30), "then say"
    prompt, inputs = prompt_of(open_processor(model), *parts), oracle_inputs(model, parts[3])
    pairs = [item.arrays for item in prompt.media[:-1]]
    cutter = transformers.Qwen2VLImageProcessorPil.from_pretrained(model, do_resize=False, do_rescale=False)
    values = [(pair["pixels"] * pair["scale"] + pair["shift"]).astype(np.float32) for pair in pairs]
    stills = cutter([frame for pair in values for frame in pair], do_normalize=False, return_tensors="pt")
    patches = stills["pixel_values"].view(len(pairs), 2, -1, 3, 2, 16)[:, :, :, :, 0].permute(0, 2, 3, 1, 4)
    ids = torch.tensor([prompt.token_ids])
    inputs |= {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 1001) + 2 * (ids == 1003),
        "pixel_values_videos": patches.flatten(0, 1).flatten(1),
        "video_grid_thw": torch.tensor([[len(pairs), *stills["image_grid_thw"][0, 1:]]]),
    }
    if family == "qwen2_5_vl":
        inputs["second_per_grid_ts"] = torch.tensor([37 / 7 / len(pairs)])
    (logits,) = chunked_logits(model, 23, chats=[parts])
    assert len(pairs) == 5 and (logits - load_image_oracle(model)(**inputs).logits[0]).abs().max() < 1e-3


def test_qwen2_5_vl_follows_a_videos_clock_past_the_context_and_in_the_cache(checkpoint):
    """The same frames, ever more slowly. At 3 positions a second, 800 seconds are far past the context."""
    frames = np.stack([noise(16, 16, seed) for seed in range(8)])

    def ask(llm, fps):
        (result,) = llm.chat(conversation({"type": "video", "video": (frames, {"fps": fps})}, "what " * 9), GREEDY)
        return result.outputs[0].logprobs

    with open_llm(checkpoint("qwen2_5_vl"), max_model_len=128) as llm:
        quick, slow = ask(llm, 1), ask(llm, 0.01)
        with pytest.raises(InvalidRequest, match="too long for so few frames"):
            llm.chat(conversation(*[{"type": "video", "video": (frames, {"fps": 0.001})}] * 2))
    with open_llm(
        checkpoint("qwen2_5_vl"), enable_prefix_caching=False, max_model_len=4096, allow_long_max_model_len=True
    ) as llm:
        assert quick != slow == ask(llm, 0.01)


@pytest.mark.parametrize("cause", ["no files", "transformers", "soft caps"])
def test_without_its_encoder_a_family_serves_text_and_refuses_images(tmp_path, cause):
    model = make_image_checkpoint(tmp_path, "gemma3")
    if cause == "no files":
        (model / "preprocessor_config.json").unlink()
    if cause == "soft caps":
        text = json.loads((model / "config.json").read_text())["text_config"]
        edit_json(model / "config.json", text_config=text | {"attn_logit_softcapping": 50.0})
    with open_llm(model, model_impl="transformers" if cause == "transformers" else "auto") as llm:
        assert len(llm.chat(conversation(*CHATS[1]), GREEDY)[0].outputs[0].token_ids) == 6
        with pytest.raises(InvalidRequest, match="image: this model is served without its encoder"):
            llm.chat(conversation(*CHATS[2]))


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("qwen2_5_vl", {"rope_scaling": {"mrope_section": [2, 3, 4]}}, "mrope_section must add up to 8"),
        ("mistral3", {"text_config": {"model_type": "qwen3"}}, "must be of mistral or ministral3"),
        ("mistral3", {"image_token_index": 10}, r"image_token_index is 10, but \[IMG\] is token 1001"),
        ("gemma3", {"mm_tokens_per_image": 9}, "mm_tokens_per_image"),
    ],
    ids=range(4),
)
def test_a_config_that_would_be_misread_is_refused(checkpoint, family, overrides, cause):
    with pytest.raises(LoadError, match=cause):
        open_llm(checkpoint(family), hf_overrides=overrides)


def test_ministral_3_has_no_window_where_its_config_names_none(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("ministral3"), tmp_path / "model")
    text = json.loads((model / "config.json").read_text())["text_config"]
    edit_json(model / "config.json", text_config={key: text[key] for key in text.keys() - {"sliding_window"}})
    found = open_checkpoint(EngineConfig(model=str(model)))
    assert registry.family(found).config_class.read(found.text_config).window(0) is None


@pytest.mark.parametrize("key", ["max_pixels", "resized_height"])
def test_an_image_part_that_asks_for_a_size_is_refused(key):
    with pytest.raises(InvalidRequest, match=f"content.0.{key}"):
        read_messages([{"role": "user", "content": [{"type": "image", "image": "a.png", key: 9}]}], takes_images=True)
