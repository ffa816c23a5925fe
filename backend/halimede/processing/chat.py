"""Checks OpenAI-style messages, and renders them with the checkpoint's chat template."""

import json
import re
from pathlib import Path
from typing import Any

import jinja2

from halimede.config.checkpoint import read_json
from halimede.config.text import read_text
from halimede.processing.tokenizer import Tokenizer
from halimede.processing.tools import HERMES, describe_tools
from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.protocol.schema import PromptRequest, read_object

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil")
_RESERVED = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversations",
    "messages",
    "return_assistant_tokens_mask",
    "tools",
}


class ChatTemplate:
    def __init__(self, source: str, tool_source: str | None, tokens: dict[str, str]) -> None:
        self.source = source
        self.tool_source = tool_source or source  # some checkpoints keep a second template for requests with tools
        self._tokens = tokens

    def render(self, messages: list[Message], call: PromptRequest) -> str:
        """`messages` come from `read_messages`; `call` has the tools and options."""
        from transformers.utils.chat_template_utils import render_jinja_template  # a second to import

        for name in sorted(_RESERVED & call.chat_template_kwargs.keys()):
            raise InvalidRequest(f"chat_template_kwargs.{name}", "cannot be set here")
        asked_to_add = call.add_generation_prompt and "add_generation_prompt" in call.model_fields_set
        if call.continue_final_message and asked_to_add:
            raise InvalidRequest("continue_final_message", "cannot be combined with add_generation_prompt")
        source, tools = self.tool_source if call.tools else self.source, call.tools or None
        needed = "tools" if tools else "tools|tool_calls"
        if not re.search(rf"\{{[{{%][^}}]*\b({needed})\b", source):
            messages, tools = _with_tools_as_text(messages, tools), None
        if "developer" not in source:
            messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        options: dict[str, Any] = {
            **self._tokens,
            **call.chat_template_kwargs,
            "tools": tools,
            "chat_template": source,
            "add_generation_prompt": call.add_generation_prompt and not call.continue_final_message,
            "continue_final_message": call.continue_final_message,
        }
        try:
            return render_jinja_template([messages], **options)[0][0]
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidRequest("messages", f"the chat template refused them: {error!s:.300}") from None


def load_chat_template(folder: Path, tokenizer: Tokenizer, override: str | None = None) -> ChatTemplate | None:
    """`override` is a file, or a template itself. Without it, the folder's template, if it has one."""
    found: Any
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
    if not isinstance(named.get("default"), str):
        return None
    return ChatTemplate(named["default"], named.get("tool_use"), tokenizer.named_tokens)


def _read_template(file: Path) -> str:
    try:
        text = read_text(file)
    except (OSError, ValueError) as error:
        raise LoadError(f"chat_template: cannot read {file}: {error}") from None
    if "{{" not in text and "{%" not in text:
        raise LoadError(f"chat_template: {file} holds no Jinja template")
    return text


def read_messages(messages: list[Message], takes_images: bool) -> tuple[list[Message], list[Any]]:
    """Messages as templates expect them, and the source of each image (a URL, base64 or a PIL image), in order.

    For a model that takes images, content is a list of `{"type": "text", "text": ...}` and `{"type": "image"}`.
    For any other it is a string, with a line for each text part.
    """
    result, images = [], []
    for number, given in enumerate(messages):
        where = f"messages.{number}"
        message = {key: value for key, value in given.items() if value is not None}
        if message.get("role") not in _ROLES:
            raise InvalidRequest(f"{where}.role", f"must be one of {', '.join(_ROLES)} (got {given.get('role')!r:.40})")
        for name in ("audio", "function_call"):
            if name in message:
                raise InvalidRequest(f"{where}.{name}", "is not supported")
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _read_tool_calls(calls, f"{where}.tool_calls")
        content = message.get("content", "" if message["role"] == "assistant" else None)
        if not isinstance(content, str | list):
            raise InvalidRequest(f"{where}.content", "must be a string or a list of parts")

        parts = []
        for place, part in enumerate([content] if isinstance(content, str) else content):
            field = f"{where}.content.{place}"
            kind = str(part.get("type")) if isinstance(part, dict) else "text"
            if kind in _TEXT_PARTS:
                text = part.get(_TEXT_PARTS[kind]) if isinstance(part, dict) else part
                if not isinstance(text, str):
                    raise InvalidRequest(field, "a text part needs a string in `text`")
                parts.append({"type": "text", "text": text})
            elif kind in _IMAGE_PARTS and takes_images and isinstance(part, dict):
                source = part.get(kind, part.get("image_url", part.get("url")))
                images.append(source.get("url") if isinstance(source, dict) else source)
                parts.append({"type": "image"})
            else:
                raise InvalidRequest(field, f"this model takes no parts of type {kind!r:.40}")
        message["content"] = parts if takes_images else "\n".join(part["text"] for part in parts)
        result.append(message)
    return result, images


def _read_tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """OpenAI sends a call's arguments as JSON text, and templates want the object."""
    if not isinstance(calls, list):
        raise InvalidRequest(where, "must be a list")
    result = []
    for place, call in enumerate(calls):
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InvalidRequest(f"{where}.{place}", "needs a function with a name")
        arguments = function.get("arguments") or {}
        if not isinstance(arguments, dict):
            arguments = read_object(str(arguments), f"{where}.{place}.function.arguments")
        result.append({**call, "function": {"name": function["name"], "arguments": arguments}})
    return result


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """For a template that knows no tools: writes them, the calls and their results as text, in the Hermes format."""

    def around(message: Message, before: str, after: str) -> Message:
        content = message["content"]
        if isinstance(content, str):
            return {**message, "content": before + content + after}
        return {**message, "content": [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]}

    result = []
    for message in messages:
        if message["role"] == "tool":
            message = around(message, "<tool_response>\n", "\n</tool_response>") | {"role": "user"}
        for call in message.pop("tool_calls", ()):
            text = f"{HERMES.opening}\n{json.dumps(call['function'], ensure_ascii=False)}\n{HERMES.closing}"
            message = around(message, "", f"\n{text}" if message["content"] else text)
        result.append(message)
    if tools and result[0]["role"] in ("system", "developer"):
        result[0] = around(result[0], "", "\n\n" + describe_tools(tools))
    elif tools:
        empty = {"role": "system", "content": type(result[0]["content"])()}
        result.insert(0, around(empty, "", describe_tools(tools)))
    return result
