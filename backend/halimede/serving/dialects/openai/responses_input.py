"""The Responses API's items, as chat messages."""

from typing import Any

from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.fields import objects, string
from halimede.serving.dialects.http import Json
from halimede.serving.dialects.openai.responses_tools import SEARCH, Toolbox, flat_name

_ROLES = ("system", "developer", "user", "assistant")


def read_input(items: list[Json], tools: Toolbox, earlier: int = 0) -> list[Json]:
    """The reasoning, text and calls of one turn are items in a row, and become one message.

    The first `earlier` items come from stored turns. `tools` gains those that a search has found.
    """
    messages: list[Json] = []

    def turn(*unless: str) -> Json:
        """The assistant's message, or a new one if that already has one of these keys."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & unless:
            messages.append({"role": "assistant"})
        return messages[-1]

    for number, item in enumerate(items, -earlier):
        where = f"input.{number}" if number >= 0 else "previous_response_id"
        kind = item.get("type") or "message"
        if kind == "message":
            if item.get("role") not in _ROLES:
                raise InvalidRequest(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
            content = _read_content(item.get("content"), f"{where}.content")
            if item["role"] == "assistant":
                turn("content")["content"] = content
            else:
                messages.append({"role": item["role"], "content": content})
        elif kind == "reasoning":
            key = "content" if item.get("content") else "summary"
            parts = objects(item.get(key) or [], f"{where}.{key}")
            if text := "\n".join(string(part, "text", place) for place, part in parts):
                turn("reasoning", "content", "tool_calls")["reasoning"] = text
        elif kind in ("function_call", "custom_tool_call", "tool_search_call"):
            call = {"id": string(item, "call_id", where), "type": "function", "function": _read_call(item, where)}
            turn().setdefault("tool_calls", []).append(call)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            content = _read_content(item.get("output"), f"{where}.output")
            messages.append({"role": "tool", "tool_call_id": string(item, "call_id", where), "content": content})
        elif kind == "tool_search_output":
            known = len(tools.by_name)
            tools.add_found(item.get("tools"), f"{where}.tools")
            content = f"Tools that can now be called too: {', '.join([*tools.by_name][known:]) or 'none'}."
            messages.append({"role": "tool", "tool_call_id": string(item, "call_id", where), "content": content})
        else:
            raise InvalidRequest(f"{where}.type", f"{kind!r:.80} is not supported")
    return messages


def _read_content(content: Any, field: str) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts: list[Json] = []
    for where, part in objects(content, field):
        if (kind := part.get("type")) in ("input_text", "output_text", "text", "refusal"):
            parts.append({"type": "text", "text": string(part, "refusal" if kind == "refusal" else "text", where)})
        elif kind == "input_image" and not part.get("file_id"):
            parts.append({"type": "image_url", "image_url": {"url": string(part, "image_url", where)}})
        elif kind in ("input_video", "video_url"):  # OpenAI has no such part; other servers do
            parts.append(part)
        else:
            raise InvalidRequest(where, f"{'file_id' if kind == 'input_image' else kind!r:.80} is not supported")
    return parts


def _read_call(item: Json, where: str) -> Json:
    if item["type"] == "tool_search_call":
        return {"name": SEARCH, "arguments": item.get("arguments") or {}}
    if item["type"] == "custom_tool_call":
        return {"name": flat_name(item, where), "arguments": {"input": string(item, "input", where)}}
    return {"name": flat_name(item, where), "arguments": string(item, "arguments", where)}
