"""Runs a test's work in another process. Triton picks its interpreter or its compiler when it is imported.

Accelerators are hidden from the tests' own process and from its servers. Only a `Device` reaches one.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

_VENDORS = ("CUDA", "HIP", "ASCEND_RT", "MLU", "MUSA", "MACA")
_VISIBLE = [f"{vendor}_VISIBLE_DEVICES" for vendor in _VENDORS]
_processes = {}


def hide_accelerators():
    """What the user set is kept in the environment, since xdist's workers inherit it."""
    for name in _VISIBLE:
        os.environ.setdefault(f"HALIMEDE_TEST_{name}", os.environ.get(name, "unset"))
        os.environ[name] = ""


def interpreted(function, *arguments):
    return _run("interpreter", function, arguments)


def compiled(function, *arguments):
    return _run("compiler", function, arguments)


@dataclass(frozen=True)
class Device:
    """A card, or with the type `cpu` Triton's interpreter."""

    name: str  # as for --device
    type: str  # torch's
    count: int = 1
    bfloat16: bool = False  # the interpreter cannot multiply it

    @classmethod
    def find(cls, name):
        return cls("cpu", "cpu") if name == "cpu" else _run("card", _find, [name])

    @property
    def real(self):
        return self.type != "cpu"

    @property
    def settings(self):
        """Each operation gets its likeliest candidate, at once. `test_candidates.py` tries the others."""
        return {"device": self.name, "kernels": "gpu", "tuning_seconds": 0}

    def run(self, function, *arguments):
        return _run("card" if self.real else "interpreter", function, arguments)


def _find(name):
    import torch

    from halimede.config.devices import find_devices
    from halimede.runner.loading.platform import has_bfloat16

    kind, count = find_devices(name)
    return Device("cpu", "cpu") if kind == "cpu" else Device(name, kind, count, has_bfloat16(torch.device(kind)))


def _run(where, function, arguments):
    """A failure may have spoilt a card's context, or killed the process, so the next test gets another."""
    if where not in _processes:
        _processes[where] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (where,))
    try:
        return _processes[where].submit(function, *arguments).result()
    except Exception:
        _processes.pop(where).shutdown()
        raise


def _prepare(where):
    os.environ |= {"TRITON_INTERPRET": str(int(where == "interpreter")), "OMP_NUM_THREADS": "1"}
    if where == "card":
        os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "0"  # NVIDIA's containers turn it on
        for name in _VISIBLE:
            os.environ[name] = os.environ[f"HALIMEDE_TEST_{name}"]
            if os.environ[name] == "unset":
                del os.environ[name]
