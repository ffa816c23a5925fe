"""What the processors of all image and video models share."""

import hashlib
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.host import available_memory
from halimede.config.vision import Preprocessing
from halimede.processing.chat.messages import Message
from halimede.processing.images.decoding import decode
from halimede.processing.images.sources import BadImage, Sources
from halimede.processing.images.store import PixelStore
from halimede.processing.processor import Processor, Prompt
from halimede.protocol.errors import InvalidRequest, LoadError, context_overflow
from halimede.protocol.media import Video
from halimede.protocol.request import Media
from halimede.protocol.schema import PromptRequest

_NONCHARACTER = "\ufdd0"  # Unicode keeps it for a program's own use
_CUT = "\ud800"  # a lone surrogate, which no prompt holds


@dataclass(frozen=True)
class Piece:
    """What is encoded at once: a tile, a whole image, or the frames of a video that share their tokens."""

    pixels: np.ndarray  # [height, width, 3] or [frames, height, width, 3]; bytes, a quarter of what floats would take
    settings: Preprocessing
    place: tuple[int, ...] = ()  # whatever else decides its positions


@dataclass
class Allowance:
    """What the media of one prompt have left."""

    context: int
    fetching: float  # seconds
    decoding: float
    field: str = ""  # the image or video that is being read
    tokens: int = 0

    def take(self, tokens: int, advice: str = "") -> None:
        self.tokens += tokens
        if self.tokens >= self.context:
            problem = f"takes the images to {self.tokens} tokens; max_model_len is {self.context}{advice}"
            raise context_overflow(self.field, self.context, problem)

    def fetch(self, get: Callable[[Any, float], Any], source: Any) -> Any:
        begun = time.monotonic()
        try:
            return get(source, begun + self.fetching)
        finally:
            self.fetching -= time.monotonic() - begun


class ImageProcessor(Processor, ABC):
    """A prompt has a placeholder for each image. A subclass cuts an image into the pieces that are encoded."""

    takes_images = True
    placeholder: ClassVar[str]
    piece_token: ClassVar[str] = ""  # what stands for a piece, if not the placeholder
    settings: Preprocessing
    token_side: int  # a token stands for a square of this many pixels a side

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        self._sources, self._store = Sources(config), PixelStore(available_memory() // 8)
        if not checkpoint.text_only:
            if self.tokenizer:
                self.token_id(self.placeholder)
                self.token_id(self.piece_token or self.placeholder)
            self.read_settings()

    @property
    def crowded(self) -> bool:
        return self._store.held > self._store.limit // 2

    @abstractmethod
    def read_settings(self) -> None:
        """Sets `settings` and `token_side`."""

    @abstractmethod
    def cut(self, image: Image.Image) -> tuple[str, list[Image.Image]]:
        """The text that stands for an upright RGB image, and a piece for each placeholder in that text."""

    def span(self, token: int, rows: int, columns: int) -> list[int]:
        """The ids that a piece's one token becomes."""
        return [token] * (rows * columns)

    def token_id(self, token: str) -> int:
        if len(ids := self.need_tokenizer("prompt").encode(token, False)) != 1:
            raise LoadError(f"{self.checkpoint.path}: the tokenizer has no token {token}")
        return ids[0]

    def apply_chat_template(self, call: PromptRequest) -> tuple[str, list[Any]]:
        """Only the template places images. A placeholder in the caller's own text is marked, and stays text."""

        def marked(value: Any) -> Any:
            if isinstance(value, dict):
                return {marked(key): marked(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(marked, value))
            for word in self._reserved if isinstance(value, str) else ():
                value = value.replace(word, _with(_NONCHARACTER, word))
            return value

        return super().apply_chat_template(
            call.model_copy(update=marked({"messages": call.messages, "tools": call.tools}))
        )

    def for_template(self, messages: list[Message]) -> list[Message]:
        """Plain text goes as strings to a template that takes them, as it would for a text model."""
        parts = [message["content"] for message in messages]
        if any(part["type"] != "text" for content in parts for part in content) or not self._template_shows[str]:
            return messages
        if self._template_shows[list] and max(map(len, parts)) > 1:
            return messages
        return [message | {"content": "\n".join(part["text"] for part in message["content"])} for message in messages]

    def as_written(self, text: str) -> str:
        for word in self._reserved:
            text = text.replace(_with(_NONCHARACTER, word), word)
        return text

    def process(self, text: str, images: Sequence[Any], add_special_tokens: bool) -> Prompt:
        waiting = self._by_placeholder(text, images)
        if not images:
            return Prompt(self._tokenize(text, add_special_tokens))
        self._store.need_room()
        allowance = Allowance(self.checkpoint.max_model_len, self.config.media_timeout, self.config.video_timeout)
        parts, pieces = re.split(f"({'|'.join(map(re.escape, waiting))})", text), list[Piece]()
        for place in range(1, len(parts), 2):
            allowance.field, source = next(waiting[parts[place]])
            try:
                parts[place], own = self._read(source, allowance)
            except BadImage as error:
                raise InvalidRequest(allowance.field, str(error)) from None
            pieces += own
        return self._expand(self._tokenize("".join(parts), add_special_tokens), pieces)

    @property
    def _reserved(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.placeholder, self.piece_token)))

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        """Of those reserved words that the tokenizer has."""
        encoded = {word: self.need_tokenizer("prompt").encode(word, False) for word in self._reserved}
        return {word: ids[0] for word, ids in encoded.items() if len(ids) == 1}

    @cached_property
    def _template_shows(self) -> dict[type, bool]:
        """Whether the template takes a message's content as a string, and as a list of parts."""

        def shows(content: Any) -> bool:
            call = PromptRequest(messages=[{"role": "user", "content": content}])
            try:
                text = self.chat_template.render(call.messages or [], call) if self.chat_template else ""
            except InvalidRequest:
                return False
            return "a probe" in text and "'a probe'" not in text

        return {str: shows("a probe"), list: shows([{"type": "text", "text": "a probe"}])}

    def _by_placeholder(self, text: str, media: Sequence[Any]) -> dict[str, Iterator[tuple[str, Any]]]:
        """For each kind of placeholder, the sources that fill them in turn, with their names for errors."""
        if any(isinstance(source, Video) for source in media):
            raise InvalidRequest("video", "this model takes no videos")
        limit = self.config.image_limit, "limit_mm_per_prompt"
        return {self.placeholder: self._numbered("image", media, text, self.placeholder, *limit)}

    def _numbered(
        self, kind: str, sources: Sequence[Any], text: str, placeholder: str, limit: int, setting: str
    ) -> Iterator[tuple[str, Any]]:
        if len(sources) > limit:
            raise InvalidRequest(kind, f"there are {len(sources)} {kind}s, more than {setting}, {limit}")
        if sources and self.checkpoint.text_only:
            cause = "it runs on transformers' code, or its folder has no settings for images"
            raise InvalidRequest(kind, f"this model is served without its encoder: {cause}")
        if len(sources) != (found := text.count(placeholder)):
            counts = f"it has {found} for {len(sources)}"
            raise InvalidRequest(kind, f"the prompt needs one {placeholder} for each {kind}, and {counts}")
        return ((f"{kind}.{index}", source) for index, source in enumerate(sources))

    def _read(self, source: Any, allowance: Allowance) -> tuple[str, list[Piece]]:
        if not isinstance(source, Image.Image):
            source = allowance.fetch(self._sources.read, source)
        text, tiles = self.cut(decode(source, self.config.max_image_pixels))
        allowance.take(sum(self._tokens(tile.size) for tile in tiles))
        return text, [Piece(np.asarray(tile), self.settings) for tile in tiles]

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """The text is cut inside each marked token, so that the tokenizer sees none."""
        for word in self._reserved:
            text = text.replace(_with(_NONCHARACTER, word), _with(_CUT * (word in self._token_ids), word))
        first, *rest = text.split(_CUT)
        ids, tokenizer = super().process(first, (), add_special_tokens).token_ids, self.need_tokenizer("prompt")
        return ids + [token for piece in rest for token in tokenizer.encode(piece, False)]

    def _piece_ids(self, pieces: list[Piece]) -> set[int]:
        """The tokens that stand for pieces."""
        return {self._token_ids[self.piece_token or self.placeholder]}

    def _expand(self, short: list[int], pieces: list[Piece]) -> Prompt:
        """Gives each piece all its tokens."""
        own = self._piece_ids(pieces)
        if sum(map(short.count, own)) != len(pieces):
            raise InvalidRequest("prompt", f"has text that the tokenizer takes for {' or '.join(self._reserved)}")
        ids: list[int] = []
        media: list[Media] = []
        for token in short:
            if token in own:
                piece = pieces[len(media)]
                span = self.span(token, *(length // self.token_side for length in piece.pixels.shape[-3:-1]))
                media.append(Media(len(ids), len(ids) + len(span), *self._for_encoder(piece)))
                ids += span
            else:
                ids.append(token)
        return Prompt(ids, media)

    def _for_encoder(self, piece: Piece) -> tuple[bytes, dict[str, Any]]:
        s, hasher = piece.settings, hashlib.sha256(f"{piece.settings.medium} {piece.pixels.shape} ".encode())
        mean, deviation = (np.full(3, s.image_mean), np.full(3, s.image_std)) if s.do_normalize else (0, 1)
        scale, shift = np.full(3, s.rescale_factor if s.do_rescale else 1) / deviation, np.zeros(3) - mean / deviation
        hasher.update(piece.pixels.data)
        arrays = {"pixels": self._store.keep(hasher.digest(), piece.pixels), "scale": scale, "shift": shift}
        if piece.place:
            arrays["place"] = np.array(piece.place)
            hasher.update(arrays["place"].data)
        return hasher.digest(), arrays

    def _tokens(self, size: tuple[int, int]) -> int:
        return len(self.span(0, size[1] // self.token_side, size[0] // self.token_side))


def _with(mark: str, word: str) -> str:
    return word[0] + mark + word[1:]
