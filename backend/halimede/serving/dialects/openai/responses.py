"""/v1/responses. Nothing is stored, so each request brings its whole conversation."""

import itertools
import secrets
import time
from typing import Any

from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.blocks import BlockDialect, ContentBlock
from halimede.serving.dialects.fields import meant, members, read_format, taken
from halimede.serving.dialects.http import Json, event
from halimede.serving.dialects.openai.responses_input import read_input, read_tool_choice, read_tools

_STORED = ("previous_response_id", "conversation", "prompt")
_ECHOED: Json = {  # with their defaults
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Responses(BlockDialect):
    paths = ("/v1/responses", "/responses")

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        self._id, self._numbers = secrets.token_hex(16), itertools.count()
        self._head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= {name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()}
        self.names = {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"}
        self.names |= {"reasoning_effort": "reasoning.effort"}
        body = meant(body)
        _check_idle(body)
        if "input" not in body:
            raise InvalidRequest("input", "is required")
        fields = taken(body, "parallel_tool_calls", "chat_template_kwargs", "enable_thinking")
        fields["messages"] = read_input(body.pop("input"))
        if not isinstance(instructions := body.pop("instructions", ""), str):
            raise InvalidRequest("instructions", "must be a string")
        if instructions:
            fields["messages"].insert(0, {"role": "system", "content": instructions})
        fields["tools"] = read_tools(body.pop("tools", []))
        fields["tool_choice"] = read_tool_choice(body.pop("tool_choice", None))
        reasoning = members(body.pop("reasoning", {}), "reasoning", "effort", "summary", "generate_summary")
        if "effort" in reasoning:
            fields["reasoning_effort"] = reasoning["effort"]
        text = members(body.pop("text", {}), "text", "format", "verbosity")
        if shape := read_format(text.get("format", {"type": "text"}), "text.format"):
            if "structured_outputs" in body:
                raise InvalidRequest("structured_outputs", "cannot be combined with text.format")
            body["structured_outputs"], self.names["structured_outputs"] = shape, "text.format"
        if "max_output_tokens" in body:
            body["max_tokens"] = body.pop("max_output_tokens")
        self.read(body, fields)

    def whole(self) -> Json:
        usage = {
            "input_tokens": self.usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": self.usage["cached_tokens"], "cache_write_tokens": 0},
            "output_tokens": self.usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self.usage.get("reasoning_tokens", 0)},
            "total_tokens": self.usage["prompt_tokens"] + self.usage["completion_tokens"],
        }
        details = {"reason": "max_output_tokens"} if self.blocks[-1].cut_off else None
        output = [self._item(block, _status(block)) for block in self.blocks]
        return self._response(_status(self.blocks[-1]), output=output, usage=usage, incomplete_details=details)

    def started(self) -> bytes:
        return b"".join(
            self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress")
        )

    def opened(self, block: ContentBlock) -> bytes:
        added = self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        return added if block.kind == "call" else added + self._inside(block, "content_part.added", part=_part(block))

    def grown(self, block: ContentBlock, text: str) -> bytes:
        return self._inside(block, f"{_EVENTS[block.kind]}.delta", delta=text, **_no_logprobs(block))

    def closed(self, block: ContentBlock) -> bytes:
        if block.kind == "call":
            events = self._inside(block, "function_call_arguments.done", name=block.name, arguments=block.text)
        else:
            events = self._inside(block, f"{_EVENTS[block.kind]}.done", text=block.text, **_no_logprobs(block))
            events += self._inside(block, "content_part.done", part=_part(block))
        item = self._item(block, _status(block))
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def ended(self) -> bytes:
        return self._event(_status(self.blocks[-1]), response=self.whole())

    def last_events(self, error: Json) -> bytes:
        """The SDK raises at an event that has an `error`."""
        about = error["error"]
        fields = {key: about[key] for key in ("code", "message", "param")}
        first = event("error", sequence_number=next(self._numbers), **fields, **error)
        failed = self._response("failed", error={"code": "server_error", "message": about["message"]})
        return first + self._event("failed", response=failed)

    def _response(self, status: str, **fields: Any) -> Json:
        unset: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None, "store": False}
        return self._head | {"status": status} | unset | fields

    def _item(self, block: ContentBlock, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        own: Json = (
            {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        )
        return item | own | {"content": [] if status == "in_progress" else [_part(block)]}

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_PREFIXES[block.kind]}_{self._id}{block.index:x}"

    def _inside(self, block: ContentBlock, kind: str, **fields: Any) -> bytes:
        part = {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **part, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _check_idle(body: Json) -> None:
    """Takes out the fields that ask for nothing, and refuses those that ask for what is not built."""
    for name in _STORED:
        if name in body:
            raise InvalidRequest(
                name, "is not supported, since nothing is stored; send the whole conversation in input"
            )
    include = body.pop("include", [])
    if not isinstance(include, list) or "message.output_text.logprobs" in include:
        raise InvalidRequest("include", "must be a list, and only chat completions give message.output_text.logprobs")
    for name, idle in (("truncation", "disabled"), ("top_logprobs", 0)):
        if body.pop(name, idle) != idle:
            raise InvalidRequest(name, f"is supported only as {idle}")
    members(body.pop("stream_options", {}), "stream_options", "include_obfuscation", "include_usage")
    body.pop("max_tool_calls", None)  # it counts only calls to OpenAI's built-in tools


def _status(block: ContentBlock) -> str:
    return "incomplete" if block.cut_off else "completed"


def _part(block: ContentBlock) -> Json:
    extra = {"annotations": [], "logprobs": []} if block.kind == "text" else dict[str, list[Json]]()
    return {"type": _EVENTS[block.kind], "text": block.text, **extra}


def _no_logprobs(block: ContentBlock) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}
