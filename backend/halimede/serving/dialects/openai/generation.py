"""What completions and chat completions share: sampling fields in, choices and usage out."""

import secrets
import time
from abc import abstractmethod

from pydantic import BaseModel
from pydantic_core import to_json

from halimede.protocol import schema, validation
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.params import StrictModel
from halimede.serving.dialects.fields import REQUEST_FIELDS, read_format, taken
from halimede.serving.dialects.http import HttpDialect, Json, handover

_GUIDED = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice", "guided_grammar": "grammar"}


class StreamOptions(StrictModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseOptions(BaseModel):
    """The fields that shape only the response."""

    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()


class Generation(HttpDialect[schema.GenerateRequest]):
    id_prefix: str
    whole_object: str
    chunk_object: str
    one_prompt = False  # so its ids stand beside the choices too, as in vLLM

    def read(self, body: Json, fields: Json) -> None:
        """`fields` are the request's so far. Whatever is left of `body` at the end must be a sampling setting."""
        if isinstance(body.get("stream_options"), dict) and not body["stream_options"].get("include_obfuscation"):
            body["stream_options"].pop("include_obfuscation", None)
        self.options = options = validation.validate(ResponseOptions, taken(body, *ResponseOptions.model_fields))
        fields |= taken(body, *REQUEST_FIELDS, "return_weight_versions")
        for name in ("max_new_tokens", "max_completion_tokens"):
            if name in body:
                body["max_tokens"], self.names["max_tokens"] = body.pop(name), name
        if body.get("best_of") == body.get("n", 1):
            del body["best_of"]
        self._read_output_format(body)

        self._lists_prompt_logprobs = "prompt_logprobs" in body  # by name, and not through echo
        echoes_prompt = options.echo and "prompts" in fields
        if echoes_prompt and "logprobs" in body:
            body.setdefault("prompt_logprobs", body["logprobs"])
        fields |= {"sampling": body, "return_prompt": echoes_prompt or options.return_token_ids}
        self.parse(schema.GenerateRequest, fields)

        self.streams = self.request.stream
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if self.streams else self.whole_object,
            "created": int(time.time()),
            "model": self.model,
        }
        self._opening = b"data: " + to_json(self._head)[:-1] + b',"choices":['  # the same in every chunk
        self._begun: set[int] = set()

    def _read_output_format(self, body: Json) -> None:
        shapes = {name: {kind: body.pop(name)} for name, kind in _GUIDED.items() if name in body}
        shapes |= taken(body, "structured_outputs")
        if shape := read_format(body.pop("response_format", {"type": "text"}), "response_format"):
            shapes["response_format"] = shape
        for name, shape in shapes.items():
            if "structured_outputs" in body:
                raise InvalidRequest(name, f"cannot be combined with {self.names['structured_outputs']}")
            body["structured_outputs"], self.names["structured_outputs"] = shape, name

    def write(self, response: schema.Response) -> bytes:
        return self._events(response) if self.streams else self._whole(response)

    def last_events(self, error: Json) -> bytes:
        return super().last_events(error) + b"data: [DONE]\n\n"

    def _whole(self, response: schema.Response) -> bytes:
        """Long lists are generators here: they cost no memory, and other threads run between their items."""
        self._head |= self._prompt_ids(response)
        choices = [self._choice(choice) for choice in response["choices"]]
        whole = {**self._head, "choices": (each for each in choices), "usage": _usage(response["usage"])}
        return to_json(whole | handover(response))

    def _events(self, response: schema.Response) -> bytes:
        """Server-sent events: one for each choice, and the stream's ending after the last response."""
        options = self.options.stream_options
        ending = b"]}\n\n"
        if options.include_usage:
            ending = b'],"usage":%b}\n\n' % to_json(
                _usage(response["usage"]) if options.continuous_usage_stats else None
            )
        ids = self._prompt_ids(response)
        events = [self._opening + to_json(self._choice(choice)) + ending for choice in response["choices"]]
        if ids:
            events[0] = b"data: " + to_json(ids)[:-1] + b"," + events[0].removeprefix(b"data: {")
        if response["final"]:
            if options.include_usage:
                events.append(self._opening + b'],"usage":%b}\n\n' % to_json(_usage(response["usage"])))
            events.append(b"data: [DONE]\n\n")
        return b"".join(events)

    def _prompt_ids(self, response: schema.Response) -> Json:
        wanted = not self._begun and self.one_prompt and self.options.return_token_ids
        return {"prompt_token_ids": response["choices"][0]["prompt_token_ids"]} if wanted else {}

    @abstractmethod
    def content(self, choice: schema.ChoiceDelta, first: bool) -> Json:
        """The fields of a choice that differ between the two APIs."""

    def token_name(self, token: schema.TokenLogprob) -> str:
        if self.options.return_tokens_as_token_ids:
            return f"token_id:{token['id']}"
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token["bytes"]) if "bytes" in token else token["text"]

    def _choice(self, choice: schema.ChoiceDelta) -> Json:
        first = choice["index"] not in self._begun
        self._begun.add(choice["index"])
        result = {"index": choice["index"], **self.content(choice, first), "finish_reason": choice.get("finish_reason")}
        if "stop_reason" in choice:
            result["stop_reason"] = choice["stop_reason"]
        if "weight_versions" in choice:
            result["weight_versions"] = choice["weight_versions"]
        if self.options.return_token_ids:
            result["token_ids"] = choice["token_ids"]
            if first:
                result["prompt_token_ids"] = choice["prompt_token_ids"]
        if first and self._lists_prompt_logprobs:
            result["prompt_logprobs"] = (
                schema.by_token_id(each) if "top" in each else None for each in choice["prompt_logprobs"]
            )
        return result


def token_bytes(token: schema.TokenLogprob) -> bytes:
    return bytes(token["bytes"]) if "bytes" in token else token["text"].encode()


def _usage(usage: schema.Usage) -> Json:
    written: Json = {
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
        "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
        "prompt_tokens_details": {"cached_tokens": usage["cached_tokens"]},
    }
    details = {"reasoning_tokens": usage["reasoning_tokens"]} if "reasoning_tokens" in usage else {}
    if "accepted_tokens" in usage:
        details["accepted_prediction_tokens"] = usage["accepted_tokens"]
        details["rejected_prediction_tokens"] = usage["rejected_tokens"]
    return written | ({"completion_tokens_details": details} if details else {})
