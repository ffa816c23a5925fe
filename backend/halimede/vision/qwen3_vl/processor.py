"""Qwen3-VL and Qwen3.5: a video is pairs of frames, each placed like an image after its time in words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from halimede.processing.images.video import Clip
from halimede.processing.images.video_processor import VideoCut
from halimede.processing.processor import Prompt
from halimede.protocol.media import Video
from halimede.vision.qwen.processor import QwenProcessor
from halimede.vision.qwen.settings import QwenVision
from halimede.vision.qwen3_vl.settings import Qwen3Video

_PAIR = "<|vision_start|><|video_pad|><|vision_end|>"


class Qwen3VLProcessor(QwenProcessor):
    vision_class, video_class = QwenVision, Qwen3Video
    video_settings: Qwen3Video

    def process(self, text: str, images: Sequence[Any], add_special_tokens: bool) -> Prompt:
        """Each pair has its own markers, so those that the template puts round the whole video go."""
        if any(isinstance(source, Video) for source in images):
            text = text.replace(_PAIR, self.video_placeholder)
        return super().process(text, images, add_special_tokens)

    def frame_count(self, clip: Clip, fps: float) -> int:
        s = self.video_settings
        return s.num_frames or int(min(max(clip.seconds * fps, s.min_frames), s.max_frames))

    def spread(self, clip: Clip, count: int) -> list[int]:
        return np.linspace(0, clip.count - 1, count).round().astype(int).tolist()

    def cut_video(self, clip: Clip, numbers: list[int]) -> VideoCut:
        """The frames share one budget of pixels."""
        s, pairs, size = self.video_settings, self.paired(numbers), clip.size
        least, most, frames = s.size.shortest_edge, s.size.longest_edge, sum(map(len, pairs))
        if s.cap_pixels_per_frame:
            each = min(s.max_video_tokens * self.token_side**2, most // len(numbers))
            most = max(each, int(least * 1.05)) * len(numbers)
        if self.config.video_max_pixels:
            most = min(most, frames * self.config.video_max_pixels)
        least = frames * (self.config.video_min_pixels or 0) or min(least, most)
        if (scale := self.token_side / min(size)) > 1:
            size = int(size[0] * scale), int(size[1] * scale)
        text = "".join(f"<{(pair[0] / clip.fps + pair[-1] / clip.fps) / 2:.1f} seconds>{_PAIR}" for pair in pairs)
        return VideoCut(text, pairs, [self.fit(size, least, most, frames)])
