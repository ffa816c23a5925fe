"""Gemma 4: an image keeps its shape, and is scaled to fill a budget of tokens."""

import math

from PIL import Image

from halimede.config.vision import read_preprocessing, read_vision
from halimede.processing.images.processor import ImageProcessor
from halimede.protocol.errors import LoadError
from halimede.vision.gemma4.settings import Gemma4Preprocessing, Gemma4Vision

_START, _END = "<|image>", "<image|>"


class Gemma4Processor(ImageProcessor):
    placeholder = "<|image|>"
    settings: Gemma4Preprocessing

    def read_settings(self) -> None:
        vision = read_vision(Gemma4Vision, self.checkpoint)
        self.settings = read_preprocessing(Gemma4Preprocessing, self.checkpoint, self.config.mm_processor_kwargs)
        self.token_side = vision.patch_size * vision.pooling_kernel_size
        if self.settings.max_soft_tokens * vision.pooling_kernel_size > vision.position_embedding_size:
            raise LoadError(f"max_soft_tokens: the encoder has only {vision.position_embedding_size} positions a side")
        for token in (_START, _END) if self.tokenizer else ():
            self.token_id(token)

    def cut(self, image: Image.Image) -> tuple[str, list[Image.Image]]:
        most, side, (width, height) = self.settings.max_soft_tokens, self.token_side, image.size
        factor = math.sqrt(most * side**2 / (width * height))
        columns, rows = (math.floor(factor * length / side) for length in image.size)
        if not (columns and rows):  # it is thinner than a token
            columns, rows = (min(max(own // other, 1), most) for own, other in ((width, height), (height, width)))
        return _START + self.placeholder + _END, [image.resize((columns * side, rows * side), self.settings.resample)]
