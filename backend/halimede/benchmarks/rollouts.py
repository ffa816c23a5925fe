"""An update of the weights against a cold start, the memory that sleep returns, and a prompt from disk.

python -m halimede.benchmarks.rollouts [MODEL]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from halimede import LLM, SamplingParams
from halimede.models.weights.files import TensorFiles

PROMPT_TOKENS = 4096
_ONE = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
_START = "import sys, halimede as h; h.LLM(sys.argv[1]).generate('Hi', h.SamplingParams(max_tokens=1))"


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def updates(model: str, rounds: int) -> dict[str, list[float]]:
    """Each is up to a first token. A cold start has compiled kernels, but no packed weights, as new ones never do."""
    start = [sys.executable, "-c", _START, model]
    environment = os.environ | {"HALIMEDE_WEIGHT_CACHE_GIB": "0", "LOGURU_LEVEL": "WARNING"}
    found: dict[str, list[float]] = {"cold start": [], "update from tensors": []}
    with LLM(model) as llm:

        def update(weights: object) -> float:
            return timed(lambda: (llm.update_weights(weights), llm.generate("Hi", _ONE)))

        files = TensorFiles(folder := llm.engine.checkpoint.path)
        tensors = {name: files.read(name).clone() for name in files.stored}
        found["the first two updates, which make new files"] = [update(tensors), update(tensors)]
        for _ in range(rounds):
            found["cold start"].append(timed(partial(subprocess.run, start, env=environment, check=True)))
            found["update from tensors"].append(update(tensors))
        found["update from a folder"] = [update(folder)]
    return found


def sleeps(model: str) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    with LLM(model) as llm:
        for level in (1, 2):
            llm.generate(list(range(1000)), _ONE)
            found["GiB awake"] = [psutil.Process().memory_info().rss / 2**30]
            found[f"sleep {level}"] = [timed(partial(llm.sleep, level))]
            found[f"GiB at level {level}"] = [psutil.Process().memory_info().rss / 2**30]
            found[f"wake from {level}"] = [timed(llm.wake_up)]
    return found


def from_disk(model: str, rounds: int) -> dict[str, list[float]]:
    """Each first token comes from a new engine, and the files have been dropped from the page cache."""
    found: dict[str, list[float]] = {"computed": [], "from disk": []}
    for seed in range(rounds):
        prompt, answers = random.Random(seed).choices(range(100, 1000), k=PROMPT_TOKENS), []
        with tempfile.TemporaryDirectory() as folder:
            for times in found.values():
                _leave_page_cache(Path(folder))
                with LLM(model, kv_offloading_path=folder) as llm:
                    llm.generate("Hi", _ONE)
                    began = time.perf_counter()
                    answers.append(llm.generate(prompt, _ONE)[0].outputs)
                    times.append(time.perf_counter() - began)
        if answers[0] != answers[1]:
            sys.exit("The logprobs from disk differ")
    return found


def _leave_page_cache(folder: Path) -> None:
    os.sync()
    for file in folder.rglob("*.kv"):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("sleep", "update", "disk"))
    args = parser.parse_args()
    parts = {
        "sleep": lambda: sleeps(args.model),
        "update": lambda: updates(args.model, args.rounds),
        "disk": lambda: from_disk(args.model, args.rounds),
    }
    for name in [args.only] if args.only else parts:
        for what, values in parts[name]().items():
            print(
                f"{what}: {statistics.median(values):.2f}", json.dumps([round(each, 2) for each in values]), flush=True
            )


if __name__ == "__main__":
    main()
