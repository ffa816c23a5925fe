"""The CPU kernels' tests on an emulated AArch64. They need micromamba and qemu-user-static."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from halimede.kernels.cpu.runtime.target import HOST

ROOT = Path(__file__).parents[2]
PINNED = ["numba", "numpy", "transformers", "pytest"]
PACKAGES = ["torch==2.9.1", "gguf", "hypothesis", "llguidance", "loguru", "msgspec", "pillow", "psutil", "pydantic"]
TESTS = ["test_cpu.py", "test_quantized.py", "test_sampling.py"]
LEFT_OUT = "not (another_hosts or triton or gpu or detector)"  # these start another Python, or need a real model

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(HOST == "neon", reason="the other tests run on AArch64 here"),
    pytest.mark.skipif(not all(map(shutil.which, ["micromamba", "qemu-aarch64-static"])), reason="needs both programs"),
]


@pytest.fixture(scope="module")
def prefix(request):
    """A Python for AArch64, kept in pytest's cache. Later builds of torch for it need CUDA."""
    folder = request.config.cache.mkdir("aarch64") / "python"
    if not (folder / "complete").exists():
        conda = ["--platform", "linux-aarch64", "-c", "conda-forge", "python=3.11", "sysroot_linux-aarch64=2.28"]
        subprocess.run(["micromamba", "create", "-y", "-q", "-p", folder, *conda], check=True)
        platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "_2_17", "2014")]
        pinned = [f"{name}=={metadata.version(name)}" for name in PINNED]
        place = ["--target", folder / "lib/python3.11/site-packages", "--python-version=3.11", "--only-binary=:all:"]
        pip = [sys.executable, "-m", "pip", "install", "-q", *place, *platforms]
        subprocess.run([*pip, "--no-deps", PACKAGES[0]], check=True)  # pip would add this machine's CUDA
        subprocess.run([*pip, *pinned, *PACKAGES[1:], "jinja2", "networkx", "sympy"], check=True)
        (folder / "complete").touch()
    return folder


@pytest.mark.parametrize("processor", ["neoverse-n1", "cortex-a72"], ids=["with sdot", "without"])
def test_the_kernels_are_right(prefix, processor):
    system = prefix / "aarch64-conda-linux-gnu/sysroot"
    python = ["qemu-aarch64-static", "-cpu", processor, "-L", system, prefix / "bin/python3.11"]
    tests = [f"tests/kernels/{name}" for name in (TESTS if processor == "neoverse-n1" else ["test_quantized.py"])]
    ended = subprocess.run(
        [*python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not long", "-k", LEFT_OUT, *tests],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT / "backend")},
    )
    assert ended.returncode == 0
