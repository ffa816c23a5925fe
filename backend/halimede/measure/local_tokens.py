"""A checkpoint's tokenizer on this machine, for --model_path. It answers as a server's does."""

from collections.abc import Sequence
from typing import Any

from halimede.config.engine import EngineConfig
from halimede.config.hub import find_tokenizer
from halimede.processing.chat.template import load_chat_template
from halimede.processing.tokenizer import load_tokenizer
from halimede.protocol.errors import LoadError
from halimede.protocol.schema import PromptRequest


class LocalTokens:
    def __init__(self, model_path: str) -> None:
        self._folder = find_tokenizer(model_path, setting="--model_path")
        tokenizer = load_tokenizer(self._folder)
        if tokenizer is None:
            raise LoadError(f"--model_path: {self._folder} has no tokenizer")
        self._tokenizer = tokenizer
        self._template = load_chat_template(self._folder, tokenizer, EngineConfig(model=model_path))
        self.has_chat_template = self._template is not None

    def tokenize(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        return [self._tokenizer.encode(text, add_special_tokens) for text in texts]

    def tokenize_chat(self, conversation: list[dict[str, Any]]) -> list[int]:
        if self._template is None:
            raise LoadError(f"--chat: {self._folder} has no chat template")
        text = self._template.render(conversation, PromptRequest(messages=conversation))
        return self._tokenizer.encode(text, add_special_tokens=False)

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens)
