"""halimede bench --compare: the project's comparison with its peers."""

import argparse
import math
import os
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from halimede.benchmarks.arena import QUANTIZED_MODEL, Arena, Setup
from halimede.benchmarks.plan import COMPARISONS
from halimede.benchmarks.results import Results
from halimede.benchmarks.rounds import run_rounds, select
from halimede.cli.guards import interrupt_on_termination
from halimede.config.flags import model_name
from halimede.config.text import add_encoding_flag
from halimede.measure.commands import number
from halimede.measure.datasets import GSM8K_NAME
from halimede.measure.machine import describe_machine

_MODEL, _LARGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
FLAGS = ("resume", "redo", "pairs", "minutes", "large_model", "quantized_model", "hybrid_model")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the comparison").add_argument
    add("--compare", nargs="*", metavar="NAME", help=f"all, or some of: {', '.join(each.name for each in COMPARISONS)}")
    add("--resume", action="store_true", default=None, help="add to the pairs in the JSON file")
    add("--redo", action="store_true", default=None, help="resume, but measure the named comparisons afresh")
    add("--pairs", type=number(int), metavar="N", help="stop at this many pairs, whatever the margin")
    add("--minutes", type=number(float, inclusive=True), help="start no new group of runs after this long")
    add("--quantized-model", help="the model of the 4-bit rows (default: SmolLM2-1.7B-Instruct)")
    add("--hybrid-model", help="the model of the hybrid rows, as `python -m halimede.benchmarks.hybrid` writes it")
    add("--large-model", help=f"the second model (default: {_LARGE_MODEL})")
    add("--dataset", type=Path, help=f"text for perplexity (default: {GSM8K_NAME}); in a sweep, the prompts")
    add_encoding_flag(add)
    for flag, what in (
        ("llama-server", "a native build of llama.cpp's server"),
        ("gguf-dir", "a folder with MODEL-f16.gguf and MODEL-q8_0.gguf"),
        ("openvino-python", "a Python that has OpenVINO GenAI"),
    ):
        variable = "HALIMEDE_" + flag.upper().replace("-", "_")
        add(f"--{flag}", type=Path, default=os.environ.get(variable) or None, help=f"{what} (default: {variable})")


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 if a run failed or a target was missed."""
    chosen = select([name for names in args.compare for name in names.split(",")])
    models = {"model": model_name(args) or _MODEL, "large_model": args.large_model or _LARGE_MODEL}
    models["quantized_model"] = args.quantized_model or QUANTIZED_MODEL
    setup = Setup(
        **models,
        dataset=args.dataset or Path(GSM8K_NAME),
        llama_server=args.llama_server and args.llama_server.expanduser(),
        gguf_dir=args.gguf_dir and args.gguf_dir.expanduser(),
        openvino_python=args.openvino_python and args.openvino_python.expanduser(),
        encoding=args.encoding,
        hybrid_model=args.hybrid_model,
    )
    output = args.output or Path("results/compare.json")
    output.parent.mkdir(exist_ok=True)
    results = Results(describe_machine() | models)
    if output.exists() and (args.resume or args.redo):
        results = Results.load(output, results.conditions)
    elif output.exists():
        output.replace(output.with_suffix(".previous.json"))
    for comparison in chosen if args.redo else ():
        results.forget(comparison)

    def save() -> None:
        results.versions |= arena.versions | {"halimede": version("halimede")}
        results.save(output, COMPARISONS)

    with interrupt_on_termination(), closing(Arena(setup)) as arena:
        try:
            seconds = math.inf if args.minutes is None else args.minutes * 60
            run_rounds(arena, chosen, results, save, pairs=args.pairs, seconds=seconds)
        finally:
            save()
            shown = [each for each in COMPARISONS if each in chosen or each.name in results.pairs]
            print(results.markdown(shown), flush=True)
            results.plot(shown, args.plot or output.with_suffix(".png"))
    failed = any(results.notes.get(each.name, "").startswith("failed") for each in chosen)
    return int(failed or any(results.figures(each) and not results.met(each) for each in chosen))
