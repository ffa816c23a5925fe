"""OpenAI's batch files: a request on each line in, and a result on each line out. An interrupted run resumes."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from halimede.config.text import read_text, reading
from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.serving.dialects.routes import BY_PATH

Result = dict[str, Any]


@dataclass
class Line:
    id: str  # of its text and the engine's settings, so a result is reused only for the same request
    custom_id: str | None = None
    url: str = ""
    body: Any = None
    problem: str | None = None

    def result(self, status: int, body: Any, error: Any) -> Result:
        response = {"status_code": status, "request_id": self.id.removeprefix("batch_req_"), "body": body}
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}


def read_lines(path: Path, settings: str, encoding: str | None) -> list[Line]:
    """A line that is wrong has a `problem`. If all do, the file is refused."""
    lines: list[Line] = []
    seen: dict[str, int] = {}
    with reading(path):
        for number, text in enumerate(read_text(path, encoding).split("\n"), 1):
            if text := text.strip().lstrip("\ufeff").rstrip("\x1a"):  # files joined with cat keep their marks
                lines.append(line := Line(""))
                try:
                    _read_line(line, text)
                    if (first := seen.setdefault(str(line.custom_id), number)) != number:
                        raise InvalidRequest("custom_id", f"is that of line {first} too")
                except InvalidRequest as error:
                    line.problem = f"line {number}: {error.field}: {error.message}"
                line.id = "batch_req_" + hashlib.sha256(f"{settings}{line.problem}{text}".encode()).hexdigest()[:32]
        if all(line.problem for line in lines):
            raise ValueError(f"{lines[0].problem}; no line is a request" if lines else "holds no requests")
    return lines


def _read_line(line: Line, text: str) -> None:
    given = schema.read_object(text, "the request")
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


def read_results(path: Path, lines: list[Line]) -> dict[str, Result]:
    """The answers that an earlier run left, by id. Requests that failed are tried again."""
    if not path.exists():
        return {}
    wanted, results = {line.id for line in lines}, {}
    with reading(path):
        *whole, _ = path.read_bytes().split(b"\n")  # a last line without its end was cut short
        for number, text in enumerate(whole, 1):
            try:
                result = json.loads(text)
                answered, known = result["error"] is None, result["id"] in wanted
            except (ValueError, TypeError, KeyError):
                answered, known = bool(text.strip()), False
            if answered and not known:
                raise ValueError(f"line {number} is no result of these requests and settings; --overwrite replaces it")
            if answered:
                results[result["id"]] = result
    return results


def write_results(path: Path, lines: list[Line], results: dict[str, Result]) -> None:
    """In the order of the requests. The file is whole at every moment."""
    partial = path.with_name(f".{path.name}.part")
    try:
        partial.write_text("".join(_text(results[line.id]) for line in lines if line.id in results), encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror}") from None


async def run_lines(
    app: Any, lines: list[Line], results: dict[str, Result], path: Path, streams: int, on_end: Callable[[], object]
) -> None:
    """Sends each line that has no result to the gateway's `app`, and adds its result to the file at once."""

    async def work(waiting: Iterator[Line]) -> None:
        for line in waiting:
            results[line.id] = await _answer(client, line)
            output.write(_text(results[line.id]))
            output.flush()
            on_end()

    waiting = iter([line for line in lines if line.id not in results])
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://batch", trust_env=False
    ) as client:
        with path.open("a", encoding="utf-8") as output:
            await asyncio.gather(*(work(waiting) for _ in range(streams)))


async def _answer(client: httpx.AsyncClient, line: Line) -> Result:
    if line.problem:
        return line.result(
            400, None, {"message": line.problem, "type": "invalid_request_error", "code": "invalid_line"}
        )
    for _ in range(600):  # requests with many choices can fill the queue for a while
        response = await client.post(line.url, content=json.dumps(line.body))
        if response.status_code != 429:
            break
        await asyncio.sleep(1)
    body = response.json()
    return line.result(response.status_code, *((body, None) if response.is_success else (None, body["error"])))


def _text(result: Result) -> str:
    return json.dumps(result) + "\n"
