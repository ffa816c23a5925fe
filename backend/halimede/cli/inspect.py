"""halimede inspect: whether and how a model would run here. It downloads no weights."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from halimede.config.flags import add_engine_flags, engine_config
from halimede.measure.report import printable

if TYPE_CHECKING:
    from halimede.llm.inspection import Inspection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    from halimede.llm.inspection import inspect_model

    found = inspect_model(engine_config(args))
    if args.json:
        print(json.dumps(asdict(found), indent=2))
    else:
        for subject, text in _lines(found):
            print(f"{subject:<12}{printable(text)}")
    return int(not found.runs)


def _lines(found: "Inspection") -> Iterator[tuple[str, str]]:
    yield "model", found.model
    if not found.runs:
        yield "runs", f"no: {found.reason}"
        return
    yield "runs", f"yes, as {found.model_type}, " + ("natively" if found.native else "on transformers' code")
    yield "batched", "yes" if found.batched else f"no: {found.reason}"
    yield "task", f"{found.task}, from text" + " and images" * found.images
    yield "formats", ", ".join(f"{name} {share:.0%}" for name, share in found.formats.items() if share >= 0.005)
    if found.task == "generate":
        yield "tool calls", found.tool_call_parser or "no chat template"
        yield "reasoning", found.reasoning_parser or "none"
    yield (
        "weights",
        f"about {_size(found.weight_bytes or 0)}, for {(found.parameters or 0) / 1e9:,.2f} billion parameters",
    )
    yield "cache", f"{_size(found.token_bytes or 0)} a token, for up to {found.max_model_len:,} tokens"
    if fit := found.layout:
        sizes = f"-tp {fit.tensor_parallel_size} -pp {fit.pipeline_parallel_size}"
        yield "fits", f"on {fit.device} with {sizes}, in {_size(fit.memory_bytes)} a device"
    else:
        yield "fits", "not on this host; try a quantized checkpoint, --quantization int4, or several machines"


def _size(count: int) -> str:
    units = {"TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20}
    unit = next((name for name, size in units.items() if count >= size), "KiB")
    return f"{count / units.get(unit, 1 << 10):,.1f} {unit}"
