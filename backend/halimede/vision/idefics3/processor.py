"""Idefics3 and SmolVLM: an image becomes square tiles, followed by a small copy of the whole."""

from typing import ClassVar

from PIL import Image

from halimede.config.vision import Preprocessing, read_preprocessing, read_vision
from halimede.processing.images.processor import ImageProcessor
from halimede.protocol.errors import LoadError
from halimede.vision.idefics3.settings import Idefics3Preprocessing, Idefics3Vision

LONGEST_EDGE = 4096  # whatever the settings say
_MARK = "<fake_token_around_image>"


class Idefics3Processor(ImageProcessor):
    """Sizes are rounded exactly as in training, since one pixel more can mean another row of tiles."""

    placeholder = "<image>"
    whole = f"{_MARK}<global-img>{placeholder}{_MARK}"
    other_medium: ClassVar[type[Preprocessing] | None] = None
    settings: Idefics3Preprocessing

    def read_settings(self) -> None:
        vision, overrides = read_vision(Idefics3Vision, self.checkpoint), self.config.mm_processor_kwargs
        self.settings = read_preprocessing(Idefics3Preprocessing, self.checkpoint, overrides, self.other_medium)
        self.token_side, self.tile = vision.patch_size * vision.scale_factor, self.settings.max_image_size.longest_edge
        if self.tile != vision.image_size:
            raise LoadError(f"max_image_size: is {self.tile}, but the encoder takes tiles of {vision.image_size}")

    def cut(self, image: Image.Image) -> tuple[str, list[Image.Image]]:
        s, tile = self.settings, self.tile
        if s.do_resize:
            size = with_long_side(image.size, s.size.longest_edge, 2)
            image = image.resize(
                with_long_side(size, LONGEST_EDGE, 1) if max(size) > LONGEST_EDGE else size, s.resample
            )
        text, tiles = "", []
        if s.do_image_splitting:
            image = image.resize(
                with_long_side(image.size, max(image.size) + -max(image.size) % tile, tile), s.resample
            )
        if s.do_image_splitting and max(image.size) > tile:
            for row in range(image.height // tile):
                for column in range(image.width // tile):
                    tiles.append(image.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile)))
                    text += f"{_MARK}<row_{row + 1}_col_{column + 1}>{self.placeholder}"
                text += "\n"
            text += "\n"
        return text + self.whole, [*tiles, image.resize((tile, tile), s.resample)]


def with_long_side(size: tuple[int, int], long: int, unit: int) -> tuple[int, int]:
    """The same shape, with the short side rounded up to a multiple of `unit`."""
    ratio = size[0] / size[1]
    short = int(long / ratio if ratio >= 1 else long * ratio)
    short = max(short + -short % unit, 1)
    return (long, short) if ratio >= 1 else (short, long)
