"""Takes the fields out of a request's body, so that what is left can be refused."""

from typing import Any

from halimede.protocol.errors import InvalidRequest
from halimede.protocol.params import MAX_KEYS

CHAT_FIELDS = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")
_LABELS = ("metadata", "prompt_cache_key", "request_id", "safety_identifier", "user")  # they ask for nothing
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
}


def meant(body: dict[str, Any]) -> dict[str, Any]:
    """The fields that ask for something. The model's name has been checked already."""
    if len(body) > MAX_KEYS:
        raise InvalidRequest("body", f"has {len(body)} fields, and the limit is {MAX_KEYS}")
    return {
        name: value
        for name, value in body.items()
        if value is not None and name != "model" and name not in _LABELS and value not in _IDLE_VALUES.get(name, ())
    }


def taken(body: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: body.pop(name) for name in names if name in body}
