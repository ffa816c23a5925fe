"""Reads what comes from outside into JSON values and models, with errors that name the field."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ValidationError, validate_call
from pydantic_core import from_json

from halimede.protocol.errors import InvalidRequest, LoadError, first_problem
from halimede.protocol.schema import MAX_JSON_BYTES

Model = TypeVar("Model", bound=BaseModel)
Method = TypeVar("Method", bound=Callable[..., Any])


@contextmanager
def validating(source: Path | str = "", setting: str = "") -> Iterator[None]:
    """Turns pydantic's error into a LoadError. The values are from `source`, or are the keys of `setting`."""
    try:
        yield
    except ValidationError as error:
        field, cause = first_problem(error)
        key = ".".join(filter(None, (setting, field)))
        raise LoadError(": ".join(filter(None, (str(source), key, cause)))) from None


def validate(model: type[Model], values: Any) -> Model:
    """`values` as a model, or an InvalidRequest that names the field."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        cause = error.errors(include_url=False)[0].get("ctx", {}).get("error")
        if isinstance(cause, InvalidRequest):
            raise cause from None
        field, message = first_problem(error)
        # A union's branch, such as "list[int]" or "str", is part of pydantic's path but not of the caller's JSON.
        path = [part for part in field.split(".") if "[" not in part and part not in ("str", "int", "bool")]
        raise InvalidRequest(".".join(path) or "request", message) from None


def checked(method: Method) -> Method:
    """Has a method's arguments validated by their annotations. A wrong one raises InvalidRequest."""
    names, validated = list(inspect.signature(method).parameters), validate_call(method)

    @functools.wraps(method)
    def call(self: Any, /, *arguments: Any, **named: Any) -> Any:
        if unknown := sorted(named.keys() - names[1:]):
            raise InvalidRequest(unknown[0][:80], "is not supported")
        try:
            return validated(self, **dict(zip(names[1:], arguments, strict=False)), **named)
        except ValidationError as error:
            raise InvalidRequest(*first_problem(error)) from None

    return cast(Method, call)


def read_object(data: bytes | str, field: str) -> dict[str, Any]:
    """A JSON object. The parser bounds nesting and refuses lone surrogates, which nothing later could encode."""
    if len(data) > MAX_JSON_BYTES:
        raise InvalidRequest(field, f"is {len(data)} bytes long, and the limit is {MAX_JSON_BYTES}")
    try:
        values = from_json(data.removeprefix(b"\xef\xbb\xbf") if isinstance(data, bytes) else data)
    except ValueError as error:
        raise InvalidRequest(field, f"is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise InvalidRequest(field, "must be a JSON object")
    return values


def read_arguments(text: str) -> dict[str, Any]:
    """A call's arguments, whatever a model made of them: of those that were cut off, what had been written."""
    try:
        values = from_json(text or "{}", allow_partial="trailing-strings", allow_inf_nan=False)
    except (ValueError, TypeError):
        values = None
    return values if isinstance(values, dict) else {"_unparsed": text}
