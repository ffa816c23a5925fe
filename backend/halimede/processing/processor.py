"""A processor makes a model's input from a request's text and media. One is chosen by the checkpoint's `model_type`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.hub import given_tokenizer
from halimede.config.vision import VISION_FAMILIES, vision_class
from halimede.processing.chat.messages import Message, read_messages
from halimede.processing.chat.template import load_chat_template
from halimede.processing.tokenizer import Tokenizer, load_tokenizer
from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.protocol.media import StepImage, StepMedia, Video
from halimede.protocol.request import Media
from halimede.protocol.schema import PromptRequest
from halimede.protocol.step import Chunk


@dataclass(frozen=True, slots=True)
class Prompt:
    """What becomes `EngineRequest.prompt` and `EngineRequest.media`."""

    token_ids: list[int]
    media: Sequence[Media] = ()


class Processor:
    """The text-only processor, and the base of all others. Several threads may call it at once.

    Its three steps are `apply_chat_template`, `process` and `batch_media`.
    """

    takes_images = False
    takes_videos = False

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.config = config
        self.checkpoint = checkpoint
        folder = checkpoint.path
        if checkpoint.adapter and (checkpoint.adapter / "tokenizer.json").exists():  # with the template of its training
            folder = checkpoint.adapter
        folder = given_tokenizer(config) or folder
        self.tokenizer = load_tokenizer(folder, config.trust_remote_code)  # without one, only token ids are taken
        if config.tokenizer and self.tokenizer is None:
            raise LoadError(f"tokenizer: {folder} holds no tokenizer.json or tokenizer.model")
        self.chat_template = load_chat_template(folder, self.tokenizer, config) if self.tokenizer else None

    @property
    def crowded(self) -> bool:
        """Whether open requests hold so much media that a caller with more should let some of them end first."""
        return False

    def apply_chat_template(self, call: PromptRequest) -> tuple[str, list[Any]]:
        """The text of `call.messages`, and the source of each image and video that it has a placeholder for."""
        messages, images = read_messages(call.messages or [], self.takes_images, self.takes_videos)
        if self.chat_template is None:
            raise InvalidRequest("messages", "the model has no chat template; give it one with --chat-template")
        return self.chat_template.render(self.for_template(messages), call), images

    def for_template(self, messages: list[Message]) -> list[Message]:
        """Checked messages, in the form that this model's templates need."""
        return messages

    def as_written(self, text: str) -> str:
        """A prompt's text without the marks that `apply_chat_template` may have left in it for `process`."""
        return text

    def process(self, text: str, images: Sequence[Any], add_special_tokens: bool) -> Prompt:
        """The ids of a text, and the tensors of its images. A video is among them as a `Video`."""
        if images:
            kind = "video" if isinstance(images[0], Video) else "image"
            raise InvalidRequest(kind, f"this model takes no {kind}s")
        tokenizer = self.need_tokenizer("prompt")
        ids = tokenizer.encode(text, add_special_tokens)
        if add_special_tokens and ids[:2] == [tokenizer.bos_id] * 2 and ids[1:] == tokenizer.encode(text, False):
            del ids[0]  # the text brought its own start token
        return Prompt(ids)

    def batch_media(self, chunks: Sequence[Chunk]) -> StepMedia:
        """Which images fill which rows of a step. The engine's thread calls this when a scheduled request has any."""
        images: dict[bytes, StepImage] = {}
        row = 0
        for chunk in chunks:
            for item in chunk.media:
                start, end = max(item.start, chunk.start), min(item.end, chunk.start + len(chunk.tokens))
                if start < end:
                    new = StepImage(digest=item.digest, tokens=item.end - item.start, arrays=item.arrays, places=[])
                    place = chunk.request_id, row + start - chunk.start, start - item.start, end - start
                    images.setdefault(item.digest, new)["places"].append(place)
            row += len(chunk.tokens)
        return {"images": list(images.values()), "positions": None}

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest(field, "needs a tokenizer, and the model's folder has none")
        return self.tokenizer


_PROCESSORS: dict[str, type[Processor]] = {}  # that users have registered


def register_processor(*model_types: str) -> Callable[[type[Processor]], type[Processor]]:
    """A class decorator: checkpoints with one of these values of `model_type` get this processor."""

    def register(processor: type[Processor]) -> type[Processor]:
        _PROCESSORS.update(dict.fromkeys(model_types, processor))
        return processor

    return register


def processor_class(model_type: str) -> type[Processor]:
    """The processor that this `model_type` gets now, for instance to derive another from."""
    if model_type in VISION_FAMILIES and model_type not in _PROCESSORS:
        return vision_class(VISION_FAMILIES[model_type].processor)
    return _PROCESSORS.get(model_type, Processor)


def load_processor(config: EngineConfig, checkpoint: Checkpoint) -> Processor:
    return processor_class(str(checkpoint.config.get("model_type")))(config, checkpoint)
