"""A cache is never a reason not to start."""

import os
import subprocess
import sys

import pytest

ADD = """
import torch
from halimede.kernels.cpu import rowwise
from halimede.kernels.cpu.runtime.compiler import compiled, type_of
x, out = torch.arange(16.0), torch.zeros(16)
arguments = (0, 1, 0, x, out, x, x, 16)
code = compiled(rowwise.add, *map(type_of, arguments))
import ctypes
ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 8)(code.address)(*(a if type(a) is int else a.data_ptr() for a in arguments))
print(int(out.sum()), code.cache_hits)
"""


def run(cache):
    done = subprocess.run(
        [sys.executable, "-c", ADD], env=os.environ | {"HALIMEDE_CACHE": str(cache)}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return tuple(map(int, done.stdout.split()))


def flip_machine_code(data):
    at = data.index(b"\x7fELF") + 64
    return data[:at] + bytes(byte ^ 0xFF for byte in data[at : at + 64]) + data[at + 64 :]


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [pytest.param("*.nbi", lambda data: data[:5], marks=pytest.mark.long), ("*.nbc", flip_machine_code)],
)
def test_a_damaged_kernel_is_compiled_again_and_then_cached(tmp_path, pattern, damage):
    assert run(tmp_path) == (240, 0)
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    assert [run(tmp_path), run(tmp_path)] == [(240, 0), (240, 1)]
