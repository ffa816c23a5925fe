"""Sends a batch's requests through the gateway's routes."""

import asyncio
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx

from halimede.serving.batch.lines import Line, Result
from halimede.serving.batch.results import as_text


async def run_lines(
    app: Any, lines: list[Line], results: dict[str, Result], path: Path, streams: int, on_end: Callable[[], object]
) -> None:
    """Sends each line that has no result to the gateway's `app`, and adds its result to the file at once."""

    async def work(waiting: Iterator[Line]) -> None:
        for line in waiting:
            results[line.id] = await _answer(client, line)
            output.write(as_text(results[line.id]))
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
