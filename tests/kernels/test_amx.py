"""AMX on any host: the kernels on its software model, and a start that falls back if the tiles cannot be used."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from halimede.kernels.cpu import matrix_unit
from halimede.kernels.cpu.runtime.target import HOST, MATRIX_UNIT
from halimede.protocol.errors import LoadError
from tests.runner.driver import open_runner


def python(unit, *words):
    environment = os.environ | {"HALIMEDE_CPU_MATRIX_UNIT": unit}
    return subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_the_kernels_are_right_on_the_model(marks):
    ended = python("amx-model", "-m", "pytest", "-q", "-m", marks, "tests/kernels/test_matrix_unit.py")
    assert ended.returncode == 0 and "skipped" not in ended.stdout, ended.stdout


ASSEMBLED = """
from halimede.kernels.cpu import matrix_unit as unit
from halimede.kernels.cpu.runtime import compiler, pool
print(unit.matrix_unit_fault())
compiler._cache_folder = lambda: None
pool.Pool.run = lambda *_: None
unit._error()
kinds = [pool.types.int64] * 3 + [*map(pool.Pointer, ["float32"] * 3 + ["bfloat16", "int64"])]
print("tdpbf16ps" in compiler.compiled(unit._multiply, *kinds).inspect_llvm())
"""


@pytest.mark.skipif(MATRIX_UNIT == "amx" or HOST == "neon", reason="needs an x86 processor without AMX")
def test_without_amx_its_instructions_assemble_and_the_tiles_are_refused():
    ended = python("amx", "-c", ASSEMBLED)
    assert ended.stdout.splitlines() == ["the system refused this process the AMX tiles", "True"], ended.stderr
    assert "The matrix unit is not used" in ended.stderr


def test_a_unit_that_is_wrong_is_not_used(tiny_model):
    with (
        mock.patch.multiple(matrix_unit, MATRIX_UNIT="amx-model", _error=lambda: 0.25),
        mock.patch.object(matrix_unit, "matrix_unit_fault", matrix_unit.matrix_unit_fault.__wrapped__),
    ):
        with open_runner(tiny_model, kv_cache_dtype="auto") as runner:
            assert not runner.model.kernels.precision.bfloat16_products
        with pytest.raises(LoadError, match=r"wrong here, by 0\.25"), open_runner(tiny_model, cpu_products="bfloat16"):
            pass


def test_bfloat16_products_need_bfloat16_weights(tiny_model):
    with (
        pytest.raises(LoadError, match="the weights are float16"),
        open_runner(tiny_model, cpu_products="bfloat16", dtype="float16"),
    ):
        pass
