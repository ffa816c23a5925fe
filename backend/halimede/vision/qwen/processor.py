"""Qwen's vision models: an image keeps its shape, and its tokens have positions in time, height and width."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from PIL import Image

from halimede.config.vision import read_preprocessing, read_vision
from halimede.processing.images.video_processor import VideoProcessor
from halimede.protocol.media import StepMedia
from halimede.protocol.request import Media
from halimede.protocol.step import Chunk
from halimede.vision.qwen.settings import QwenPreprocessing, QwenVideo, QwenVision


class QwenProcessor(VideoProcessor):
    placeholder, video_placeholder = "<|image_pad|>", "<|video_pad|>"
    vision_class: ClassVar[type[QwenVision]]
    video_class: ClassVar[type[QwenVideo]]
    settings: QwenPreprocessing

    def read_settings(self) -> None:
        self.vision, overrides = read_vision(self.vision_class, self.checkpoint), self.config.mm_processor_kwargs
        self.settings = read_preprocessing(QwenPreprocessing, self.checkpoint, overrides, self.video_class)
        self.video_settings = read_preprocessing(self.video_class, self.checkpoint, overrides, QwenPreprocessing)
        self.token_side = self.vision.patch_size * self.vision.spatial_merge_size

    def cut(self, image: Image.Image) -> tuple[str, list[Image.Image]]:
        s = self.settings
        size = self.fit(image.size, s.min_pixels or s.size.shortest_edge, s.max_pixels or s.size.longest_edge)
        return self.placeholder, [image.resize(size, s.resample)]

    def fit(self, size: tuple[int, int], least: int, most: int, frames: int = 1) -> tuple[int, int]:
        """The nearest size in whole tokens at which so many frames have from `least` to `most` pixels together."""
        side, area = self.token_side, frames * size[0] * size[1]
        columns, rows = (round(length / side) for length in size)
        if frames * columns * rows * side**2 > most:
            columns, rows = (max(math.floor(length / math.sqrt(area / most) / side), 1) for length in size)
        elif frames * columns * rows * side**2 < least:
            columns, rows = (math.ceil(length * math.sqrt(least / area) / side) for length in size)
        return columns * side, rows * side

    def paired(self, numbers: list[int]) -> list[list[int]]:
        """The frames that share their tokens. The last frame is repeated to fill its pair."""
        depth = self.vision.temporal_patch_size
        return np.reshape(numbers + numbers[-1:] * (-len(numbers) % depth), (-1, depth)).tolist()

    def batch_media(self, chunks: Sequence[Chunk]) -> StepMedia:
        """Text counts on along all three axes. An image takes up only as many positions as its longer side."""
        media = super().batch_media(chunks)
        text: list[int] = []
        inside = []
        for chunk in chunks:
            at, end, saved = chunk.start, chunk.start + len(chunk.tokens), 0
            for item in chunk.media:
                if item.start >= end:
                    break
                columns, time, taken = self.layout(item)
                if item.end > at:
                    text += range(at - saved, item.start - saved)
                    own = np.arange(max(at, item.start), min(end, item.end)) - item.start
                    inside.append((len(text), np.stack([np.full_like(own, time), *np.divmod(own, columns)])))
                    text += [item.start - saved] * len(own)
                at, saved = max(at, item.end), saved + item.end - item.start - taken
            text += range(at - saved, end - saved)
        media["positions"] = positions = np.array([text] * 3, np.int32)
        for row, places in inside:
            positions[:, row : row + places.shape[1]] += places
        return media

    def layout(self, item: Media) -> tuple[int, int, int]:
        """A piece's columns of tokens, how far on it lies in time, and how many positions it takes up."""
        height, width = item.arrays["pixels"].shape[-3:-1]
        place = item.arrays.get("place")
        time, taken = (0, max(height, width) // self.token_side) if place is None else place.tolist()
        return width // self.token_side, time, taken
