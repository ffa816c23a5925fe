"""A batch's output file: what an earlier run left in it, and writing it so that nothing is lost."""

import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from halimede.config.text import reading
from halimede.serving.batch.lines import ID_PREFIX, Line, Result, split_id

_OPENING = f'{{"id": "{ID_PREFIX}'.encode()  # of each line that is written here
_REPLACE = "--overwrite replaces it"


def read_results(path: Path, lines: list[Line], model_changed_at: float) -> dict[str, Result]:
    """The answers that an earlier run left, by their line's id. Requests that failed are tried again.

    Raises LoadError if the file holds anything else. Version 0.2 noted no checkpoint, so its answers count only if
    they are younger than `model_changed_at`.
    """
    if not path.exists():
        return {}
    by_id = {each: line for line in lines for each in (line.id, *line.ids_in_0_2)}
    results = {}
    with reading(path):
        texts = path.read_bytes().split(b"\n")
        for number, text in enumerate(texts, 1):
            result = _parsed(text)
            cut_short = number == len(texts) and text[: len(_OPENING)] == _OPENING[: len(text)] and not _is_json(text)
            if cut_short or not text.strip() or (result and result["error"] is not None):
                continue
            if result is None:
                raise ValueError(f"line {number} is no result of run-batch; {_REPLACE}")
            if (line := by_id.get(result["id"])) is None:
                raise ValueError(f"line {number} {_mismatch(result['id'], lines)}; {_REPLACE}")
            if result["id"] in line.ids_in_0_2 and _created(result) + 1 < model_changed_at:
                raise ValueError(
                    f"line {number} is from version 0.2, which noted no checkpoint, and the model's files may be "
                    f"newer. If they hold the same model, --same-model goes on; else {_REPLACE}"
                )
            results[line.id] = result
    return results


def write_results(path: Path, lines: list[Line], results: dict[str, Result]) -> None:
    """In the order of the requests. The file keeps its links, its owner and its mode."""
    data = "".join(as_text(results[line.id]) for line in lines if line.id in results).encode()
    with reading(path):
        path.open("ab").close()
        target = path.resolve()
        if target.read_bytes() != data and not _replace(target, data):
            target.write_bytes(data)


def as_text(result: Result) -> str:
    return json.dumps(result) + "\n"


def _replace(target: Path, data: bytes) -> bool:
    """So that the file is whole at every moment. False if a new file cannot take its place in every respect."""
    status = target.stat()
    if status.st_nlink > 1 or not os.access(target.parent, os.W_OK):
        return False
    with tempfile.TemporaryDirectory(prefix=f".{target.name:.200}.", dir=target.parent) as folder:
        new = Path(folder, "new")
        with new.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        try:
            os.chown(new, status.st_uid, status.st_gid)
            shutil.copystat(target, new)
            os.utime(new)
            new.replace(target)
        except OSError:  # another user's, or a file that is mounted into a container
            return False
    return True


def _is_json(text: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False


def _parsed(text: bytes) -> Result | None:
    """None unless run-batch wrote it. OpenAI's results look alike, but have a request id of their own."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        result = json.loads(text)
        own = result["response"]["request_id"]
        if re.fullmatch("[0-9a-f]+", own) and result["id"] == ID_PREFIX + own and "error" in result:
            return result
    return None


def _mismatch(result_id: str, lines: list[Line]) -> str:
    if (found := split_id(result_id)) is None:
        return "is from version 0.2, and goes on only with exactly the same requests and flags"
    wanted = next((parts for line in lines if (parts := split_id(line.id)) and parts.request == found.request), None)
    if wanted is None:
        return "answers a request that the input does not have"
    if wanted.model != found.model:
        return "was answered by another model: its weights, adapter, tokenizer or template differ"
    return "was answered under other settings, of those that change answers"


def _created(result: Result) -> float:
    body: Any = result["response"].get("body")
    created = body.get("created", body.get("created_at")) if isinstance(body, dict) else None
    return created if isinstance(created, int | float) else 0
