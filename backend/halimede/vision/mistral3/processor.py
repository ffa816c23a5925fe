"""Mistral 3: an image keeps its shape, and each row of its tokens ends with a break."""

from PIL import Image

from halimede.config.vision import read_preprocessing, read_vision
from halimede.processing.images.processor import ImageProcessor
from halimede.protocol.errors import LoadError
from halimede.vision.mistral3.settings import PixtralPreprocessing, PixtralVision

_BREAK, _END = "[IMG_BREAK]", "[IMG_END]"


class Mistral3Processor(ImageProcessor):
    placeholder = "[IMG]"
    settings: PixtralPreprocessing

    def read_settings(self) -> None:
        vision = read_vision(PixtralVision, self.checkpoint)
        self.settings = read_preprocessing(PixtralPreprocessing, self.checkpoint, self.config.mm_processor_kwargs)
        self.token_side = vision.patch_size * vision.spatial_merge_size
        if self.tokenizer:
            image, self._break, _ = map(self.token_id, (self.placeholder, _BREAK, _END))
            if image != vision.image_token:
                raise LoadError(f"config.json: image_token_index is {vision.image_token}, but [IMG] is token {image}")

    def cut(self, image: Image.Image) -> tuple[str, list[Image.Image]]:
        ratio = max(max(image.size) / self.settings.size.longest_edge, 1)
        width, height = (max(int(length / ratio), 1) for length in image.size)
        size = width + -width % self.token_side, height + -height % self.token_side
        return self.placeholder + _END, [image.resize(size, self.settings.resample)]

    def span(self, token: int, rows: int, columns: int) -> list[int]:
        return ([*[token] * columns, self._break] * rows)[:-1]
