"""Qwen3-VL: an image keeps its shape, and its tokens have positions in time, height and width."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.vision import Qwen3Preprocessing, Qwen3Vision, read_preprocessing, read_vision
from halimede.processing.images.processor import ImageProcessor
from halimede.protocol.media import StepMedia
from halimede.protocol.step import Chunk


class Qwen3VLProcessor(ImageProcessor):
    placeholder = "<|image_pad|>"
    settings: Qwen3Preprocessing

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        vision = read_vision(Qwen3Vision, checkpoint)
        self.settings = read_preprocessing(Qwen3Preprocessing, checkpoint, config.mm_processor_kwargs)
        self.token_side = vision.patch_size * vision.spatial_merge_size

    def cut(self, image: Image.Image) -> tuple[str, list[Image.Image]]:
        s, side, area = self.settings, self.token_side, image.width * image.height
        least, most = s.min_pixels or s.size.shortest_edge, s.max_pixels or s.size.longest_edge
        columns, rows = (round(length / side) for length in image.size)
        if columns * rows * side**2 > most:
            columns, rows = (max(math.floor(length / math.sqrt(area / most) / side), 1) for length in image.size)
        elif columns * rows * side**2 < least:
            columns, rows = (math.ceil(length * math.sqrt(least / area) / side) for length in image.size)
        return self.placeholder, [image.resize((columns * side, rows * side), s.resample)]

    def batch_media(self, chunks: Sequence[Chunk]) -> StepMedia:
        """Text counts on along all three axes. An image takes up only as many positions as its longer side."""
        media = super().batch_media(chunks)
        text: list[int] = []
        inside = []
        for chunk in chunks:
            at, end, saved = chunk.start, chunk.start + len(chunk.tokens), 0
            for item in chunk.media:
                rows, columns = (length // self.token_side for length in item.arrays["pixels"].shape[:2])
                text += range(at - saved, min(item.start, end) - saved)
                if own := range(max(at, item.start) - item.start, min(end, item.end) - item.start):
                    inside.append((len(text), np.divmod(np.arange(own.start, own.stop), columns)))
                    text += [item.start - saved] * len(own)
                at, saved = max(at, item.end), saved + rows * columns - max(rows, columns)
            text += range(at - saved, end - saved)
        media["positions"] = positions = np.array([text] * 3, np.int32)
        for row, places in inside:
            positions[1:, row : row + len(places[0])] += places
        return media
