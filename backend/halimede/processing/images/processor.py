"""What the processors of all image models share."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.host import available_memory
from halimede.config.vision import Preprocessing
from halimede.processing.images.decoding import decode
from halimede.processing.images.sources import BadImage, Sources
from halimede.processing.images.store import PixelStore
from halimede.processing.processor import Processor, Prompt
from halimede.protocol.errors import InvalidRequest, LoadError, context_overflow
from halimede.protocol.request import Media
from halimede.protocol.schema import PromptRequest

_NONCHARACTER = "\ufdd0"  # Unicode keeps it for a program's own use
_CUT = "\ud800"  # a lone surrogate, which no prompt holds


class ImageProcessor(Processor, ABC):
    """A prompt has a placeholder token for each image. A subclass cuts an image into the pieces that are encoded."""

    takes_images = True
    placeholder: ClassVar[str]
    settings: Preprocessing
    token_side: int  # a token stands for a square of this many pixels a side

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        self._sources, self._store = Sources(config), PixelStore(available_memory() // 8)
        if self.tokenizer and len(self.tokenizer.encode(self.placeholder, False)) != 1:
            raise LoadError(f"{checkpoint.path}: the tokenizer has no token {self.placeholder}")

    @property
    def crowded(self) -> bool:
        return self._store.held > self._store.limit // 2

    @abstractmethod
    def cut(self, image: Image.Image) -> tuple[str, list[Image.Image]]:
        """The text that stands for an upright RGB image, and a piece for each placeholder in that text."""

    def apply_chat_template(self, call: PromptRequest) -> tuple[str, list[Any]]:
        """Only the template places images. A placeholder in the caller's own text is marked, and stays text."""

        def marked(value: Any) -> Any:
            if isinstance(value, dict):
                return {marked(key): marked(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(marked, value))
            return value.replace(self.placeholder, self._marked) if isinstance(value, str) else value

        return super().apply_chat_template(
            call.model_copy(update=marked({"messages": call.messages, "tools": call.tools}))
        )

    def as_written(self, text: str) -> str:
        return text.replace(self._marked, self.placeholder)

    @property
    def _marked(self) -> str:
        return self.placeholder[0] + _NONCHARACTER + self.placeholder[1:]

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """The text is cut inside each marked placeholder, so that the tokenizer sees none."""
        first, *rest = text.replace(self._marked, f"{self.placeholder[0]}{_CUT}{self.placeholder[1:]}").split(_CUT)
        ids, tokenizer = super().process(first, (), add_special_tokens).token_ids, self.need_tokenizer("prompt")
        return ids + [token for piece in rest for token in tokenizer.encode(piece, False)]

    def process(self, text: str, images: Sequence[Any], add_special_tokens: bool) -> Prompt:
        limit, around = self.config.image_limit, text.split(self.placeholder)
        if len(images) > limit:
            raise InvalidRequest("image", f"there are {len(images)} images, more than limit_mm_per_prompt, {limit}")
        if len(images) != len(around) - 1:
            counts = f"it has {len(around) - 1} for {len(images)}"
            raise InvalidRequest("image", f"the prompt needs one {self.placeholder} for each image, and {counts}")
        if not images:
            return Prompt(self._tokenize(text, add_special_tokens))

        self._store.need_room()
        pieces: list[Image.Image] = []
        text, total, fetching = around[0], 0, self.config.media_timeout
        for index, source in enumerate(images):
            try:
                if not isinstance(source, Image.Image):
                    begun = time.monotonic()
                    source = self._sources.read(source, begun + fetching)
                    fetching -= time.monotonic() - begun
                stand_in, own = self.cut(decode(source, self.config.max_image_pixels))
            except BadImage as error:
                raise InvalidRequest(f"image.{index}", str(error)) from None
            text, pieces = text + stand_in + around[index + 1], pieces + own
            total += sum(map(self._tokens, own))
            if total >= (most := self.checkpoint.max_model_len):
                problem = f"takes the images to {total} tokens; max_model_len is {most}"
                raise context_overflow(f"image.{index}", most, problem)
        return self._expand(self._tokenize(text, add_special_tokens), pieces)

    def _expand(self, short: list[int], pieces: list[Image.Image]) -> Prompt:
        """Repeat each placeholder once for every token of its piece."""
        (placeholder,) = self.need_tokenizer("prompt").encode(self.placeholder, False)
        if short.count(placeholder) != len(pieces):
            raise InvalidRequest("prompt", f"has text that the tokenizer takes for {self.placeholder}")
        s = self.settings
        mean, deviation = (np.full(3, s.image_mean), np.full(3, s.image_std)) if s.do_normalize else (0, 1)
        scale, shift = np.full(3, s.rescale_factor if s.do_rescale else 1) / deviation, np.zeros(3) - mean / deviation
        ids: list[int] = []
        media: list[Media] = []
        for token in short:
            if token != placeholder:
                ids.append(token)
                continue
            piece = pieces[len(media)]
            pixels, count = np.asarray(piece), self._tokens(piece)  # bytes, a quarter of what floats would take
            digest = hashlib.sha256(b"%d %d " % piece.size + pixels.data).digest()
            arrays = {"pixels": self._store.keep(digest, pixels), "scale": scale, "shift": shift}
            media.append(Media(len(ids), len(ids) + count, digest, arrays))
            ids += [token] * count
        return Prompt(ids, media)

    def _tokens(self, piece: Image.Image) -> int:
        return (piece.width // self.token_side) * (piece.height // self.token_side)
