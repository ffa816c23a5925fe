"""The vector unit that kernels are compiled for."""

import ctypes
import os
import platform
import sys
from dataclasses import dataclass

from llvmlite import binding

from halimede.protocol.errors import LoadError


@dataclass(frozen=True)
class CpuTarget:
    """Kernels compute on 16 floats at a time on every host, so only the tiles follow its registers, not the sums."""

    name: str
    single_rows: int  # the most rows in a register tile that is 16 columns wide
    double_rows: int  # and in one that is 32 wide
    compact_rows: int  # and in one that also decodes compact weights
    quantized_rows: int  # and in one of quantized weights
    quantized_panels: int  # which is this many times 16 columns wide
    unrolled: int = 1  # rows of depth in one turn of a tall float tile, where a loop's own instructions would slow it
    near_lead: int = 0  # bytes that one or two rows prefetch ahead in long quantized panels; 0 for a whole strip


TARGETS = {
    "avx2": CpuTarget("avx2", 6, 2, 4, 4, 1, unrolled=4, near_lead=1024),
    "avx512": CpuTarget("avx512", 8, 8, 8, 12, 2),
    "neon": CpuTarget("neon", 6, 3, 4, 4, 1),
}

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_features = binding.get_host_cpu_features() if sys.platform == "linux" else {}
AMD = bool(_features.get("sse4a"))  # which no other maker has


def _host() -> str | None:
    if sys.platform != "linux":
        return None
    if platform.machine() == "aarch64":
        return "neon"
    if not all(_features.get(name) for name in ("avx2", "fma", "f16c")):
        return None
    return "avx512" if _features.get("avx512f") and _features.get("avx512bw") else "avx2"


def _dots() -> str:
    if HOST == "neon":
        return "sdot" if ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP else "plain"  # LLVM does not list it
    if TARGET.name == HOST == "avx512":
        return "vnni" if _features.get("avx512vnni") else "avx512"
    return "plain" if TARGET.name == "neon" else "avx2"


def _matrix_unit() -> str:
    """Intel's vectors multiply bfloat16 no faster than float32, and AMD's twice as fast."""
    if not TARGET.name == HOST == "avx512":
        return "none"
    if all(_features.get(name) for name in ("amx-tile", "amx-bf16", "amx-int8")):
        return "amx"
    return "avx512-bf16" if _features.get("avx512bf16") and AMD else "none"


HOST = _host()
"""None where these kernels cannot run."""

_chosen = os.environ.get("HALIMEDE_CPU_TARGET") or HOST or "avx2"
if _chosen not in TARGETS:
    raise LoadError(f"HALIMEDE_CPU_TARGET: {_chosen!r} is not one of {', '.join(TARGETS)}")
TARGET = TARGETS[_chosen]
"""Forcing another host's target keeps its tiles, compiled to this host's instructions."""

DOTS = _dots()
"""The instructions that multiply bytes and add them up. Each gives the same sums."""

MATRIX_UNIT = os.environ.get("HALIMEDE_CPU_MATRIX_UNIT") or _matrix_unit()
"""What multiplies bfloat16. `amx-model` is AMX in software: slow, and for tests."""

_possible = ["none", "amx-model", *["amx"] * (HOST != "neon"), *["avx512-bf16"] * bool(_features.get("avx512bf16"))]
if MATRIX_UNIT not in _possible:
    raise LoadError(f"HALIMEDE_CPU_MATRIX_UNIT: {MATRIX_UNIT!r} is not one of {', '.join(_possible)}")
AMX = MATRIX_UNIT.startswith("amx")

if MATRIX_UNIT in ("amx", "avx512-bf16") or DOTS == "sdot":
    binding.initialize_native_asmparser()  # without it, LLVM ends the process at the first inline instruction
