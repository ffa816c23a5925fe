import json
import random

import numpy as np
import pytest

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.processing.processor import load_processor
from halimede.protocol.errors import InvalidRequest, LoadError, RequestError
from halimede.protocol.schema import TokenizeRequest
from halimede.protocol.step import Chunk
from tests.checkpoints import CHAT_TEMPLATE
from tests.pictures import SMOLVLM, conversation, data_uri, file_of, noise, oracle_inputs, write_small_files


def open_processor(model, **settings):
    config = EngineConfig(model=str(model), **settings)
    return load_processor(config, open_checkpoint(config))


def prompt_of(processor, *parts):
    return processor.process(*processor.apply_chat_template(TokenizeRequest(messages=conversation(*parts))), False)


def values(item):
    return item.arrays["pixels"] * item.arrays["scale"] + item.arrays["shift"]


def sizes(count):
    rng = random.Random(0)
    return [(1, 1), (200, 1), (3, 400), (32, 32), (96, 64), (33, 97)] + [
        (rng.randint(2, 150), rng.randint(2, 150)) for _ in range(count)
    ]


@pytest.fixture
def idefics3(tmp_path):
    return write_small_files(tmp_path, "idefics3")


@pytest.fixture
def qwen3_vl(tmp_path):
    return write_small_files(tmp_path, "qwen3_vl")


@pytest.mark.parametrize(
    "settings", [{}, {"size": {"longest_edge": 75}}, {"do_resize": False}, {"do_image_splitting": False}], ids=str
)
def test_idefics3_has_the_ids_and_tiles_of_transformers(idefics3, settings):
    processor = open_processor(idefics3, mm_processor_kwargs=json.dumps(settings), allow_long_max_model_len=True)
    for size in sizes(8):
        parts = "look", noise(*size), "\nand", noise(40, 20)
        ours, theirs = prompt_of(processor, *parts), oracle_inputs(idefics3, *parts, **settings)
        assert ours.token_ids == theirs["input_ids"][0].tolist(), size
        tiles = theirs["pixel_values"][0].permute(0, 2, 3, 1)
        np.testing.assert_allclose([values(item) for item in ours.media], tiles, atol=1e-5)


def test_smolvlm_with_its_own_settings():
    parts = noise(200, 150), "What is this?"
    ours, theirs = prompt_of(open_processor(SMOLVLM), *parts), oracle_inputs(SMOLVLM, *parts)
    assert ours.token_ids == theirs["input_ids"][0].tolist() and len(ours.media) == 13
    for item, tile in zip(ours.media, theirs["pixel_values"][0].permute(0, 2, 3, 1).numpy(), strict=True):
        assert np.abs(values(item) - tile).max() < 1e-5


def test_qwen3_vl_has_the_sizes_of_transformers(qwen3_vl):
    processor = open_processor(qwen3_vl)
    for size in sizes(20):
        ours, theirs = prompt_of(processor, noise(*size), "?"), oracle_inputs(qwen3_vl, noise(*size), "?")
        assert ours.token_ids == theirs["input_ids"][0].tolist()
        assert [side // 4 for side in ours.media[0].arrays["pixels"].shape[:2]] == theirs["image_grid_thw"][
            0, 1:
        ].tolist()


def test_mistral3_has_the_ids_and_pixels_of_transformers(tmp_path):
    processor = open_processor(model := write_small_files(tmp_path, "mistral3"))
    for size in [(1, 1), (48, 48), (49, 8), *sizes(12)[3:]]:
        ours, theirs = prompt_of(processor, noise(*size), "?"), oracle_inputs(model, noise(*size), "?")
        assert ours.token_ids == theirs["input_ids"][0].tolist(), size
        np.testing.assert_allclose(values(ours.media[0]), theirs["pixel_values"][0].permute(1, 2, 0), atol=1e-5)
    assert prompt_of(processor, noise(200, 1)).media[0].arrays["pixels"].shape == (8, 48, 3)  # transformers fails


def test_gemma3_pans_and_scans_as_transformers_does(tmp_path):
    settings = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20, "pan_and_scan_max_num_crops": 3}
    processor = open_processor(model := write_small_files(tmp_path, "gemma3"), mm_processor_kwargs=settings)
    counts = set()
    for size in sizes(14)[3:]:
        ours, theirs = prompt_of(processor, noise(*size), "?"), oracle_inputs(model, noise(*size), "?", **settings)
        assert ours.token_ids == theirs["input_ids"][0].tolist(), size
        np.testing.assert_allclose(list(map(values, ours.media)), theirs["pixel_values"].permute(0, 2, 3, 1), atol=1e-5)
        counts.add(len(ours.media))
    assert counts == {1, 3, 4}


def test_the_digest_follows_the_pixels_and_not_the_file(qwen3_vl):
    processor, image, changed = open_processor(qwen3_vl), noise(32, 16), noise(32, 16)
    changed.putpixel((31, 15), (1, 2, 3))
    sources = [image, data_uri(image), file_of(image, "BMP"), changed]
    sources += [noise(1, 1).resize(size, 0) for size in [(32, 16), (16, 32)]]  # the same bytes in another shape
    digests = [processor.process("<|image_pad|>", [source], False).media[0].digest for source in sources]
    assert [digests.index(digest) for digest in digests] == [0, 0, 0, 3, 4, 5]


def test_a_step_gets_each_image_that_it_touches_once(qwen3_vl):
    processor = open_processor(qwen3_vl)
    prompt = processor.process("a<|image_pad|>b<|image_pad|>", [noise(24, 16), noise(16, 16)], False)
    ids, (first, _) = prompt.token_ids, prompt.media
    chunks = [Chunk(7, [5], 40, []), Chunk(8, ids[3:8], 3, [], media=prompt.media)]
    chunks += [Chunk(9, ids[:3], 0, [], media=prompt.media), Chunk(10, [5], 12, [], media=prompt.media)]
    step = processor.batch_media(chunks)
    (image,) = step["images"]
    assert (image["digest"], image["tokens"], image["places"]) == (first.digest, 6, [(8, 1, 2, 4), (9, 7, 0, 2)])
    assert step["positions"].tolist() == [
        [40, 1, 1, 1, 1, 4, 0, 1, 1, 7],
        [40, 1, 2, 2, 2, 4, 0, 1, 1, 7],
        [40, 3, 1, 2, 3, 4, 0, 1, 2, 7],
    ]


@pytest.mark.parametrize(
    ("settings", "text", "count", "cause"),
    [
        ({}, "no place for it", 1, "image: the prompt needs one <image> for each image, and it has 0 for 1"),
        ({}, "<image>", 0, "it has 1 for 0"),
        ({}, "<image>" * 17, 17, "17 images, more than limit_mm_per_prompt, 16"),
        ({"limit_mm_per_prompt": '{"image": 1, "video": 0}'}, "<image>" * 2, 2, "limit_mm_per_prompt, 1"),
        ({"max_image_pixels": 399}, "<image>", 1, "image.0: has 20 x 20 pixels, more than max_image_pixels"),
        ({"max_model_len": 300}, "<image>" * 3, 3, "image.1: .*: takes the images to 320 tokens; max_model_len is 300"),
    ],
    ids=range(6),
)
def test_refusals_name_the_cause(idefics3, settings, text, count, cause):
    with pytest.raises(InvalidRequest, match=cause):
        open_processor(idefics3, **settings).process(text, [noise(20, 20)] * count, False)


def test_open_requests_hold_a_bounded_number_of_pixels(qwen3_vl, monkeypatch):
    monkeypatch.setattr("halimede.processing.images.processor.available_memory", lambda: 8 * 2 * 32 * 32 * 3)
    processor = open_processor(qwen3_vl)
    held = [prompt_of(processor, noise(32, 32, seed)) for seed in (0, 0, 0, 0, 1, 2)]  # equal images count once
    with pytest.raises(RequestError, match="overloaded: the images"):
        prompt_of(processor, noise(32, 32, 3))
    assert prompt_of(processor, "text").token_ids
    held.pop()
    assert prompt_of(processor, noise(32, 32, 3)).media


@pytest.mark.parametrize("kind", ["video_url", "video", "input_audio", "audio_url"])
def test_video_and_audio_parts_are_refused_by_a_model_for_images(idefics3, kind):
    with pytest.raises(InvalidRequest, match=f"messages.0.content.0: .*{kind}"):
        open_processor(idefics3).apply_chat_template(
            TokenizeRequest(messages=[{"role": "user", "content": [{"type": kind}]}])
        )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mm_processor_kwargs": {"longest_edge": 64}}, "'longest_edge' is not one of .*size"),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 0}}}, "mm_processor_kwargs: size.longest_edge"),
        ({"mm_processor_kwargs": {"size": {"height": 64}}}, "size.height: is not supported"),
        ({"mm_processor_kwargs": {"max_image_size": {"longest_edge": 64}}}, "the encoder takes tiles of 32"),
        ({"mm_processor_kwargs": "{size"}, "mm_processor_kwargs"),
        ({"limit_mm_per_prompt": {"film": 1}}, "its keys must be image, video or audio"),
    ],
    ids=range(6),
)
def test_bad_settings_stop_the_load(idefics3, settings, cause):
    with pytest.raises(LoadError, match=cause):
        open_processor(idefics3, **settings)


def test_settings_are_read_from_either_file(idefics3):
    alone = idefics3 / "preprocessor_config.json"
    text, wanted = alone.read_text(), open_processor(idefics3).settings
    alone.unlink()
    with pytest.raises(LoadError, match=r"preprocessor_config\.json"):
        open_processor(idefics3)
    (idefics3 / "processor_config.json").write_text(f'{{"image_processor": {text}}}', encoding="utf-8-sig")
    assert open_processor(idefics3).settings == wanted


@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_vl", "mistral3", "gemma3"])
def test_a_placeholder_in_the_users_text_stays_text(tmp_path, model_type):
    processor = open_processor(write_small_files(tmp_path, model_type))
    text, placeholder = f"Is {processor.placeholder} or {processor.piece_token} a tag?", 1001
    alone, beside = prompt_of(processor, text), prompt_of(processor, noise(32, 32), text)
    assert placeholder not in alone.token_ids and text in processor.tokenizer.decode(alone.token_ids)
    inside = [token for item in beside.media for token in beside.token_ids[item.start : item.end]]
    assert beside.token_ids.count(placeholder) == inside.count(placeholder) > 0
    assert len(inside) == inside.count(placeholder) + 3 * (model_type == "mistral3")  # the breaks between four rows


def test_plain_text_goes_as_a_string_to_a_template_that_takes_only_those(qwen3_vl):
    processor = open_processor(qwen3_vl, chat_template=CHAT_TEMPLATE)
    assert "user\none\ntwo<|im_end|>" in processor.tokenizer.decode(prompt_of(processor, "one", "two").token_ids, False)
