"""Takes the fields out of a request's body, so that what is left can be refused."""

from typing import Any

from halimede.protocol.errors import InvalidRequest
from halimede.protocol.params import MAX_KEYS
from halimede.protocol.schema import MAX_MESSAGES

REQUEST_FIELDS = ("add_special_tokens", "cache_salt", "kv_transfer_params", "priority", "stream", "timeout")
CHAT_FIELDS = (
    *("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs"),
    *("reasoning_effort", "enable_thinking"),
)
_HINTS = (  # they cannot change the answer
    *("metadata", "request_id", "safety_identifier", "session_id", "user", "client_metadata", "store", "service_tier"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction", "verbosity"),
    *("session_params", "stream_interval", "stream_reasoning"),
)
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("documents", "functions", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("media_io_kwargs", "mm_processor_kwargs", "vllm_xargs"), ({},)),
    **dict.fromkeys(("return_hidden_states", "return_prompt_text", "return_token_offsets", "watermarking"), (False,)),
    **dict.fromkeys(("return_mm_kwargs", "background"), (False,)),
    "return_weight_versions": (False,),
    "function_call": ("none",),
    "mm_payload": ("tensors",),
    "modalities": (["text"],),
    "routed_experts_prompt_start": (0,),
    "suffix": ("",),
    "truncation_side": ("left",),
}


def meant(body: dict[str, Any]) -> dict[str, Any]:
    """The fields that ask for something. The model's name has been checked already."""
    if len(body) > MAX_KEYS:
        raise InvalidRequest("body", f"has {len(body)} fields, and the limit is {MAX_KEYS}")
    return {
        name: value
        for name, value in body.items()
        if value is not None and name != "model" and name not in _HINTS and value not in _IDLE_VALUES.get(name, ())
    }


def taken(body: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: body.pop(name) for name in names if name in body}


def one_or_many(value: Any, field: str) -> list[Any]:
    """Prompts, as OpenAI's APIs take them."""
    single = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    prompts = [value] if single else value
    if not prompts or not isinstance(prompts, list) or not all(isinstance(each, str | list) for each in prompts):
        raise InvalidRequest(field, "must be a string, a list of token ids, or a list of either")
    return prompts


def read_format(value: Any, field: str) -> dict[str, Any] | None:
    """As `structured_outputs`. The schema is in `json_schema`, or beside the type as in Responses and llama.cpp."""
    kind = value.get("type") if isinstance(value, dict) else None
    if kind not in ("text", "json_object", "json_schema"):
        raise InvalidRequest(field, "its type must be text, json_object or json_schema")
    given = {key: each for key, each in value.items() if each is not None}
    for name in sorted(given.keys() - {"type", "json_schema", "schema", "name", "description", "strict"}):
        raise InvalidRequest(f"{field}.{name:.80}", "is not supported")
    schema = (given["json_schema"] if isinstance(given.get("json_schema"), dict) else given).get("schema")
    if schema is None and kind != "json_schema":
        return {"json_object": True} if kind == "json_object" else None
    if kind == "text":
        raise InvalidRequest(field, "has a schema, so its type must be json_schema")
    if not isinstance(schema, dict):
        raise InvalidRequest(field, "needs a JSON schema in json_schema.schema, or in schema")
    return {"json": schema}


def members(value: Any, field: str, *known: str) -> dict[str, Any]:
    """An object of settings, less its nulls. It may have no other keys."""
    if not isinstance(value, dict):
        raise InvalidRequest(field, "must be an object")
    for name in (name for name in value if name not in known and value[name] is not None):
        raise InvalidRequest(f"{field}.{name:.80}", "is not supported")
    return {name: each for name, each in value.items() if each is not None}


def objects(value: Any, field: str) -> list[tuple[str, dict[str, Any]]]:
    """A list of objects, each with its own field's name."""
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value[: MAX_MESSAGES + 1]):
        raise InvalidRequest(field, "must be a list of objects")
    if len(value) > MAX_MESSAGES:
        raise InvalidRequest(field, f"has {len(value)} entries, and the limit is {MAX_MESSAGES}")
    return [(f"{field}.{place}", each) for place, each in enumerate(value)]


def string(value: dict[str, Any], key: str, where: str) -> str:
    if not isinstance(value.get(key), str):
        raise InvalidRequest(f"{where}.{key}", "must be a string")
    return value[key]
