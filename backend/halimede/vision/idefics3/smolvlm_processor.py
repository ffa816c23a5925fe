"""SmolVLM2: Idefics3's images, and videos as a tile for each frame, after its time in words."""

from datetime import timedelta

import numpy as np
from loguru import logger

from halimede.config.vision import read_preprocessing
from halimede.processing.chat.messages import Message
from halimede.processing.images.video import Clip
from halimede.processing.images.video_processor import VideoCut, VideoProcessor
from halimede.vision.idefics3.processor import LONGEST_EDGE, Idefics3Processor, with_long_side
from halimede.vision.idefics3.settings import SmolVLMVideo

_UNITS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen"""
_TENS = "zero ten twenty thirty forty fifty sixty seventy eighty ninety"


class SmolVLMProcessor(Idefics3Processor, VideoProcessor):
    video_placeholder = "<video>"
    other_medium = SmolVLMVideo
    video_settings: SmolVLMVideo

    def read_settings(self) -> None:
        super().read_settings()
        overrides = self.config.mm_processor_kwargs
        self.video_settings = read_preprocessing(SmolVLMVideo, self.checkpoint, overrides, type(self.settings))
        if self.config.video_min_pixels or self.config.video_max_pixels:
            logger.info("video_min_pixels and video_max_pixels have no effect here: a frame is always one tile")

    def for_template(self, messages: list[Message]) -> list[Message]:
        """The published templates know no video, and would leave it out."""
        video = {"type": "text", "text": self.video_placeholder}
        return super().for_template(
            [m | {"content": [video if part["type"] == "video" else part for part in m["content"]]} for m in messages]
        )

    def frame_count(self, clip: Clip, fps: float) -> int:
        return round(min(fps * clip.seconds, self.video_settings.max_frames))

    def spread(self, clip: Clip, count: int) -> list[int]:
        """A long video loses its first and last second."""
        s, first, last = self.video_settings, 0, clip.count - 1
        if clip.seconds - 2 > s.max_frames * (self.config.video_fps or s.fps):
            first, last = int(clip.fps), min(int(clip.count - clip.fps), last)
        return np.unique(np.linspace(first, last, count, dtype=int)).tolist()

    def cut_video(self, clip: Clip, numbers: list[int]) -> VideoCut:
        count, length = in_words(len(numbers)), timedelta(seconds=int(clip.seconds))
        text = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        for number in numbers:
            minutes, seconds = divmod(int(number / clip.fps), 60)
            text += f"\nFrame from {minutes:02}:{seconds:02}:{self.whole}"
        size = with_long_side(clip.size, min(self.video_settings.size.longest_edge, LONGEST_EDGE), 2)
        return VideoCut(text + "\n\n", [[number] for number in numbers], [size, (self.tile, self.tile)])


def in_words(number: int) -> str:
    """In British English, as in training."""
    for unit, name in ((1000, "thousand"), (100, "hundred")):
        if number >= unit:
            head, rest = f"{in_words(number // unit)} {name}", number % unit
            return head + (f"{' and' if rest < 100 else ','} {in_words(rest)}" if rest else "")
    if number < 20:
        return _UNITS.split()[number]
    return _TENS.split()[number // 10] + (f"-{in_words(number % 10)}" if number % 10 else "")
