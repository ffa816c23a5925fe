"""From a request's video to a prompt. Every file and address here is the test's own."""

import base64
import json
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.protocol.media import Video
from halimede.vision.idefics3.smolvlm_processor import in_words
from tests.pictures import data_uri, file_of, noise, write_small_files
from tests.processing.images.test_processor import open_processor, prompt_of
from tests.videos import film, number_of, numbered, video_part

PAD = "<|video_pad|>"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    names = "smolvlm", "qwen2_5_vl", "qwen3_vl", "mistral3"
    return {name: write_small_files(tmp_path_factory.mktemp(name), name) for name in names}


def frames_of(prompt):
    return [number_of(frame) for item in prompt.media for frame in item.arrays["pixels"]]


def text_of(processor, prompt):
    """The user's part, with one token for each piece."""
    later = {place for item in prompt.media for place in range(item.start + 1, item.end)}
    text = processor.tokenizer.decode([t for place, t in enumerate(prompt.token_ids) if place not in later], False)
    return text.removeprefix("<|im_start|>user\n").partition("<|im_end|>")[0]


def test_smolvlm2_tells_each_frames_time(models):
    processor = open_processor(models["smolvlm"])
    prompt = prompt_of(processor, video_part(film(131, rate=2)), "Is <video> a tag?")
    tile = "<fake_token_around_image><global-img><image><fake_token_around_image>"
    assert frames_of(prompt) == [2, 27, 52, 78, 103, 129]  # without the first and the last second
    assert text_of(processor, prompt) == (
        "You are provided the following series of six frames from a 0:01:05 [H:MM:SS] video.\n"
        + "".join(f"\nFrame from {time}:{tile}" for time in ("00:01", "00:13", "00:26", "00:39", "00:51", "01:04"))
        + "\n\nIs <video> a tag?"
    )


@pytest.mark.long
def test_counts_in_words_are_those_of_num2words():
    from num2words import num2words

    assert list(map(in_words, range(4097))) == list(map(num2words, range(4097)))


def test_qwen3_vl_tells_each_pairs_time(models):
    processor = open_processor(models["qwen3_vl"])
    prompt = prompt_of(processor, video_part(film(27)), "?")
    assert frames_of(prompt) == [0, 6, 13, 20, 26, 26]
    pair = f"<|vision_start|>{PAD}<|vision_end|>"
    assert text_of(processor, prompt) == f"<0.3 seconds>{pair}<1.6 seconds>{pair}<2.6 seconds>{pair}?"


@pytest.mark.parametrize(("count", "rate", "size"), [(3, 10, (8, 6)), (47, 7, (64, 48)), (200, 3, (40, 120))])
def test_frames_and_sizes_are_those_of_transformers(models, count, rate, size):
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize
    from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
    from transformers.video_utils import VideoMetadata

    frames = np.stack([numbered(number, size) for number in range(count)])
    about = VideoMetadata(count, rate, duration=count / rate)
    part = {"type": "video", "video": (frames, {"fps": rate, "do_sample_frames": True})}
    for name, theirs in (("smolvlm", SmolVLMVideoProcessor), ("qwen3_vl", Qwen3VLVideoProcessor)):
        numbers = theirs.from_pretrained(models[name]).sample_frames(about).tolist()
        prompt = prompt_of(open_processor(models[name]), part)
        assert frames_of(prompt)[: len(numbers)] == numbers and len(frames_of(prompt)) <= len(numbers) + 1
    wanted = smart_resize(len(numbers), *size[::-1], factor=8, min_pixels=32 * 32, max_pixels=128 * 128)
    assert prompt.media[0].arrays["pixels"].shape == (2, *wanted, 3)


@pytest.mark.parametrize(
    ("name", "settings", "numbers", "size"),
    [
        ("qwen2_5_vl", {}, [0, 5, 10, 15, 20, 25], (64, 48)),
        ("qwen2_5_vl", {"video_num_frames": 3, "video_max_pixels": 800}, [0, 10, 20, 20], (32, 24)),
        ("qwen2_5_vl", {"mm_processor_kwargs": {"num_frames": 2, "max_pixels": 800}}, [0, 15], (32, 24)),
        ("qwen3_vl", {"video_fps": 3, "video_num_frames": 2}, [0, 29], (64, 48)),
        ("qwen3_vl", {"video_fps": 1, "video_num_frames": 8, "video_max_pixels": 800}, [0, 10, 19, 29], (32, 24)),
        ("qwen3_vl", {"video_num_frames": 2, "video_min_pixels": 4800}, [0, 29], (80, 64)),
        ("qwen3_vl", {"mm_processor_kwargs": {"fps": 1, "max_pixels": 300}}, [0, 10, 19, 29], (64, 48)),
        ("qwen3_vl", {"mm_processor_kwargs": {"videos_kwargs": {"size": {"longest_edge": 4800}}}}, None, (32, 24)),
        ("smolvlm", {"video_num_frames": 8}, [0, 4, 8, 12, 16, 20, 24, 29], (32, 32)),
        ("smolvlm", {"mm_processor_kwargs": {"fps": 1}}, [0, 14, 29], (32, 32)),
    ],
    ids=range(10),
)
def test_settings_choose_the_frames_and_their_size(models, name, settings, numbers, size):
    prompt = prompt_of(open_processor(models[name], **settings), video_part(film(30)))
    assert frames_of(prompt) == (numbers or [0, 6, 12, 17, 23, 29])
    assert {item.arrays["pixels"].shape[2:0:-1] for item in prompt.media} == {size}


def test_an_override_that_neither_medium_has_stops_the_load(models):
    for overrides in ({"nframes": 2}, {"videos_kwargs": {"max_pixels": 9}}, {"images_kwargs": {"fps": 1}}):
        with pytest.raises(LoadError, match="is not one of"):
            open_processor(models["qwen3_vl"], mm_processor_kwargs=overrides)


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def test_every_source_gives_the_same_prompt_under_the_rules_of_images(models, tmp_path):
    (path := tmp_path / "my clip.mp4").write_bytes(data := film(30))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        named = [f"http://{host}/my%20clip.mp4", path.as_uri(), str(path), path.name]
        allowed = {"allowed_media_domains": host, "allowed_local_media_path": str(tmp_path)}
        own = [data, path, base64.b64encode(data).decode(), video_part(data)["video_url"]["url"]]
        processor, strict = open_processor(models["qwen3_vl"], **allowed), open_processor(models["qwen3_vl"])
        small = open_processor(models["qwen3_vl"], max_video_bytes=len(data) - 1, **allowed)
        prompts = [processor.process(PAD, [Video(source)], False) for source in named + own]
        assert len({tuple(item.digest for item in prompt.media) for prompt in prompts}) == 1
        for source in named:
            with pytest.raises(InvalidRequest, match=r"video\.0: .*--allowed-"):
                strict.process(PAD, [Video(source)], False)
        for source in named + own:
            with pytest.raises(InvalidRequest, match=r"video\.0: is larger than max_video_bytes"):
                small.process(PAD, [Video(source)], False)
        server.shutdown()


def test_frames_are_taken_as_they_are_a_second_apart(models):
    pictures = [numbered(number) for number in (9, 3, 5, 7)]
    jpegs = ",".join(base64.b64encode(file_of(each, "JPEG")).decode() for each in pictures)
    array, processor = np.stack(pictures), open_processor(models["qwen3_vl"])
    lists = [pictures, list(map(data_uri, pictures)), list(array), array, array.transpose(0, 3, 1, 2).astype(float)]
    for source in (f"data:video/jpeg;base64,{jpegs}", *lists):
        prompt = prompt_of(processor, video_part(source))
        assert frames_of(prompt) == [9, 3, 5, 7] and "<2.5 seconds>" in text_of(processor, prompt)
    about = {"fps": 10, "frames_indices": [0, 20, 40, 60], "total_num_frames": 70, "duration": 7}
    assert "<5.0 seconds>" in text_of(processor, prompt_of(processor, video_part((array, about))))
    fewer = open_processor(models["qwen3_vl"], video_num_frames=2, video_fps=0.5)
    prompt = prompt_of(fewer, video_part(pictures))
    assert frames_of(prompt) == [9, 7] and "<3.0 seconds>" in text_of(fewer, prompt)


def test_images_and_videos_each_fill_their_own_placeholders(models):
    media = [noise(16, 16), Video([numbered(1)]), Video([numbered(2)])]
    prompt = open_processor(models["qwen2_5_vl"]).process(f"{PAD}a<|image_pad|>b{PAD}", media, False)
    assert [prompt.token_ids[item.start] for item in prompt.media] == [1003, 1001, 1003]
    assert [number_of(prompt.media[place].arrays["pixels"][0]) for place in (0, 2)] == [1, 2]


ONE = [numbered(0)]


@pytest.mark.parametrize(
    ("settings", "parts", "cause"),
    [
        ({}, [video_part(ONE)] * 9, "video: there are 9 videos, more than max_videos, 8"),
        ({"limit_mm_per_prompt": '{"video": 0}'}, [video_part(ONE)], "more than max_videos, 0"),
        ({"limit_mm_per_prompt": 0}, [video_part(ONE)], "more than max_videos, 0"),
        ({}, [video_part(ONE), video_part(b"no film")], "video.1: is corrupt, or is not one of MP4"),
        ({}, [video_part(None)], "video.0: must be a data URI"),
        ({}, [video_part("data:audio/wav;base64,AAAA")], "is audio, and only videos are taken"),
        ({}, [video_part([])], "from 1 to 4096 frames"),
        ({}, [video_part("data:video/jpeg;base64," + "," * 5000)], "from 1 to 4096 frames"),
        ({}, [video_part("data:video/jpeg;base64,AAAA")], "frame 0 is corrupt"),
        ({}, [video_part([*ONE, "/a.png"])], "frame 1 .*--allowed-local-media-path"),
        ({}, [video_part([*ONE, noise(9, 8)])], "frame 1 has 9 x 8 pixels, and frame 0 64 x 48"),
        ({}, [video_part(np.full((2, 8, 8, 3), 0.5))], "whole numbers from 0 to 255"),
        ({}, [video_part(np.zeros((8, 8, 3), np.uint8))], r"an array of \[frames, height, width, 3\]"),
        ({}, [video_part((ONE, {"fps": 0}))], "positive fps"),
        ({}, [video_part((ONE, {"frames_indices": [1, 2]}))], "frames_indices must number each frame"),
        ({}, [video_part(ONE) | {"fps": 1}], r"content\.0\.fps: is not supported"),
        ({"max_video_seconds": 2}, [video_part(ONE * 3)], "longer than max_video_seconds"),
        ({"video_timeout": 1e-9}, [video_part(ONE)], "not decoded within video_timeout"),
        # Before any but the first frame is decoded:
        ({"max_model_len": 90}, [video_part([*ONE, "", "", ""])], "to 96 tokens; max_model_len is 90. Its 4 frames"),
    ],
    ids=range(19),
)
def test_refusals_name_the_cause(models, settings, parts, cause):
    with pytest.raises(InvalidRequest, match=cause):
        prompt_of(open_processor(models["qwen3_vl"], **settings), *parts)


def test_a_video_needs_a_placeholder_a_model_that_takes_it_and_room(models, monkeypatch):
    with pytest.raises(InvalidRequest, match=r"needs one <video> for each video, and it has 0 for 1"):
        open_processor(models["smolvlm"]).process("<image>", [noise(8, 8), Video(ONE)], False)
    with pytest.raises(InvalidRequest, match="video: this model takes no videos"):
        open_processor(models["mistral3"]).process("a", [Video(ONE)], False)
    monkeypatch.setattr("halimede.processing.images.processor.available_memory", lambda: 8 * 3 * 64 * 48 * 3)
    processor = open_processor(models["qwen3_vl"], limit_mm_per_prompt={"image": 0, "video": 1})
    assert prompt_of(processor, video_part(ONE * 2)).media
    with pytest.raises(InvalidRequest, match="all open requests have"):
        prompt_of(processor, video_part(ONE * 4))


def test_without_the_extra_frames_work_and_a_file_names_it(models):
    code = f"""
import sys; sys.modules["av"] = None
from PIL import Image
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.processing.processor import load_processor
from halimede.protocol.media import Video
processor = load_processor(config := EngineConfig(model={json.dumps(str(models["qwen3_vl"]))}), open_checkpoint(config))
for source in ([Image.new("RGB", (8, 8))], b"a file"):
    print(len(processor.process("{PAD}", [Video(source)], False).media))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.stdout == "1\n" and "invalid_argument: video.0" in result.stderr and "'.[video]'" in result.stderr
