"""Finds a checkpoint's chat template, and renders conversations with it."""

import re
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import jinja2

from halimede.config.engine import EngineConfig
from halimede.config.text import read_json, read_text
from halimede.processing.chat.adapt import attempts
from halimede.processing.chat.messages import Message
from halimede.processing.chat.traits import Traits, find_traits
from halimede.processing.tokenizer import Tokenizer
from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.protocol.schema import PromptRequest

_RESERVED = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversations",
    "messages",
    "return_assistant_tokens_mask",
    "tools",
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class ChatTemplate:
    def __init__(self, source: str, tool_source: str | None, tokens: dict[str, str], config: EngineConfig) -> None:
        self.source = source
        self.tool_source = tool_source or source  # some checkpoints keep a second template for requests with tools
        self._tokens, self._config = tokens, config
        self._effort = cache(self._nearest_effort)
        for name in sorted(_RESERVED & (config.default_chat_template_kwargs or {}).keys()):
            raise LoadError(f"default_chat_template_kwargs.{name}: cannot be set here")

    @cached_property
    def traits(self) -> Traits:
        """Of the template for requests with tools."""
        return self._find_traits(self.tool_source)

    @cached_property
    def _plain_traits(self) -> Traits:
        return self.traits if self.source == self.tool_source else self._find_traits(self.source)

    def render(self, messages: list[Message], call: PromptRequest) -> str:
        """`messages` come from `read_messages`; `call` has the tools and options."""
        for name in sorted(_RESERVED & call.chat_template_kwargs.keys()):
            raise InvalidRequest(f"chat_template_kwargs.{name}", "cannot be set here")
        asked_to_add = call.add_generation_prompt and "add_generation_prompt" in call.model_fields_set
        if call.continue_final_message and asked_to_add:
            raise InvalidRequest("continue_final_message", "cannot be combined with add_generation_prompt")
        options = dict(self._config.default_chat_template_kwargs or {})
        if call.thinking is not None:
            options |= {"enable_thinking": call.thinking, "thinking": call.thinking}
        source, traits = (self.tool_source, self.traits) if call.tools else (self.source, self._plain_traits)
        if call.reasoning_effort is not None:
            options["reasoning_effort"] = self._effort(source, call.reasoning_effort, call.thinking)
        options |= call.chat_template_kwargs | {
            "add_generation_prompt": call.add_generation_prompt and not call.continue_final_message,
            "continue_final_message": call.continue_final_message,
        }
        refusals = []
        for attempt, tools in attempts(messages, call.tools or None, traits):
            try:
                return self._render(source, attempt, tools=tools, **options)
            except Exception as error:  # a template is a program, and may fail in any way
                refusals.append(error)
        raise InvalidRequest("messages", f"the chat template refused them: {refusals[0]!s:.300}")

    def _nearest_effort(self, source: str, asked: str, thinking: bool | None) -> str:
        """Of those that the template takes. Of two that are equally near, the higher."""
        place, others = _EFFORTS.index(asked), _EFFORTS[1:][::-1]
        switches = dict.fromkeys(("enable_thinking", "thinking"), thinking)
        for effort in (asked, *sorted(others, key=lambda other: abs(_EFFORTS.index(other) - place))):
            with suppress(Exception):  # a template refuses by raising anything
                question = [{"role": "user", "content": "Hello"}]
                self._render(source, question, reasoning_effort=effort, add_generation_prompt=True, **switches)
                return effort
        return asked

    def _find_traits(self, source: str) -> Traits:
        return find_traits(partial(self._render, source), source, self._config)

    def _render(self, source: str, messages: list[Message], /, **options: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # a second to import

        variables: dict[str, Any] = self._tokens | options
        return render_jinja_template([messages], chat_template=source, **variables)[0][0]


def load_chat_template(folder: Path, tokenizer: Tokenizer, config: EngineConfig) -> ChatTemplate | None:
    """`--chat-template` is a file, or a template itself. Without it, the folder's template, if it has one."""
    found: Any
    override = config.chat_template
    if override is not None:
        found = override if "{{" in override or "{%" in override else _read_template(Path(override).expanduser())
        try:
            jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
                re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", found)  # transformers' own tag
            )
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"chat_template: line {error.lineno}: {error.message}") from None
    elif (folder / "chat_template.jinja").exists():
        found = _read_template(folder / "chat_template.jinja")
    elif (folder / "chat_template.json").exists():
        found = read_json(folder / "chat_template.json").get("chat_template")
    else:
        found = tokenizer.settings.get("chat_template")

    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    if override is None and (second := folder / "additional_chat_templates/tool_use.jinja").exists():
        named = named | {"tool_use": _read_template(second)}
    if not isinstance(named.get("default"), str):
        return None
    return ChatTemplate(named["default"], named.get("tool_use"), tokenizer.named_tokens, config)


def _read_template(file: Path) -> str:
    try:
        text = read_text(file)
    except (OSError, ValueError) as error:
        raise LoadError(f"chat_template: cannot read {file}: {error}") from None
    if "{{" not in text and "{%" not in text:
        raise LoadError(f"chat_template: {file} holds no Jinja template")
    return text
