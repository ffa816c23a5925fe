"""Runs a test's work in another process. Triton picks its interpreter or its compiler when it is imported."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def interpreted(function, *arguments):
    return _process("1").submit(function, *arguments).result()


def compiled(function, *arguments):
    return _process("0").submit(function, *arguments).result()


@functools.cache
def _process(interpret):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (interpret,))


def _prepare(interpret):
    os.environ |= {"TRITON_INTERPRET": interpret, "OMP_NUM_THREADS": "1"}
