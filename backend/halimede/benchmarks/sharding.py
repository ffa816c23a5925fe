"""What sharding a Llama over two CPU ranks gains in speed, and what each rank holds.

    python -m halimede.benchmarks.sharding [MODEL] [--runs N]

The exit status is 0 only if every target is met.
"""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from prettytable import PrettyTable

from halimede.config.checkpoint import Checkpoint, open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.measure.commands import number, run_script
from halimede.measure.load import run_load
from halimede.measure.machine import describe_machine, family, foreign_cpu_seconds
from halimede.measure.processes import Failed, HalimedeServer
from halimede.measure.prompts import random_requests
from halimede.models.llama import Llama
from halimede.models.sharding import column_share
from halimede.parallel.state import ParallelState
from halimede.protocol.errors import LoadError

LAYOUTS = {"one rank": (1, 1), "TP=2": (2, 1), "PP=2": (1, 2)}
STREAMS, INPUT_LEN, OUTPUT_LEN = 32, 64, 128
LEAST_GAIN, MEMORY_TOLERANCE = 1.5, 0.15


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=number(int, inclusive=True), default=3, help="of each layout; 0: memory only")
    args = parser.parse_args()
    checkpoint = open_checkpoint(EngineConfig(model=args.model))
    if checkpoint.config.get("model_type") != "llama":
        raise LoadError("model: this benchmark knows the size of a Llama's slices only")
    print(describe_machine())
    try:
        with ExitStack() as stack:
            servers = {name: stack.enter_context(closing(_serve(checkpoint.path, name))) for name in LAYOUTS}
            for server in servers.values():
                server.connect()
            met = [_report_memory(checkpoint, servers)]
            met += [_report_speed(checkpoint, servers, args.runs)] if args.runs else []
    except Failed as error:
        raise LoadError(str(error)) from None
    return 0 if all(met) else 1


def slice_bytes(checkpoint: Checkpoint, parallel: ParallelState) -> int:
    """The size of a rank's matrices, as compact bfloat16. A tied table counts once in each stage that holds it."""
    nothing: Any = SimpleNamespace(matrices=None)  # it is never loaded
    model = Llama(checkpoint, cast(Any, ()), nothing, parallel)
    config = model.config
    attention = 2 * (len(model.heads) + len(model.kv_heads)) * config.head_dim
    mlp = 3 * len(column_share(parallel, config.intermediate_size))
    tables = (parallel.first or parallel.last) if config.tie_word_embeddings else parallel.first + parallel.last
    return 3 * config.hidden_size * (len(model.layers) * (attention + mlp) + tables * len(model.vocabulary)) // 2


def _serve(folder: Path, layout: str, *flags: str) -> HalimedeServer:
    tp, pp = LAYOUTS[layout]
    return HalimedeServer(
        folder, ["--device=cpu", "--dtype=bfloat16", "--threads=1", f"--tp={tp}", f"--pp={pp}", *flags]
    )


def _resident(server: HalimedeServer) -> list[int]:
    ranks = [process for process in family(server.process.pid) if "halimede.workers.rank" in process.cmdline()]
    return [process.memory_info().rss for process in sorted(ranks, key=lambda process: process.cmdline())]


def _report_memory(checkpoint: Checkpoint, servers: dict[str, HalimedeServer]) -> bool:
    """Weight memory is what the system says that a rank holds, less what it holds beside a toy model's weights."""
    table, ratios = PrettyTable(["layout", "rank", "slices, MB", "resident for weights, MB", "ratio"]), []
    with tempfile.TemporaryDirectory() as folder:
        small = {"num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 256}
        Path(folder, "config.json").write_text(json.dumps(checkpoint.config | small))
        toy = open_checkpoint(EngineConfig(model=folder))
        for layout, (tp, pp) in list(LAYOUTS.items())[1:]:
            with closing(_serve(toy.path, layout, "--load-format=dummy")) as baseline:
                baseline.connect()
                sizes = list(zip(_resident(servers[layout]), _resident(baseline), strict=True))
            for rank, (loaded, empty) in enumerate(sizes):
                parallel = ParallelState(rank % tp, tp, rank // tp, pp)
                needed, held = slice_bytes(checkpoint, parallel), loaded - empty + slice_bytes(toy, parallel)
                ratios.append(held / needed)
                table.add_row([layout, rank, f"{needed / 1e6:.1f}", f"{held / 1e6:.1f}", f"{ratios[-1]:.2f}"])
    met = all(abs(ratio - 1) <= MEMORY_TOLERANCE for ratio in ratios)
    print(f"{table}\nWithin {MEMORY_TOLERANCE:.0%} of the slices: {'met' if met else 'MISSED'}", flush=True)
    return met


def _report_speed(checkpoint: Checkpoint, servers: dict[str, HalimedeServer], runs: int) -> bool:
    def rate(server: HalimedeServer, input_len: int, output_len: int) -> float:
        run = run_load(server.triton, random_requests(STREAMS, input_len, output_len, checkpoint.vocab_size), STREAMS)
        if (tokens := sum(trace.tokens for trace in run.returned)) != STREAMS * output_len:
            raise Failed(f"the server made {tokens} tokens, not {STREAMS * output_len}")
        return run.token_rate

    for server in servers.values():
        rate(server, 8, 2)
    foreign = foreign_cpu_seconds()
    rounds = [[rate(server, INPUT_LEN, OUTPUT_LEN) for server in servers.values()] for _ in range(runs)]
    print(f"Other programs took {foreign_cpu_seconds() - foreign:.1f} s of CPU meanwhile")
    table, gains = PrettyTable(["layout, one thread a rank", "tokens/s", "range", "times one rank"]), []
    for index, layout in enumerate(servers):
        rates = [rates[index] for rates in rounds]
        gains.append(statistics.median(rates[index] / rates[0] for rates in rounds))
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        table.add_row([layout, f"{statistics.median(rates):.0f}", spread, f"{gains[-1]:.2f}"])
    met = min(gains[1:]) >= LEAST_GAIN
    print(f"Through Triton, {STREAMS} streams, {INPUT_LEN} tokens in and {OUTPUT_LEN} out; medians of {runs} rounds")
    print(f"{table}\nAt least {LEAST_GAIN} times one rank: {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    run_script(main)
