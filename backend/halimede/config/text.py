"""Decodes the text files that people save, and gives their errors one shape: file, line, cause."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes
from loguru import logger

from halimede.protocol.errors import LoadError

# Of two that fit a file equally well, the earlier is taken.
_UNICODE = ["utf_8", "utf_16", "utf_32"]
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_ENCODINGS = [*_UNICODE, "cp1252", "gb18030", "cp949", "big5", "cp932", "cp1251", *_UNMARKED]
_KOREAN = "[\uac00-\ud7a3]( [\uac00-\ud7a3]|[요다까])"  # a space between words, or a sentence's ending
_HANJA = "[\u4e00-\u9fff\uf900-\ufaff]"
_MOST_NONSENSE = 0.5  # by charset-normalizer's measure


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the errors of reading a file into a LoadError that names it."""
    try:
        yield
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror or error}") from None
    except ValueError as error:
        raise LoadError(f"{path}: {error}") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file, without its byte-order mark and with plain line ends. Raises OSError and ValueError."""
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b")):
        raise ValueError("is a workbook, Parquet or compressed file; save it as text, such as JSON lines or CSV")
    if encoding is None:
        readings = from_bytes(data, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
        unusual, nonsense, place = min(map(_doubt, readings), default=(2, math.inf, 0))
        if unusual == 2 and nonsense > _MOST_NONSENSE:
            raise ValueError("its encoding cannot be told; save it as UTF-8")
        if not (encoding := _ENCODINGS[place]).startswith("utf"):
            logger.warning("{} is not Unicode, and is read as {}. If that is wrong, save it as UTF-8", path, encoding)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: is not {encoding}") from None
    return re.sub(r"\r+\n?", "\n", text.removeprefix("\ufeff"))


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, in any encoding that `read_text` knows."""
    try:
        value = json.loads(read_text(path))
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path}: expected a JSON object")
    return value


def _doubt(reading: CharsetMatch) -> tuple[int, float, int]:
    """Orders the library's readings. Alone it takes most short GBK files for Korean or Big5, and MindIE's users have
    many. So Unicode comes first, and then a reading that is everyday Chinese or Korean."""
    place = min(_ENCODINGS.index(name) for name in reading.could_be_from_charset if name in _ENCODINGS)
    encoding, text = _ENCODINGS[place], str(reading)
    if (encoding in _UNICODE and "\0" not in text) or (encoding == "utf_8" and not text.isascii()):
        return 0, reading.chaos, place
    wide = re.sub("[\0-\x7f]+", "", text)
    chinese = encoding == "gb18030" and len(wide.encode("gb2312", "ignore")) > 1.6 * len(wide)
    korean = encoding == "cp949" and re.search(_KOREAN, text) and not re.search(_HANJA, wide)
    return 1 if chinese or korean else 2, reading.chaos, place
