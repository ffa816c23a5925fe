"""Writes replies as OpenAI's completions, chat completions and their streamed chunks."""

import codecs
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

from pydantic_core import to_json

from halimede.protocol import form
from halimede.serving.gateway.requests import Order

Json = dict[str, Any]


class Writer(ABC):
    """Writes the replies to one request, in order."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, order: Order, model: str) -> None:
        self.order = order
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if order.call.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._opening = b"data: " + to_json(self._head)[:-1] + b',"choices":['  # the same in every chunk
        self._begun: set[int] = set()

    def whole(self, reply: form.Reply) -> bytes:
        """Long lists are generators here: they cost no memory, and other threads run between their items."""
        choices = [self._choice(choice) for choice in reply["choices"]]
        return to_json({**self._head, "choices": (each for each in choices), "usage": _usage(reply["usage"])})

    def events(self, reply: form.Reply) -> bytes:
        """Server-sent events: one for each choice, and the stream's ending after the last reply."""
        options = self.order.options.stream_options
        ending = b"]}\n\n"
        if options.include_usage:
            ending = b'],"usage":%b}\n\n' % to_json(_usage(reply["usage"]) if options.continuous_usage_stats else None)
        events = [self._opening + to_json(self._choice(choice)) + ending for choice in reply["choices"]]
        if reply["final"]:
            if options.include_usage:
                events.append(self._opening + b'],"usage":%b}\n\n' % to_json(_usage(reply["usage"])))
            events.append(b"data: [DONE]\n\n")
        return b"".join(events)

    @abstractmethod
    def content(self, choice: form.Choice, first: bool) -> Json:
        """The fields of a choice that differ between the two APIs."""

    def token_name(self, token: form.TokenLogprob) -> str:
        if self.order.options.return_tokens_as_token_ids:
            return f"token_id:{token['id']}"
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token["bytes"]) if "bytes" in token else token["text"]

    def _choice(self, choice: form.Choice) -> Json:
        first = choice["index"] not in self._begun
        self._begun.add(choice["index"])
        result = {"index": choice["index"], **self.content(choice, first), "finish_reason": choice.get("finish_reason")}
        if "stop_reason" in choice:
            result["stop_reason"] = choice["stop_reason"]
        if self.order.options.return_token_ids:
            result["token_ids"] = choice["token_ids"]
            if first:
                result["prompt_token_ids"] = choice["prompt_token_ids"]
        if first and self.order.lists_prompt_logprobs:
            result["prompt_logprobs"] = (
                form.by_token_id(each) if "top" in each else None for each in choice["prompt_logprobs"]
            )
        return result


class CompletionWriter(Writer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, order: Order, model: str) -> None:
        super().__init__(order, model)
        self._offsets: dict[int, int] = defaultdict(int)
        self._decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")(errors="replace")
        )

    def content(self, choice: form.Choice, first: bool) -> Json:
        echo = first and self.order.options.echo
        text = choice["prompt_text"] + choice["text"] if echo else choice["text"]
        if self.order.call.sampling.logprobs is None:
            return {"text": text, "logprobs": None}

        index = choice["index"]
        tokens = choice["prompt_logprobs"] if echo else []
        offsets = [self._advance(index, token) for token in tokens]
        if echo:  # a start token that the tokenizer added is among the tokens, but not in the text
            extra = max(0, self._offsets[index] - len(choice["prompt_text"]))
            offsets = [max(0, offset - extra) for offset in offsets]
            self._offsets[index] = len(choice["prompt_text"])
        offsets += [self._advance(index, token) for token in choice.get("logprobs", [])]
        tokens = tokens + choice.get("logprobs", [])
        logprobs = {
            "tokens": [self.token_name(token) for token in tokens],
            "token_logprobs": [token.get("logprob") for token in tokens],
            "top_logprobs": (self._alternatives(token) if "top" in token else None for token in tokens),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _advance(self, index: int, token: form.TokenLogprob) -> int:
        offset = self._offsets[index]
        self._offsets[index] += len(self._decoders[index].decode(_bytes(token)))
        return offset

    def _alternatives(self, token: form.TokenLogprob) -> dict[str, float]:
        result: dict[str, float] = {}
        for each in (*token["top"], token):  # of two tokens with one name, the likelier stands
            result.setdefault(self.token_name(each), each["logprob"])
        return result


class ChatWriter(Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def content(self, choice: form.Choice, first: bool) -> Json:
        streams = self.order.call.stream
        message: Json = {"content": choice["text"]}
        if first:
            message = {"role": "assistant", "content": self._echo() + choice["text"]}
        if not streams:
            message["refusal"] = None
        if "tool_calls" in choice:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_tool_call(call, streams) for call in choice["tool_calls"]]
        logprobs = None
        if "logprobs" in choice:
            entries = (
                self._entry(token) | {"top_logprobs": [self._entry(each) for each in token["top"]]}
                for token in choice["logprobs"]
            )
            logprobs = {"content": entries, "refusal": None}
        return {"delta" if streams else "message": message, "logprobs": logprobs}

    def _echo(self) -> str:
        """As in vLLM, echo repeats the last message if it is the assistant's."""
        last = (self.order.call.messages or [{}])[-1]
        if not self.order.options.echo or last.get("role") != "assistant":
            return ""
        parts = last["content"] if isinstance(last.get("content"), list) else [last.get("content") or ""]
        return "\n".join(part if isinstance(part, str) else part.get("text", "") for part in parts)

    def _entry(self, token: form.TokenLogprob) -> Json:
        return {"token": self.token_name(token), "logprob": token["logprob"], "bytes": list(_bytes(token))}


def _tool_call(call: form.ToolCallDelta, streams: bool) -> Json:
    result: Json = {"index": call["index"]} if streams else {}
    if "name" not in call:
        return result | {"function": {"arguments": call["arguments"]}}
    function = {"name": call["name"], "arguments": call["arguments"]}
    return result | {"id": call["id"], "type": "function", "function": function}


def _bytes(token: form.TokenLogprob) -> bytes:
    return bytes(token["bytes"]) if "bytes" in token else token["text"].encode()


def _usage(usage: form.Usage) -> Json:
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
        "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
        "prompt_tokens_details": {"cached_tokens": usage["cached_tokens"]},
    }
