"""halimede eval: accuracy on MMLU, C-Eval or GSM8K, of an engine in this process or of a server."""

import argparse
import os
import re
import sys
from contextlib import closing
from pathlib import Path

from halimede.cli.guards import interrupt_on_termination, refuse
from halimede.cli.terminal import show
from halimede.config.engine import EngineConfig
from halimede.config.flags import add_engine_flags, engine_config
from halimede.config.text import add_encoding_flag
from halimede.measure.commands import number, output_file
from halimede.measure.endpoints import connect
from halimede.measure.endpoints.local import LocalEndpoint
from halimede.measure.evaluation.benchmarks import BENCHMARKS
from halimede.measure.evaluation.questions import Source
from halimede.measure.evaluation.run import Evaluation, Method, make_tasks
from halimede.protocol.errors import LoadError

_SAMPLING_FLAGS = ("temperature", "top_p", "top_k", "repetition_penalty")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    group = parser.add_argument_group("the questions")
    add = group.add_argument
    add("--bench", required=True, type=str.lower, choices=list(BENCHMARKS))
    add("--subject", default="all", help="one subject, a comma list, or all (default)")
    add("--num-samples", type=number(int), metavar="N", help="the first N questions of each subject (default: all)")
    add("--num-fewshot", type=number(int, inclusive=True), default=0, metavar="N", help="solved examples (default: 0)")
    where = group.add_mutually_exclusive_group().add_argument
    where("--data-dir", type=_folder, help="holds mmlu/, ceval/ or gsm8k/, with CSV or JSON files")
    where("--cache-dir", type=_folder, help="the datasets library's cache, which holds cais___mmlu and the like")
    add_encoding_flag(add)

    add = parser.add_argument_group("asking").add_argument
    add("--mode", choices=["likelihood", "generate"], help="how multiple choice is scored (default: likelihood)")
    add("--max-new-tokens", type=number(int), metavar="N", help="a reply's limit (default: 32, for GSM8K 256)")
    add("--chat", action="store_true", default=None, help="send each prompt as a user's message, and read the reply")
    add("--concurrency", type=number(int), default=32, metavar="N", help="requests at once (default: 32)")
    add("--url", help="a running server: Triton's gRPC host:port, or an OpenAI-compatible http(s):// URL")
    add("--name", help="the model's name on that server (default: ask it)")
    add("--api-key", help="for an http(s) URL (default: HALIMEDE_API_KEY)")
    add("--timeout", type=number(float), help="seconds after which a request to it fails (default: 1800)")

    add = parser.add_argument_group("results").add_argument
    add("--output-csv", type=output_file, metavar="FILE", help="the table")
    add("--output-jsonl", type=output_file, metavar="FILE", help="each question's answer, written as it comes")
    add("--resume", action="store_true", help="keep the answers in --output-jsonl, and ask only the rest")


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 if a request failed, and 130 after an interruption."""
    bench = BENCHMARKS[args.bench]
    method = _method(args)
    refuse(args, _SAMPLING_FLAGS, "evaluation is always greedy")
    if not args.data_dir:
        refuse(args, ["encoding"], "needs --data-dir")
    if args.resume and not args.output_jsonl:
        raise LoadError("--resume: needs --output-jsonl")
    if args.url:
        engine_flags = [name for name in EngineConfig.model_fields if name != "max_new_tokens"]
        refuse(args, [*engine_flags, "model_argument"], "the server at --url has its own; see --name")
    else:
        refuse(args, ("name", "api_key", "timeout"), "needs --url")
    config = None if args.url else engine_config(args)

    names = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in re.split("[,，]", args.subject) if name.strip()]
    if not names:
        raise LoadError("--subject: is empty; give one subject, a comma list, or all")
    source = Source(bench, args.data_dir, args.cache_dir, args.encoding)
    tasks = make_tasks(bench, source, None if "all" in names else names, args.num_samples, args.num_fewshot)
    evaluation = Evaluation(bench, tasks, method)

    key = args.api_key or os.environ.get("HALIMEDE_API_KEY")
    with interrupt_on_termination():
        endpoint = LocalEndpoint(config) if config else connect(args.url, args.name, key, args.timeout or 1800)
        with closing(endpoint):
            try:
                evaluation.run(endpoint, args.concurrency, args.output_jsonl, args.resume)
            finally:
                if evaluation.answers:
                    _report(evaluation, method, args.output_csv)
    return int(bool(evaluation.problems()))


def _method(args: argparse.Namespace) -> Method:
    bench = BENCHMARKS[args.bench]
    chat = bool(args.chat) or (args.url or "").rstrip("/").endswith("/chat/completions")
    can_score = bench.multiple_choice and not chat
    mode = args.mode or ("likelihood" if can_score else "generate")
    if mode == "likelihood" and not can_score:
        raise LoadError("--mode: likelihood needs multiple choice, and no chat")
    return Method(mode, 1 if mode == "likelihood" else args.max_new_tokens or bench.max_new_tokens, chat)


def _report(evaluation: Evaluation, method: Method, csv_file: Path | None) -> None:
    if csv_file:
        evaluation.write_csv(csv_file)
    show(f"{evaluation.table()}\n")
    if unanswered := sum(each.answer is None and each.error is None for each in evaluation.answers):
        print(f"{unanswered} replies of up to {method.max_new_tokens} tokens name no answer, and count as wrong")
    for problem in evaluation.problems():
        print(problem, file=sys.stderr)


def _folder(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return path
