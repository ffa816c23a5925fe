"""Compiles kernels on first use, for the formats that they are given, and keeps the code on disk."""

import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
import torch
from numba import types

from halimede.kernels.cpu.simd import Pointer
from halimede.kernels.cpu.target import TARGET

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_lock = threading.Lock()


class Paired(NamedTuple):
    """bfloat16 weights in the interleaved order."""

    tensor: torch.Tensor


Argument = torch.Tensor | Paired | int | float


def native(function: F) -> F:
    """A function that kernels call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def type_of(argument: Argument) -> types.Type:
    if isinstance(argument, Paired):
        return Pointer("paired")
    if isinstance(argument, torch.Tensor):
        return Pointer(str(argument.dtype).removeprefix("torch."))
    return types.float64 if isinstance(argument, float) else types.int64


@cache
def compiled(function: Callable[..., None], *kinds: types.Type) -> Any:
    """`function` as a C function. It has an `address`, and `ctypes` calls it without the GIL."""
    with _lock:
        shared, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_cache_folder())  # type: ignore[attr-defined]
        try:
            return numba.cfunc(types.none(*kinds), cache=True, **_OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = shared  # type: ignore[attr-defined]


@cache
def _cache_folder() -> Path:
    """Numba notices changes to a kernel's own file only, so the folder is named after all of them."""
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "halimede"
    return Path(os.environ.get("HALIMEDE_CACHE") or home) / "kernels" / f"{TARGET.name}-{digest.hexdigest()[:16]}"
