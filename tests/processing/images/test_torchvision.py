"""Our prompts against those of transformers' whole processors, which need torchvision.

PyPI's torchvision does not import beside a CPU build of torch, so no extra has it. Install a pair that match.
"""

import numpy as np
import pytest
import transformers

from tests.pictures import drawing, write_small_files
from tests.processing.images.test_processor import open_processor, prompt_of, values
from tests.videos import film, numbered, video_part, whole_processor_inputs

pytest.importorskip("torchvision")
pytestmark = pytest.mark.long

_OPTIONS = {"smolvlm": {"image_seq_len": 16}, "gemma3": {"image_seq_length": 16}}
_OPTIONS["mistral3"] = {"patch_size": 4, "spatial_merge_size": 2}


@pytest.mark.parametrize(
    "family", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "mistral3", "gemma3"]
)
def test_images(tmp_path, family):
    model = write_small_files(tmp_path, family)
    theirs = transformers.AutoProcessor.from_pretrained(model, **_OPTIONS.get(family, {}))
    parts = "a", drawing("ellipse", "red", (70, 45)), "b", drawing("rectangle", "blue", (20, 61)), "c"
    wanted = whole_processor_inputs(theirs, parts, theirs.tokenizer.chat_template)["input_ids"][0].tolist()
    assert prompt_of(open_processor(model), *parts).token_ids == wanted


@pytest.mark.parametrize(("count", "rate", "size"), [(5, 10, (8, 6)), (47, 7, (64, 48)), (300, 29.97, (40, 120))])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smolvlm", {}),
        ("smolvlm", {"fps": 1, "num_frames": 3}),
        ("qwen2_5_vl", {"fps": 2}),
        ("qwen2_5_vl", {"fps": 3, "cap_pixels_per_frame": True, "max_video_tokens": 100}),
        ("qwen2_5_vl", {"num_frames": 3}),
        ("qwen3_vl", {}),
        ("qwen3_5", {"fps": 3, "cap_pixels_per_frame": True, "max_video_tokens": 20}),
    ],
    ids=str,
)
def test_videos(tmp_path, family, settings, count, rate, size):
    model, path = write_small_files(tmp_path, family), tmp_path / "a.mp4"
    path.write_bytes(film([numbered(number, size) for number in range(count)], rate=str(rate)))
    processor = transformers.AutoProcessor.from_pretrained(model, **_OPTIONS.get(family, {}))
    template = processor.tokenizer.chat_template.replace("'video': ''", "'video': '<video>'")
    theirs = whole_processor_inputs(processor, ("a", path, "b"), template, **settings)
    ours = prompt_of(open_processor(model, mm_processor_kwargs=settings), "a", video_part(path), "b")
    assert ours.token_ids == theirs["input_ids"][0].tolist()

    frames = np.stack(list(map(values, ours.media)))
    if family == "smolvlm":
        frames, wanted = frames[:, 0].transpose(0, 3, 1, 2), theirs["pixel_values"][0]
    else:  # by token, and then by patch
        pairs, _, height, width, _ = frames.shape
        frames = frames.reshape(pairs, 2, height // 8, 2, 4, width // 8, 2, 4, 3).transpose(0, 2, 5, 3, 6, 8, 1, 4, 7)
        frames, wanted = frames.reshape(-1, 96), theirs["pixel_values_videos"]
    level = 1 / 255 / 0.2  # torchvision and Pillow round each pass of a resize differently
    np.testing.assert_allclose(frames, wanted, atol=2.01 * level)
    if family == "qwen2_5_vl":
        times = (np.arange(pairs, dtype=np.float32) * (3 * theirs["second_per_grid_ts"][0]).numpy()).astype(int)
        assert [item.arrays["place"][0] for item in ours.media] == times.tolist()
