"""A processor makes a model's input from a request's text and media. One is chosen by the checkpoint's `model_type`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.processing.chat import load_chat_template, read_messages
from halimede.processing.tokenizer import Tokenizer, load_tokenizer
from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.protocol.form import Prompted
from halimede.protocol.request import Media


@dataclass(frozen=True, slots=True)
class Prompt:
    """What becomes `Request.prompt` and `Request.media`."""

    token_ids: list[int]
    media: Sequence[Media] = ()


class Processor:
    """The text-only processor, and the base of all others. Several threads may call it at once."""

    takes_images = False

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.config = config
        self.checkpoint = checkpoint
        folder = Path(config.tokenizer).expanduser() if config.tokenizer else checkpoint.path
        self.tokenizer = load_tokenizer(folder, config.trust_remote_code)  # without one, only token ids are taken
        if config.tokenizer and self.tokenizer is None:
            raise LoadError(f"tokenizer: {folder} is not a folder with a tokenizer.json")
        self.chat_template = (
            load_chat_template(folder, self.tokenizer, config.chat_template) if self.tokenizer else None
        )

    def apply_chat_template(self, call: Prompted) -> tuple[str, list[Any]]:
        """The text of `call.messages`, and the source of each image that it has a placeholder for."""
        messages, images = read_messages(call.messages or [], self.takes_images)
        if self.chat_template is None:
            raise InvalidRequest("messages", "the model has no chat template; give it one with --chat-template")
        return self.chat_template.render(messages, call), images

    def process(self, text: str, images: Sequence[Any], add_special_tokens: bool) -> Prompt:
        """The ids of a text, and the tensors of its images."""
        if images:
            raise InvalidRequest("image", "this model takes no images")
        tokenizer = self.need_tokenizer("prompt")
        ids = tokenizer.encode(text, add_special_tokens)
        if add_special_tokens and ids[:2] == [tokenizer.bos_id] * 2 and ids[1:] == tokenizer.encode(text, False):
            del ids[0]  # the text brought its own start token
        return Prompt(ids)

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest(field, "needs a tokenizer, and the model's folder has none")
        return self.tokenizer


_PROCESSORS: dict[str, type[Processor]] = {}


def register_processor(*model_types: str) -> Callable[[type[Processor]], type[Processor]]:
    """A class decorator: checkpoints with one of these values of `model_type` get this processor."""

    def register(processor: type[Processor]) -> type[Processor]:
        _PROCESSORS.update(dict.fromkeys(model_types, processor))
        return processor

    return register


def load_processor(config: EngineConfig, checkpoint: Checkpoint) -> Processor:
    return _PROCESSORS.get(str(checkpoint.config.get("model_type")), Processor)(config, checkpoint)
