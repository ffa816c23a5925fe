"""The errors that reach users."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum

from pydantic import ValidationError

_OVERFLOW = "This model's maximum context length is"  # OpenAI's words, which LiteLLM and agents look for


class ErrorKind(str, Enum):
    INVALID = "invalid_argument"
    OVERLOADED = "overloaded"
    DEADLINE = "deadline_exceeded"
    CANCELLED = "cancelled"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


class RequestError(Exception):
    """One request failed. Its text starts with the kind, because gRPC streams deliver nothing but text."""

    def __init__(self, kind: ErrorKind, message: str, field: str | None = None) -> None:
        super().__init__(f"{kind.value}: {field}: {message}" if field else f"{kind.value}: {message}")
        self.kind = kind
        self.message = message
        self.field = field

    @property
    def overflows(self) -> bool:
        """Whether a shorter prompt would have been taken."""
        return self.kind is ErrorKind.INVALID and self.message.startswith(_OVERFLOW)

    def renamed(self, names: Mapping[str, str]) -> "RequestError":
        """The same error, under the caller's own name for its field."""
        name = names.get((self.field or "").partition(".")[0])
        return self if name is None else InvalidRequest(name, self.message)


class InvalidRequest(RequestError, ValueError):
    """The caller's mistake, in the named field."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(ErrorKind.INVALID, message, field)


class Aborted(RequestError):
    """By whoever controls the engine. A generation then ends with what it has, and with the reason `abort`."""

    def __init__(self) -> None:
        super().__init__(ErrorKind.CANCELLED, "the request was aborted")


class LoadError(ValueError):
    """A setting or checkpoint that stops the load. The text names the key or file."""


class DeviceLost(LoadError):
    """Only a new process can use the device again."""


def context_overflow(field: str, context: int, problem: str) -> InvalidRequest:
    return InvalidRequest(field, f"{_OVERFLOW} {context} tokens, and the prompt is too long: {problem}")


def cancelled() -> RequestError:
    return RequestError(ErrorKind.CANCELLED, "the request was cancelled")


def shutting_down() -> RequestError:
    return RequestError(ErrorKind.UNAVAILABLE, "the server is shutting down")


def timed_out() -> RequestError:
    return RequestError(ErrorKind.DEADLINE, "the request did not end within its timeout")


@contextmanager
def numbered(index: int, count: int) -> Iterator[None]:
    """Makes the refusal of one of several prompts say which."""
    try:
        yield
    except InvalidRequest as error:
        if count == 1:
            raise
        raise InvalidRequest(str(error.field), f"{error.message} (the prompt at index {index})") from None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, if any is near."""
    return "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(word[:80], list(known), 1, 0.75))


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The field and the cause of a validation error's first complaint."""
    problem = error.errors(include_url=False)[0]
    field = ".".join(str(part)[:80] for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return field, "is not supported"
    if problem["type"] == "missing":
        return field, "is required"
    message = problem["msg"].removeprefix("Value error, ")
    return field, f"{message} (got {problem['input']!r:.80})" if field else message
