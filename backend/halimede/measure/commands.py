"""What the client scripts and `halimede bench` share on the command line."""

import argparse
import io
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from halimede.measure.report import printable
from halimede.protocol.errors import LoadError, RequestError

_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".eps", ".ps")


def number(kind: type, least: float = 0, *, inclusive: bool = False) -> Callable[[str], Any]:
    """An argument type: a finite number above `least`."""

    def convert(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or value < least or (value == least and not inclusive):
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"expected {noun} {'from' if inclusive else 'above'} {least}: {text!r}")
        return value

    return convert


def output_file(text: str) -> Path:
    """An argument type: a file to write, checked now and not after a long run."""
    path = Path(text).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write the file {text!r}")
    return path


def plot_file(text: str) -> Path:
    """An argument type: a picture to write."""
    path = output_file(text)
    if path.suffix.lower() not in _PICTURES:
        raise argparse.ArgumentTypeError(f"expected a name that ends in one of {', '.join(_PICTURES)}: {text!r}")
    return path


def add_server_flags(parser: argparse.ArgumentParser, url_help: str = "") -> None:
    parser.add_argument("--url", help=f"Triton's gRPC host:port{url_help} (default: localhost:8001, then 8111)")
    parser.add_argument("--name", help="the model's name on the server (default: ask the server)")
    parser.add_argument("--model_path", help="a folder or hub name with the tokenizer (default: use the server's)")


def run_script(main: Callable[[], int]) -> NoReturn:
    """Exit with main's status, and with one line in place of a traceback for errors that are meant for users."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal's encoding may lack the model's characters
    try:
        sys.exit(main())
    except (LoadError, RequestError, OSError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
