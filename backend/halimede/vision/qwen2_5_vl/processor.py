"""Qwen2.5-VL: a video is pairs of frames with no text between them, whose positions in time follow its clock."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from halimede.processing.images.video import Clip
from halimede.processing.images.video_processor import VideoCut
from halimede.processing.processor import Prompt
from halimede.protocol.errors import InvalidRequest
from halimede.vision.qwen.processor import QwenProcessor
from halimede.vision.qwen.settings import QwenVision
from halimede.vision.qwen2_5_vl.settings import SPARE_POSITIONS, Qwen2_5Video, Qwen2_5Vision


class Qwen2_5VLProcessor(QwenProcessor):
    vision_class: ClassVar[type[QwenVision]] = Qwen2_5Vision
    video_class = Qwen2_5Video
    vision: Qwen2_5Vision
    video_settings: Qwen2_5Video

    def process(self, text: str, images: Sequence[Any], add_special_tokens: bool) -> Prompt:
        prompt, ahead = super().process(text, images, add_special_tokens), 0
        for item in prompt.media:
            ahead += self.layout(item)[2] - (item.end - item.start)
            if ahead > SPARE_POSITIONS:
                problem = f"their clock runs over {SPARE_POSITIONS} positions ahead of their tokens"
                raise InvalidRequest("video", f"the videos are too long for so few frames: {problem}")
        return prompt

    def frame_count(self, clip: Clip, fps: float) -> int:
        s, depth = self.video_settings, self.vision.temporal_patch_size
        if s.num_frames:
            return round(s.num_frames / depth) * depth
        return int(min(max(clip.seconds * fps, s.min_frames), s.max_frames, clip.count) // depth) * depth

    def spread(self, clip: Clip, count: int) -> list[int]:
        return [place * clip.count // count for place in range(count)]

    def cut_video(self, clip: Clip, numbers: list[int]) -> VideoCut:
        """All pairs start from one position, and the last takes up as many as the video's longest axis."""
        s, pairs, depth = self.video_settings, self.paired(numbers), self.vision.temporal_patch_size
        least = self.config.video_min_pixels or s.min_pixels or s.size.shortest_edge
        most = self.config.video_max_pixels or s.max_pixels or s.size.longest_edge
        if s.cap_pixels_per_frame:
            share = int(s.max_video_tokens * self.token_side**2 * 0.9) * depth // len(numbers)
            most = max(min(most, share), int(least * 1.05))
        size = self.fit(clip.size, min(least, most), most)
        step = np.float32(self.time_step(clip, len(numbers)))
        *times, last = (np.arange(len(pairs), dtype=np.float32) * step).astype(int).tolist()
        places = [*((time, 0) for time in times), (last, max(last + 1, max(size) // self.token_side))]
        return VideoCut(self.video_placeholder * len(pairs), pairs, [size], places)

    def time_step(self, clip: Clip, frames: int) -> float:
        """From one pair to the next. In float32, to round as transformers does."""
        seconds = self.vision.temporal_patch_size / (frames / clip.count * clip.fps)
        return float(np.float32(self.vision.tokens_per_second) * np.float32(seconds))
