"""Decodes the text files that people save, and gives their errors one shape: file, line, cause."""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from halimede.protocol.errors import LoadError

ENCODING_FLAG = "--encoding"
ENCODING_PARAMETER = "the parameter `encoding` in config.pbtxt"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the errors of reading a file into a LoadError that names it."""
    try:
        yield
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror or error}") from None
    except ValueError as error:
        raise LoadError(f"{path}: {error}") from None


@contextmanager
def parsing_yaml(secret: bool = False) -> Iterator[None]:
    """Turns the parser's errors into a ValueError with the line. Its own words may quote a file that is `secret`."""
    try:
        yield
    except (yaml.YAMLError, RecursionError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        problem = "not valid YAML" if secret else f"not valid YAML: {cause}"
        raise ValueError(f"line {mark.line + 1}: {problem}" if mark else problem) from None


def read_text(path: Path, encoding: str | None = None, option: str | None = None) -> str:
    """The file, without its byte-order mark and with plain line ends. Raises OSError and ValueError.

    Without an `encoding` it must be Unicode. `option` is how a user gives one, if there is a way.
    """
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b")):
        raise ValueError("is a workbook, Parquet or compressed file; save it as text, such as JSON lines or CSV")
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding or error.encoding, "replace").count("\n") + 1
        problem = f"line {line}: the byte 0x{error.object[error.start]:02x} is not {encoding or error.encoding}"
        advice = f", or name its encoding with {option}, such as cp1252 or gbk" if option else ""
        raise ValueError(problem if encoding else f"{problem}; save the file as UTF-8{advice}") from None
    return re.sub(r"\r+\n?", "\n", text.removeprefix("\ufeff"))


def read_json(path: Path, encoding: str | None = None, option: str | None = None) -> dict[str, Any]:
    """The JSON object in a file. The arguments are those of `read_text`."""
    with reading(path):
        text = read_text(path, encoding, option)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path}: expected a JSON object")
    return value


def text_encoding(name: str) -> str:
    """An argument type."""
    try:
        b"a".decode(name, "ignore")
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r:.80} is not a text encoding, such as gbk or cp949") from None
    return name


def add_encoding_flag(add: Callable[..., object], files: str = "the data files") -> None:
    add(ENCODING_FLAG, type=text_encoding, metavar="NAME", help=f"of {files}, such as gbk (default: Unicode)")


def json_or_text(value: Any) -> Any:
    """What a flag's JSON stands for. Anything else stays as it is."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value
