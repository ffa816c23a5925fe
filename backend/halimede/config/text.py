"""Decodes the text files that people save, and gives their errors one shape: file, line, cause."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halimede.protocol.errors import LoadError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the errors of reading a file into a LoadError that names it."""
    try:
        yield
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror or error}") from None
    except ValueError as error:
        raise LoadError(f"{path}: {error}") from None


def decode(data: bytes) -> str:
    """UTF-8, UTF-16, UTF-32 or GBK, without its byte-order mark and with plain line ends. Raises ValueError."""
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b")):
        raise ValueError("is a workbook, Parquet or compressed file; save it as text, such as JSON lines or CSV")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # Western code pages often pass as GBK too, but then give rare characters instead of everyday ones.
        text = data.decode("gb18030", "replace")
        wide = [character for character in text if not character.isascii()]
        everyday = len("".join(wide).encode("gb2312", "ignore")) // 2
        if "\ufffd" in wide or everyday <= 0.8 * len(wide):
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(f"line {line}: is neither Unicode nor GBK; save the file as UTF-8") from None
    return re.sub(r"\r+\n?", "\n", text.removeprefix("\ufeff"))
