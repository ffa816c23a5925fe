"""/v1/messages and /v1/messages/count_tokens."""

import hashlib
import secrets

from pydantic_core import to_json

from halimede.protocol import schema, validation
from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.anthropic.prompt import read_prompt
from halimede.serving.dialects.blocks import BlockDialect, ContentBlock
from halimede.serving.dialects.fields import meant, read_format, taken
from halimede.serving.dialects.http import HttpDialect, Json, event

_NAMES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "structured_outputs": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "thinking_token_budget": "thinking.budget_tokens",
}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _error(status: int, message: str, code: str | None, param: str | None) -> Json:
    return {"type": "error", "error": {"type": _ERRORS.get(status, "invalid_request_error"), "message": message}}


class Messages(BlockDialect):
    paths = ("/v1/messages",)
    key_header = "x-api-key"
    error = staticmethod(_error)

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        self.names, body = _NAMES, meant(body)
        self._head = {"id": f"msg_{secrets.token_hex(16)}", "type": "message", "role": "assistant", "model": model}
        if "max_tokens" not in body:
            raise InvalidRequest("max_tokens", "is required")
        fields, more = read_prompt(body)
        body |= taken(more, "thinking_token_budget")
        if "format" in more and "structured_outputs" in body:
            raise InvalidRequest("structured_outputs", "cannot be combined with output_config.format")
        if "stop_sequences" in body and "stop" in body:
            raise InvalidRequest("stop", "cannot be combined with stop_sequences")
        if "format" in more:
            body["structured_outputs"] = read_format(more.pop("format"), "output_config.format")
        if "stop_sequences" in body:
            body["stop"] = body.pop("stop_sequences")
        self.read(body, fields | more)

    def whole(self) -> Json:
        content = [self._block(block) for block in self.blocks]
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    def started(self) -> bytes:
        unset: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return event("message_start", message=self._head | unset | {"usage": self._usage() | {"output_tokens": 0}})

    def opened(self, block: ContentBlock) -> bytes:
        return event("content_block_start", index=block.index, content_block=self._block(block))

    def grown(self, block: ContentBlock, text: str) -> bytes:
        kind, key = _DELTAS[block.kind]
        return event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def closed(self, block: ContentBlock) -> bytes:
        stop = event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        delta = {"type": "signature_delta", "signature": _signature(block)}
        return event("content_block_delta", index=block.index, delta=delta) + stop

    def ended(self) -> bytes:
        return event("message_delta", delta=self._ending(), usage=self._usage()) + event("message_stop")

    def keep_alive(self) -> bytes:
        return event("ping")

    def last_events(self, error: Json) -> bytes:
        return event("error", error=error["error"])

    def _block(self, block: ContentBlock) -> Json:
        if block.kind == "call":
            arguments = validation.read_arguments(block.text)
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
        return {"type": "text", "text": block.text}

    def _ending(self) -> Json:
        reason, sequence = self.last["finish_reason"], self.last.get("stop_reason")
        if reason == "stop" and isinstance(sequence, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the input's count leaves out the tokens that came from the cache."""
        return {
            "input_tokens": self.usage["prompt_tokens"] - self.usage["cached_tokens"],
            "cache_read_input_tokens": self.usage["cached_tokens"],
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage["completion_tokens"],
            "output_tokens_details": {"thinking_tokens": self.usage.get("reasoning_tokens", 0)},
        }


class CountTokens(HttpDialect[schema.TokenizeRequest]):
    paths = ("/v1/messages/count_tokens",)
    key_header = Messages.key_header
    error = staticmethod(_error)

    def __init__(self, body: Json, model: str) -> None:
        self.names, body = _NAMES, meant(body)
        fields, _ = read_prompt(body)
        for name in body.keys() - {"max_tokens", "temperature", "top_k", "top_p", "stop_sequences", "stream"}:
            raise InvalidRequest(name[:80], "is not supported")
        self.parse(schema.TokenizeRequest, fields)

    def write(self, response: schema.Response) -> bytes:
        return to_json({"input_tokens": len(response["token_ids"][0])})


def _signature(block: ContentBlock) -> str:
    """Clients drop a thinking block that has none. It is never checked."""
    return hashlib.sha256(block.text.encode()).hexdigest() if block.text else ""
