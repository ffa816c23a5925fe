"""A batch's requests, each with the id that its result will have."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from halimede.config.text import ENCODING_FLAG, read_text, reading
from halimede.protocol import validation
from halimede.protocol.errors import InvalidRequest
from halimede.serving.batch.origin import Provenance
from halimede.serving.dialects.routes import BY_PATH

Result = dict[str, Any]

ID_PREFIX = "batch_req_"


class IdParts(NamedTuple):
    """An id is made of digests of all that an answer depends on: of 16, 8 and 24 digits."""

    model: str
    settings: str
    request: str


def split_id(result_id: str) -> IdParts | None:
    """None for one of version 0.2, which is a single digest."""
    digits = result_id.removeprefix(ID_PREFIX)
    return IdParts(digits[:16], digits[16:24], digits[24:]) if len(digits) == 48 else None


@dataclass
class Line:
    text: str
    id: str = ""
    ids_in_0_2: tuple[str, ...] = ()
    custom_id: str | None = None
    url: str = ""
    body: Any = None
    problem: str | None = None

    def identify(self, origin: Provenance) -> None:
        request = f"{self.problem}{self.text}"
        model = origin.model_for(None if self.problem else self.body.get("model"))
        self.id = ID_PREFIX + model[:16] + origin.settings[:8] + hashlib.sha256(request.encode()).hexdigest()[:24]
        digests = (hashlib.sha256(f"{settings}{request}".encode()).hexdigest() for settings in origin.settings_in_0_2)
        self.ids_in_0_2 = tuple(ID_PREFIX + digest[:32] for digest in digests)

    def result(self, status: int, body: Any, error: Any) -> Result:
        response = {"status_code": status, "request_id": self.id.removeprefix(ID_PREFIX), "body": body}
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}


def read_lines(path: Path, encoding: str | None) -> list[Line]:
    """A line that is wrong has a `problem`. If all do, the file is refused."""
    lines: list[Line] = []
    seen: dict[str, int] = {}
    with reading(path):
        for number, text in enumerate(read_text(path, encoding, ENCODING_FLAG).split("\n"), 1):
            if text := text.strip().lstrip("\ufeff").rstrip("\x1a"):  # files joined with cat keep their marks
                lines.append(line := Line(text))
                try:
                    _read_line(line, text)
                    if (first := seen.setdefault(str(line.custom_id), number)) != number:
                        raise InvalidRequest("custom_id", f"is that of line {first} too")
                except InvalidRequest as error:
                    line.problem = f"line {number}: {error.field}: {error.message}"
        if all(line.problem for line in lines):
            raise ValueError(f"{lines[0].problem}; no line is a request" if lines else "holds no requests")
    return lines


def _read_line(line: Line, text: str) -> None:
    given = validation.read_object(text, "the request")
    if not isinstance(given.get("custom_id"), str):
        raise InvalidRequest("custom_id", "must be a string")
    line.custom_id, line.url, line.body = given["custom_id"], str(given.get("url")), given.get("body")
    for name in given.keys() - {"custom_id", "method", "url", "body"}:
        raise InvalidRequest(name[:80], "is not supported")
    if str(given.get("method", "POST")).upper() != "POST":
        raise InvalidRequest("method", "must be POST")
    if line.url not in BY_PATH:
        raise InvalidRequest("url", f"must be a route such as /v1/chat/completions (got {line.url!r:.80})")
    if not isinstance(line.body, dict):
        raise InvalidRequest("body", "must be an object")
    if line.body.get("stream"):
        raise InvalidRequest("body.stream", "must be false in a batch")
