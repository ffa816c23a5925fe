"""Compiles kernels on first use, for the formats that they are given, and keeps the code on disk."""

import contextlib
import hashlib
import os
import shutil
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
import torch
from loguru import logger
from numba import types
from numba.extending import overload

from halimede.config.caches import cache_home, code_digest
from halimede.config.progress import Progress
from halimede.kernels.cpu.runtime.simd import Pointer
from halimede.kernels.cpu.runtime.target import DOTS, MATRIX_UNIT, TARGET
from halimede.kernels.weights.formats import Format, dtype_name

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_lock = threading.Lock()


class Formatted(NamedTuple):
    """Packed weights as an argument. A kernel is compiled for each format."""

    data: torch.Tensor
    format: Format


Argument = torch.Tensor | Formatted | int | float


def native(function: F) -> F:
    """A function that kernels call."""
    return cast(F, numba.njit(**_UNWRAPPED, **_OPTIONS)(function))


def by_kind(**functions: Callable[..., None]) -> Callable[..., None]:
    """A function that kernels call. The kind of its first pointer chooses one of these, and no other is compiled."""

    def either(*arguments: object) -> None:
        raise NotImplementedError

    @overload(either, jit_options=cast(Any, _OPTIONS), strict=False)
    def choose(*kinds: Any) -> Any:
        first = kinds[0] if isinstance(kinds[0], Pointer) else kinds[0][0]  # Numba may hand them over as one tuple
        chosen = functions[first.kind]
        return lambda *kinds: chosen(*kinds)

    return either


def type_of(argument: Argument) -> types.Type:
    if isinstance(argument, Formatted):
        return Pointer("uint8", argument.format)
    if isinstance(argument, torch.Tensor):
        return Pointer(dtype_name(argument.dtype))
    return types.float64 if isinstance(argument, float) else types.int64


@cache
def compiled(function: Callable[..., None], *kinds: types.Type) -> Any:
    """`function` as a C function. It has an `address`, and `ctypes` calls it without the GIL."""
    with _lock:
        if folder := _cache_folder():
            # A folder for each signature: processes that save two at once can give both the same file.
            name = f"{function.__module__}.{function.__name__}{kinds}"
            entry = folder / hashlib.sha256(name.encode()).hexdigest()[:16]
            try:
                return _through_cache(function, kinds, entry)
            except Exception as error:  # a full disk, or another process; a fault in the kernel is raised again below
                logger.debug("The kernel cache could not be used for {}: {!r}", function.__name__, error)
                shutil.rmtree(entry, ignore_errors=True)
        return numba.cfunc(types.none(*kinds), **_OPTIONS)(function)


def _through_cache(function: Callable[..., None], kinds: tuple[types.Type, ...], entry: Path) -> Any:
    """Numba would run damaged machine code, so an entry counts only if it matches its seal."""
    seal, settings = entry / "sha256", cast(Any, numba.config)
    if seal.exists() and seal.read_bytes() != _digest(entry):
        logger.warning("The cached kernel in {} is damaged, and is compiled again", entry)
        seal.unlink()
    if not seal.exists():
        shutil.rmtree(entry, ignore_errors=True)
    shared, settings.CACHE_DIR = settings.CACHE_DIR, str(entry)
    if not seal.exists():
        _compilations().advance()
    try:
        code = numba.cfunc(types.none(*kinds), cache=True, **_OPTIONS)(function)
    finally:
        settings.CACHE_DIR = shared
    if not code.cache_hits:
        seal.write_bytes(_digest(entry))
    return code


@cache
def _compilations() -> Progress:
    logger.info("Compiling the kernels for this processor and model. Later starts take them from the cache")
    return Progress("Compiling", None, "kernels so far")


def _digest(entry: Path) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(entry.glob("*/*.nb[ic]")))).digest()


@cache
def _cache_folder() -> Path | None:
    """Numba notices changes to a kernel's own file only, so the folder is named after all that kernels are made of."""
    digest = code_digest("kernels").hex()
    folder = cache_home() / "kernels" / f"{TARGET.name}-{DOTS}-{MATRIX_UNIT}-{digest[:16]}"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    logger.warning("Kernels are compiled at every start, since {} is not writable; set HALIMEDE_CACHE", folder)
    return None
