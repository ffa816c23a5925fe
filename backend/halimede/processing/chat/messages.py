"""Checks OpenAI-style messages, and gives them the form that templates expect."""

from collections.abc import Sequence
from typing import Any

from halimede.protocol.errors import InvalidRequest
from halimede.protocol.media import Video
from halimede.protocol.schema import VIDEO_PARTS
from halimede.protocol.validation import read_arguments

Message = dict[str, Any]

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # each template reads one of them

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil")
_MEDIA_KEYS = ("type", "url", "uuid", "detail", "cache_control")  # the last three change no answer


def read_messages(
    messages: list[Message], takes_images: bool, takes_videos: bool = False
) -> tuple[list[Message], list[Any]]:
    """Messages as templates expect them, and the source of each image (a URL, base64 or a PIL image), in order.

    A video's source is among them, as a `Video`. For a model that takes images, content is a list of
    `{"type": "text", "text": ...}`, `{"type": "image"}` and `{"type": "video"}`. For any other it is a string, with a
    line for each text part.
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
        if thought := next((message[key] for key in REASONING_KEYS if message.get(key)), None):
            if not isinstance(thought, str):
                raise InvalidRequest(f"{where}.reasoning", "must be a string")
            message |= dict.fromkeys(REASONING_KEYS, thought)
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
                images.append(_read_source(part, field, _IMAGE_PARTS, "image_url"))
                parts.append({"type": "image"})
            elif kind in VIDEO_PARTS and takes_videos and isinstance(part, dict):
                images.append(Video(_read_source(part, field, VIDEO_PARTS, "video_url")))
                parts.append({"type": "video"})
            else:
                raise InvalidRequest(field, f"this model takes no parts of type {kind!r:.40}")
        message["content"] = parts if takes_images else "\n".join(part["text"] for part in parts)
        result.append(message)
    return result, images


def _read_source(part: dict[str, Any], field: str, kinds: Sequence[str], usual_key: str) -> Any:
    """Elsewhere a part may say how to resize or sample. Here only the server does, so such keys are refused."""
    source = part.get(part["type"], part.get(usual_key, part.get("url")))
    inner = source if isinstance(source, dict) else {"url": source}
    for key, value in (part | inner).items():
        if key not in (*kinds, *_MEDIA_KEYS) and value is not None:
            raise InvalidRequest(
                f"{field}.{key:.80}", "is not supported; the server's settings say how to resize and sample"
            )
    return inner.get("url")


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
            arguments = read_arguments(str(arguments))
        result.append({**call, "function": {"name": function["name"], "arguments": arguments}})
    return result
