"""Gemma 3: an image is squeezed into one square. With pan and scan, crops of a long image follow it."""

import math

from PIL import Image

from halimede.config.vision import read_preprocessing, read_vision
from halimede.processing.images.processor import ImageProcessor
from halimede.protocol.errors import LoadError
from halimede.vision.gemma3.settings import Gemma3Preprocessing, Gemma3Vision

_END = "<end_of_image>"


class Gemma3Processor(ImageProcessor):
    placeholder, piece_token = "<start_of_image>", "<image_soft_token>"
    settings: Gemma3Preprocessing

    def read_settings(self) -> None:
        vision = read_vision(Gemma3Vision, self.checkpoint)
        self.settings = s = read_preprocessing(Gemma3Preprocessing, self.checkpoint, self.config.mm_processor_kwargs)
        self.token_side = vision.patch_size * vision.pool
        if not s.size.width == s.size.height == vision.image_size:
            raise LoadError(f"size: is {s.size.width} x {s.size.height}, but the encoder takes {vision.image_size}")
        if self.tokenizer:
            self.token_id(_END)

    def cut(self, image: Image.Image) -> tuple[str, list[Image.Image]]:
        s, text = self.settings, f"\n\n{self.placeholder}{self.piece_token}{_END}\n\n"
        if crops := self._crops(image) if s.do_pan_and_scan else []:
            more = " ".join([text] * len(crops))
            text = f"Here is the original image {text} and here are some crops to help you see better {more}"
        return text, [each.resize((s.size.width, s.size.height), s.resample) for each in (image, *crops)]

    def _crops(self, image: Image.Image) -> list[Image.Image]:
        """Nearly square parts along the longer side."""
        s, (short, long) = self.settings, sorted(image.size)
        count = max(min(math.floor(long / short + 0.5), long // s.pan_and_scan_min_crop_size), 2)
        count = min(count, s.pan_and_scan_max_num_crops)
        step = math.ceil(long / count)
        if long / short < s.pan_and_scan_min_ratio_to_activate or min(step, short) < s.pan_and_scan_min_crop_size:
            return []
        spans = [(start, min(start + step, long)) for start in range(0, long, step)]
        return [image.crop((a, 0, b, short) if image.width == long else (0, a, short, b)) for a, b in spans]
