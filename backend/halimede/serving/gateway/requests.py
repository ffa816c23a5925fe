"""Reads OpenAI request bodies, with vLLM's extra fields, into calls. A field that would be ignored is refused."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from halimede.protocol import form
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.params import MAX_KEYS, Closed

_CALL_FIELDS = ("add_special_tokens", "cache_salt", "priority", "stream", "timeout")
_CHAT_FIELDS = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")
_LABELS = ("metadata", "prompt_cache_key", "request_id", "safety_identifier", "user")  # they ask for nothing
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
}
_GUIDED = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}


class StreamOptions(Closed):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ReplyOptions(BaseModel):
    """The fields that shape only the reply."""

    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()


@dataclass
class Order:
    """A completion or chat request."""

    call: form.Generate
    options: ReplyOptions
    lists_prompt_logprobs: bool  # they were asked for by name, not through echo
    renamed: dict[str, str] = field(default_factory=dict)  # the call's name of a field, to the body's


def read_completion(body: dict[str, Any]) -> Order:
    body = _meant(body)
    prompt = body.pop("prompt", None)
    single = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    prompts = [prompt] if single else prompt
    if not prompts or not isinstance(prompts, list) or not all(isinstance(each, str | list) for each in prompts):
        raise InvalidRequest("prompt", "must be a string, a list of token ids, or a list of either")
    return _order(body, {"prompts": prompts}, {"prompts": "prompt"})


def read_chat(body: dict[str, Any]) -> Order:
    body = _meant(body)
    if "messages" not in body:
        raise InvalidRequest("messages", "is required")
    wanted, top = body.pop("logprobs", False), body.pop("top_logprobs", 0)
    if wanted not in (True, False):
        raise InvalidRequest("logprobs", "must be true or false; top_logprobs takes the number")
    if wanted:
        body["logprobs"] = top
    elif top:
        raise InvalidRequest("top_logprobs", "needs logprobs to be true")
    fields = _taken(body, *_CHAT_FIELDS, "tool_choice", "parallel_tool_calls")
    return _order(body, fields, {"prompt": "messages", "logprobs": "top_logprobs"})


def read_tokenize(body: dict[str, Any]) -> form.Tokenize:
    body = _meant(body)
    if "messages" not in body and not isinstance(body.get("prompt"), str):
        raise InvalidRequest("prompt", "must be a string, unless there are messages")
    fields = _taken(body, *_CHAT_FIELDS, "add_special_tokens") | {"return_pieces": body.pop("return_token_strs", False)}
    if "prompt" in body:
        fields["prompts"] = [body.pop("prompt")]
    for name in body:
        raise InvalidRequest(name[:80], "is not supported")
    return _validated(form.Tokenize, fields, {"prompts": "prompt", "return_pieces": "return_token_strs"})


def read_detokenize(body: dict[str, Any]) -> form.Detokenize:
    body = _meant(body)
    return _validated(form.Detokenize, {"token_ids": body.pop("tokens", None), **body}, {"token_ids": "tokens"})


def rename(error: InvalidRequest, renamed: dict[str, str]) -> InvalidRequest:
    """The error, naming the field as the caller did."""
    head = (error.field or "").partition(".")[0]
    return InvalidRequest(renamed[head], error.message) if head in renamed else error


def _order(body: dict[str, Any], fields: dict[str, Any], renamed: dict[str, str]) -> Order:
    """Whatever is left of `body` at the end must be a sampling setting."""
    if isinstance(body.get("stream_options"), dict) and not body["stream_options"].get("include_obfuscation"):
        body["stream_options"].pop("include_obfuscation", None)
    options = form.validate(ReplyOptions, _taken(body, *ReplyOptions.model_fields))
    fields |= _taken(body, *_CALL_FIELDS)

    for name in ("max_new_tokens", "max_completion_tokens"):
        if name in body:
            body["max_tokens"], renamed["max_tokens"] = body.pop(name), name
    if body.get("best_of") == body.get("n", 1):
        del body["best_of"]
    shapes = {name: {kind: body.pop(name)} for name, kind in _GUIDED.items() if name in body}
    shapes |= _taken(body, "structured_outputs")
    if shape := _read_response_format(body.pop("response_format", {"type": "text"})):
        shapes["response_format"] = shape
    for name, shape in shapes.items():
        if "structured_outputs" in body:
            raise InvalidRequest(name, f"cannot be combined with {renamed['structured_outputs']}")
        body["structured_outputs"], renamed["structured_outputs"] = shape, name

    lists_prompt_logprobs = "prompt_logprobs" in body
    echoes_prompt = options.echo and "prompts" in fields
    if echoes_prompt and "logprobs" in body:
        body.setdefault("prompt_logprobs", body["logprobs"])
    fields |= {"sampling": body, "return_prompt": echoes_prompt or options.return_token_ids}
    return Order(_validated(form.Generate, fields, renamed), options, lists_prompt_logprobs, renamed)


def _read_response_format(value: Any) -> dict[str, Any] | None:
    kind = value.get("type") if isinstance(value, dict) else None
    if kind == "text":
        return None
    if kind == "json_object":
        return {"json_object": True}
    if kind != "json_schema":
        raise InvalidRequest("response_format", "its type must be text, json_object or json_schema")
    schema = value["json_schema"].get("schema") if isinstance(value.get("json_schema"), dict) else None
    if not isinstance(schema, dict):
        raise InvalidRequest("response_format", "needs a JSON schema in json_schema.schema")
    return {"json": schema}


def _meant(body: dict[str, Any]) -> dict[str, Any]:
    """The fields that ask for something. The model's name has been checked already."""
    if len(body) > MAX_KEYS:
        raise InvalidRequest("body", f"has {len(body)} fields, and the limit is {MAX_KEYS}")
    return {
        name: value
        for name, value in body.items()
        if value is not None and name != "model" and name not in _LABELS and value not in _IDLE_VALUES.get(name, ())
    }


def _taken(body: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: body.pop(name) for name in names if name in body}


def _validated(model: type[form.Model], fields: dict[str, Any], renamed: dict[str, str]) -> form.Model:
    try:
        return form.validate(model, fields)
    except InvalidRequest as error:
        raise rename(error, renamed) from None
