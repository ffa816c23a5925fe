"""Compiles kernels on first use, for the formats that they are given, and keeps the code on disk."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import torch
from loguru import logger
from numba import types

from halimede.kernels.cpu.simd import Pointer
from halimede.kernels.cpu.target import TARGET
from halimede.kernels.interface import GROUP
from halimede.kernels.sampling import HUGE, NONE_ALLOWED, NOT_FINITE, WATERMARK_BIAS
from halimede.protocol.params import MAX_LOGPROBS

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_CONSTANTS = (GROUP, HUGE, NONE_ALLOWED, NOT_FINITE, WATERMARK_BIAS, MAX_LOGPROBS)  # compiled in from elsewhere
_lock = threading.Lock()


Argument = torch.Tensor | int | float


def native(function: F) -> F:
    """A function that kernels call."""
    return cast(F, numba.njit(**_UNWRAPPED, **_OPTIONS)(function))


def type_of(argument: Argument) -> types.Type:
    if isinstance(argument, torch.Tensor):
        return Pointer(str(argument.dtype).removeprefix("torch."))
    return types.float64 if isinstance(argument, float) else types.int64


@cache
def compiled(function: Callable[..., None], *kinds: types.Type) -> Any:
    """`function` as a C function. It has an `address`, and `ctypes` calls it without the GIL."""
    folder, settings = _cache_folder(), cast(Any, numba.config)
    with _lock:
        shared = settings.CACHE_DIR
        if folder:  # one for each signature: processes that save two at once can give both the same file
            settings.CACHE_DIR = str(folder / hashlib.sha256(str(kinds).encode()).hexdigest()[:12])
        try:
            return numba.cfunc(types.none(*kinds), cache=bool(folder), **_OPTIONS)(function)
        finally:
            settings.CACHE_DIR = shared


@cache
def _cache_folder() -> Path | None:
    """Numba notices changes to a kernel's own file only, so the folder is named after all that kernels are made of."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources) + str(_CONSTANTS).encode()).hexdigest()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("HALIMEDE_CACHE") or f"{home}/halimede") / "kernels" / f"{TARGET.name}-{digest[:16]}"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    logger.warning("Kernels are compiled at every start, since {} is not writable; set HALIMEDE_CACHE", folder)
    return None
