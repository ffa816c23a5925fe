"""Reads datasets as people save them: JSON lines, a JSON array or a table."""

import csv
import io
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx
from loguru import logger

from halimede.config.text import ENCODING_FLAG, read_text, reading
from halimede.protocol.errors import LoadError

GSM8K_NAME = "GSM8K.jsonl"
GSM8K_URL = "https://raw.githubusercontent.com/openai/grade-school-math/3101c7d/grade_school_math/data/test.jsonl"
SAMPLE = "client/sample_questions.jsonl"

_PROMPT_FIELDS, _CONVERSATIONS = ("question", "prompt"), ("conversations", "conversation", "messages")
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")  # files joined with cat keep their byte-order marks
_JSON_START = re.compile(r'\s*(\[\s*)?(\{\s*["}]|\]\s*$)')
Row = tuple[int, Sequence[tuple[str, Any]]]  # the line where a record starts, and its (name, value) pairs


def find_dataset(path: Path) -> Path:
    """The file, after downloading it if it is a missing GSM8K.jsonl."""
    if path.name == GSM8K_NAME and not path.exists():
        try:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                partial = Path(folder, path.name)
                partial.write_bytes(httpx.get(GSM8K_URL, timeout=20, follow_redirects=True).raise_for_status().content)
                read_records(partial, ["question", "answer"])
                partial.replace(path)
        except (OSError, httpx.HTTPError, LoadError) as error:
            raise LoadError(
                f"{path} is missing and could not be downloaded from {GSM8K_URL} ({error}). "
                f"Copy it here, or use the bundled {SAMPLE}"
            ) from None
    return path


def read_records(path: Path, fields: Sequence[str], encoding: str | None = None) -> list[dict[str, str]]:
    """The given (lower-case) fields of every record. A LoadError names the file, the line and the cause."""
    with reading(path):
        rows = parse_rows(path, read_text(path, encoding, ENCODING_FLAG), fields)
        records = [{name: text.strip() for name, text in pick(row, fields).items()} for row in rows]
    if not records:
        raise LoadError(f"{path}: holds no records")
    return records


def read_prompts(path: Path, encoding: str | None = None) -> list[str]:
    """Each record's `question` or `prompt`, or the first thing that the user says in its conversation."""
    with reading(path):
        text = read_text(path, encoding, ENCODING_FLAG)
        head = "\n".join(text.split("\n", _TITLE_LINES)[:_TITLE_LINES])
        column = next((name for name in _PROMPT_FIELDS if _names_column(head, name)), _PROMPT_FIELDS[0])
        found = [_prompt(row) for row in parse_rows(path, text, [column])]
    if not (prompts := [prompt for prompt in found if prompt]):
        raise LoadError(f"{path}: holds no records" + " in which a user speaks" * bool(found))
    if len(prompts) < len(found):
        logger.info("In {} conversations of {} no user speaks, so they are left out", len(found) - len(prompts), path)
    return prompts


def _names_column(text: str, name: str) -> bool:
    return bool(re.search(rf'(?im)(^|[{_DELIMITERS}]) *"?{name}"? *($|[{_DELIMITERS}])', text))


def _prompt(row: Row) -> str | None:
    line, record = row[0], {name.strip().lower(): value for name, value in row[1]}
    field = next((name for name in (*_PROMPT_FIELDS, *_CONVERSATIONS) if name in record), _PROMPT_FIELDS[0])
    if field in _PROMPT_FIELDS:
        return pick(row, [field])[field].strip()
    if not isinstance(record[field], list) or not all(isinstance(turn, tuple) for turn in record[field]):
        raise ValueError(f'line {line}: "{field}" must be a list of turns')
    for turn in map(dict, record[field]):
        key = "value" if "value" in turn else "content"
        if turn.get("from", turn.get("role")) in ("human", "user") and str(turn.get(key)).strip():
            return pick((line, list(turn.items())), [key])[key].strip()
    return None


def parse_rows(path: Path, text: str, fields: Sequence[str], headerless: bool = False) -> Iterator[Row]:
    """Every record as it stands. With `headerless`, a table may have just the fields, in order. Raises ValueError."""
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text)
    return _json_rows(text) if is_json else _table_rows(text, fields, headerless)


def _json_rows(text: str) -> Iterator[Row]:
    """Objects one after another, on one line each or spread out, and inside an array or not."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str)
    position, line, counted, in_array = 0, 1, 0, False
    while (gap := _BETWEEN_VALUES.match(text, position)) and (position := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if text[position] == "[]"[in_array]:
            position, in_array = position + 1, not in_array
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"line {line}: not valid JSON: {error}") from None
        if not isinstance(value, tuple):
            raise ValueError(f"line {line}: expected a JSON object")
        yield line, value
    if in_array:
        raise ValueError(f"line {line}: the array is never closed, so the file may be cut short")


def _table_rows(text: str, fields: Sequence[str], headerless: bool) -> Iterator[Row]:
    """The rows below the first line that names all the fields, which also shows the delimiter."""
    lines = io.StringIO(text).readlines()
    for above, candidate in enumerate(lines[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            header = next(csv.reader([candidate[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if set(fields) <= {name.strip().lower() for name in header}:
                yield from _rows_below(header, lines[above + 1 :], delimiter, above + 2)
                return
    if headerless:
        delimiter = max(_DELIMITERS, key=lambda each: _rows_of_width(len(fields), lines[:100], each))
        yield from _below_title(_rows_below(list(fields), lines, delimiter, 1), len(fields))
    elif text.strip():
        raise ValueError(f"line 1: expected JSON, or a table whose header has {', '.join(fields)}")


def _below_title(rows: Iterator[Row], width: int) -> Iterator[Row]:
    """With no header, a title is known by filling at most half of the columns, in one of the first rows."""
    for row in rows:
        line, pairs = row
        if line > _TITLE_LINES or 2 * sum(bool(value.strip()) for _, value in pairs) > width:
            yield row
            break
        logger.info("Line {} is taken for a title: {!r:.60}", line, pairs[0][1])
    yield from rows


def _rows_of_width(width: int, lines: list[str], delimiter: str) -> int:
    return sum(text.count(delimiter) >= width - 1 for text in (re.sub('"[^"]*"', "", "".join(lines)).split("\n")))


def _rows_below(header: list[str], lines: list[str], delimiter: str, first: int) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"line {line}: has more cells than the header; quote text that holds {delimiter!r}")
            if any(cell.strip() for cell in cells) and cells not in (header, ["```"]):  # a fence ends a pasted table
                yield line, list(zip(header, cells, strict=False))
            line = first + reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {line}: not a valid table row: {error}") from None


def pick(row: Row, fields: Sequence[str]) -> dict[str, str]:
    """The row's text for each field, with its spaces. Raises ValueError."""
    line, pairs = row
    record = {}
    for field in fields:
        values = [value for name, value in pairs if name.strip().lower() == field]
        if len(values) != 1:
            raise ValueError(f'line {line}: "{field}" is {"given twice" if values else "missing"}')
        if not isinstance(values[0], str) or not values[0].strip():
            raise ValueError(f'line {line}: "{field}" must be text that is not empty')
        if re.search("[\ud800-\udfff]", values[0]):
            raise ValueError(f'line {line}: "{field}" holds half of a surrogate pair')
        record[field] = values[0]
    return record
