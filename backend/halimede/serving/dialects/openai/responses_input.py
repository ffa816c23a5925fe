"""The Responses API's items and tools, as chat messages and tools."""

from typing import Any

from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.fields import objects, string
from halimede.serving.dialects.http import Json

_ROLES = ("system", "developer", "user", "assistant")


def read_input(given: Any) -> list[Json]:
    """The reasoning, text and calls of one turn are items in a row, and become one message."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages: list[Json] = []

    def turn(*unless: str) -> Json:
        """The assistant's message, or a new one if that already has one of these keys."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & unless:
            messages.append({"role": "assistant"})
        return messages[-1]

    for where, item in objects(given, "input"):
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
        elif kind == "function_call":
            function = {"name": string(item, "name", where), "arguments": string(item, "arguments", where)}
            call = {"id": string(item, "call_id", where), "type": "function", "function": function}
            turn().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            content = _read_content(item.get("output"), f"{where}.output")
            messages.append({"role": "tool", "tool_call_id": string(item, "call_id", where), "content": content})
        else:
            advice = ", since nothing is stored; send the item itself" if kind == "item_reference" else ""
            raise InvalidRequest(f"{where}.type", f"{kind!r:.80} is not supported{advice}")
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


def read_tools(given: Any) -> list[Json]:
    tools = []
    for where, tool in objects(given, "tools"):
        if tool.get("type") != "function":
            raise InvalidRequest(f"{where}.type", f"{tool.get('type')!r:.80} is not supported; only functions are")
        function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
        tools.append({"type": "function", "function": function | ({"strict": True} if tool.get("strict") else {})})
    return tools


def read_tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") == "allowed_tools":
        tools = [{"function": tool} for _, tool in objects(choice.get("tools"), "tool_choice.tools")]
        return {"allowed_tools": {"mode": choice.get("mode"), "tools": tools}}
    return {"type": "function", "function": choice}
