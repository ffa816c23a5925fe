"""/v1/responses."""

import itertools
import secrets
import time
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from halimede.protocol.errors import InvalidRequest, RequestError
from halimede.serving.dialects.blocks import BlockDialect, ContentBlock
from halimede.serving.dialects.fields import meant, members, read_format, taken
from halimede.serving.dialects.http import Json, event
from halimede.serving.dialects.openai.responses_history import Recall, is_reference
from halimede.serving.dialects.openai.responses_input import read_input
from halimede.serving.dialects.openai.responses_tools import Toolbox
from halimede.serving.dialects.store import NO_HISTORY, History

_ECHOED: Json = {  # with their defaults
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
_KEEP_REASONING = {"preserve_thinking": True, "clear_thinking": False}  # Qwen's switch, and GLM's
_CALL_PREFIXES = {"function": "fc", "custom": "ctc", "tool_search": "tsc"}
_PREFIXES = {"reasoning": "rs", "text": "msg"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Responses(BlockDialect):
    paths = ("/v1/responses", "/responses")

    @classmethod
    def open(cls, body: Json, model: str, history: History) -> "Responses":
        return cls(body, model, history)

    @staticmethod
    def refers_back(body: Json) -> bool:
        items = body.get("input")
        return bool(body.get("previous_response_id")) or (isinstance(items, list) and any(map(is_reference, items)))

    def __init__(self, body: Json, model: str, history: History = NO_HISTORY) -> None:
        super().__init__(body, model)
        if not isinstance(store := body.get("store"), bool | None):
            raise InvalidRequest("store", "must be true or false")
        self._history, self._stores = history, store is not False and history.store.fits(0)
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
        recall, self._tools = Recall(history), Toolbox(body.pop("tools", []))
        earlier, items = recall.turns(body.pop("previous_response_id", None)), recall.resolve(body.pop("input"))
        self._items = to_json(items) if self._stores else b""
        self._head["tools"] = self._tools.kept
        fields["messages"] = read_input(earlier + items, self._tools, len(earlier))
        if not isinstance(instructions := body.pop("instructions", ""), str):
            raise InvalidRequest("instructions", "must be a string")
        if instructions:
            fields["messages"].insert(0, {"role": "system", "content": instructions})
        fields["tools"], fields["tool_choice"] = (
            self._tools.functions,
            self._tools.choice(body.pop("tool_choice", None)),
        )
        _read_reasoning(body.pop("reasoning", {}), fields)
        text = members(body.pop("text", {}), "text", "format", "verbosity")
        if shape := read_format(text.get("format", {"type": "text"}), "text.format"):
            if "structured_outputs" in body:
                raise InvalidRequest("structured_outputs", "cannot be combined with text.format")
            body["structured_outputs"], self.names["structured_outputs"] = shape, "text.format"
        if "max_output_tokens" in body:
            body["max_tokens"] = body.pop("max_output_tokens")
        self.read(body, fields)

    def whole(self) -> Json:
        """It is stored now, before its caller can refer to it."""
        usage = {
            "input_tokens": self.usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": self.usage["cached_tokens"], "cache_write_tokens": 0},
            "output_tokens": self.usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self.usage.get("reasoning_tokens", 0)},
            "total_tokens": self.usage["prompt_tokens"] + self.usage["completion_tokens"],
        }
        details = {"reason": "max_output_tokens"} if self.blocks[-1].cut_off else None
        output = [self._item(block, _status(block)) for block in self.blocks]
        response = self._response(_status(self.blocks[-1]), output=output, usage=usage, incomplete_details=details)
        if self._stores:
            store, written = self._history.store, to_json(response)
            response["store"] = store.fits(len(written) + len(self._items))
            if response["store"]:
                store.put(self._history.owner, response["id"], written, self._items)
        return response

    def keep_alive(self) -> bytes:
        """An event, since Codex takes no comment for a sign of life."""
        return self.start_once() or self._event("in_progress", response=self._response("in_progress"))

    def streams_refusal(self, error: RequestError, headers: Mapping[str, str]) -> bool:
        """Only so does Codex know an overflow, and shorten its conversation."""
        return self.streams and error.overflows and "codex" in headers.get("originator", "").lower()

    def started(self) -> bytes:
        return b"".join(
            self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress")
        )

    def opened(self, block: ContentBlock) -> bytes:
        added = self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        return added if block.kind == "call" else added + self._inside(block, "content_part.added", part=_part(block))

    def grown(self, block: ContentBlock, text: str) -> bytes:
        if block.kind == "call" and self._tools.by_name[block.name].kind != "function":
            return b""
        return self._inside(block, f"{_EVENTS[block.kind]}.delta", delta=text, **_no_logprobs(block))

    def closed(self, block: ContentBlock) -> bytes:
        item, events = self._item(block, _status(block)), b""
        if item["type"] == "function_call":
            events = self._inside(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        elif item["type"] == "custom_tool_call":
            events = self._inside(block, "custom_tool_call_input.delta", delta=item["input"])
            events += self._inside(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind != "call":
            events = self._inside(block, f"{_EVENTS[block.kind]}.done", text=block.text, **_no_logprobs(block))
            events += self._inside(block, "content_part.done", part=_part(block))
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def ended(self) -> bytes:
        return self._event(_status(self.blocks[-1]), response=self.whole())

    def last_events(self, error: Json) -> bytes:
        """The SDK raises at an event that has an `error`."""
        about = error["error"]
        fields = {key: about[key] for key in ("code", "message", "param")}
        first = self.start_once() + event("error", sequence_number=next(self._numbers), **fields, **error)
        code = about["code"] if about["code"] == "context_length_exceeded" else "server_error"
        failed = self._response("failed", error={"code": code, "message": about["message"]})
        return first + self._event("failed", response=failed)

    def _response(self, status: str, **fields: Any) -> Json:
        unset: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None, "store": self._stores}
        return self._head | {"status": status} | unset | fields

    def _item(self, block: ContentBlock, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return (
                item
                | {"call_id": block.call_id}
                | self._tools.by_name[block.name].call(block.text, status != "in_progress")
            )
        own: Json = (
            {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        )
        return item | own | {"content": [] if status == "in_progress" else [_part(block)]}

    def _item_id(self, block: ContentBlock) -> str:
        prefix = _PREFIXES.get(block.kind) or _CALL_PREFIXES[self._tools.by_name[block.name].kind]
        return f"{prefix}_{self._id}{block.index:x}"

    def _inside(self, block: ContentBlock, kind: str, **fields: Any) -> bytes:
        part = {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **part, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _check_idle(body: Json) -> None:
    """Takes out the fields that ask for nothing, and refuses those that ask for what is not built."""
    for name in body.keys() & {"conversation", "prompt"}:
        raise InvalidRequest(name, "is not supported; send the conversation in input, or give previous_response_id")
    include = body.pop("include", [])
    if not isinstance(include, list) or "message.output_text.logprobs" in include:
        raise InvalidRequest("include", "must be a list, and only chat completions give message.output_text.logprobs")
    for name, idle in (("truncation", "disabled"), ("top_logprobs", 0)):
        if body.pop(name, idle) != idle:
            raise InvalidRequest(name, f"is supported only as {idle}")
    members(body.pop("stream_options", {}), "stream_options", "include_obfuscation", "include_usage")
    body.pop("max_tool_calls", None)  # it counts only calls to OpenAI's built-in tools


def _read_reasoning(given: Any, fields: Json) -> None:
    """`context` says which of the earlier reasoning the model sees. Unset, the template decides."""
    reasoning = members(given, "reasoning", "effort", "summary", "generate_summary", "context")
    if "effort" in reasoning:
        fields["reasoning_effort"] = reasoning["effort"]
    context, messages = reasoning.get("context", "auto"), fields["messages"]
    if context not in ("auto", "current_turn", "all_turns"):
        raise InvalidRequest("reasoning.context", "must be auto, current_turn or all_turns")
    if context == "all_turns" and isinstance(own := fields.get("chat_template_kwargs", {}), dict):
        fields["chat_template_kwargs"] = _KEEP_REASONING | own
    if context == "current_turn":
        asked = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=0)
        for message in messages[:asked]:
            message.pop("reasoning", None)
        fields["messages"] = [message for message in messages if len(message) > 1]


def _status(block: ContentBlock) -> str:
    return "incomplete" if block.cut_off else "completed"


def _part(block: ContentBlock) -> Json:
    extra = {"annotations": [], "logprobs": []} if block.kind == "text" else dict[str, list[Json]]()
    return {"type": _EVENTS[block.kind], "text": block.text, **extra}


def _no_logprobs(block: ContentBlock) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}
