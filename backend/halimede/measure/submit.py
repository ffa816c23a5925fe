"""The load test behind client/submit.py."""

import argparse
import itertools
import os
import random
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from halimede.config.flags import Parser
from halimede.config.text import add_encoding_flag
from halimede.measure import report
from halimede.measure.commands import add_server_flags, number, output_file, plot_file
from halimede.measure.datasets import find_dataset, read_prompts
from halimede.measure.endpoints.openai import OpenAIEndpoint, is_http
from halimede.measure.endpoints.triton import TritonEndpoint
from halimede.measure.load import run_load
from halimede.measure.local_tokens import LocalTokens
from halimede.measure.prompts import Tokens, cut, random_text, text_requests
from halimede.measure.trace import LoadRequest
from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.protocol.params import SamplingParams

_NUMERIC_SAMPLING = {
    "temperature": (float, 1.0),
    "top_k": (int, None),
    "top_p": (float, 1.0),
    "typical_p": (float, None),
    "seed": (int, 0),
    "repetition_penalty": (float, None),
    "frequency_penalty": (float, None),
    "presence_penalty": (float, None),
}
_TOKEN_FORM_OUTPUT_LIMIT = 512  # sent to OpenAI servers, whose own defaults run from 16 tokens to the whole context


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(description="Load a server with prompts, and report its latency and throughput.")
    add_server_flags(parser, ", or the http(s):// URL of an OpenAI-compatible server")
    add, count = parser.add_argument, number(int)
    add("--api_key", default=os.environ.get("HALIMEDE_API_KEY"), help="for an http(s) URL (default: HALIMEDE_API_KEY)")

    add = parser.add_argument_group("prompts").add_argument
    add(
        "--trace_dataset",
        type=Path,
        help="JSON lines, a JSON array or a table, of `question`, `prompt` or ShareGPT records",
    )
    add_encoding_flag(add)
    add("--dataset_language", help="recorded in the report")
    add("--req_num", type=count, help="requests (default: 2000, or the whole dataset)")
    add("--max_input_len", type=count, help="tokens (default: 1 to 16 at random, or the whole question)")
    add("--max_output_len", type=count, help="tokens (default: 1 to 100 at random, or with a dataset the server's)")
    add("--prompt_seed", type=int, help="make the same random prompts again (default: new ones)")
    add("--chat", action="store_true", help="send each prompt as a user's message, through the chat template")

    add = parser.add_argument_group("load").add_argument
    add("--concurrency", type=count, default=200, help="clients, each with one request open (default: 200)")
    add("--request_rate", type=number(float), help="Poisson arrivals a second (default: as fast as clients are free)")
    add("--timeout", type=number(float), default=1800.0, help="seconds after which a request fails (default: 1800)")
    add("--warmup", type=number(int, inclusive=True), default=1, nargs="?", const=1, help="untimed requests first (1)")

    add = parser.add_argument_group("sampling").add_argument
    for name, (kind, default) in _NUMERIC_SAMPLING.items():
        add(f"--{name}", type=kind, default=default, help=f"default: {'off' if default is None else default}")
    add("--greedy", dest="temperature", action="store_const", const=0.0, help="the same as --temperature 0")
    add("--watermark", action="store_true", default=None, help="add the green-list watermark")
    add("--ignore_eos", action="store_true", default=None, help="always run to the output limit")

    add = parser.add_argument_group("results").add_argument
    add("--output", type=output_file, default="trace.json", help="a record per request (default: trace.json)")
    add("--plot", type=plot_file, nargs="?", const="submit.png", help="draw the run (into submit.png)")
    return parser


def submit(args: argparse.Namespace) -> int:
    """The exit status: 0 only if every request came back."""
    given = (*_NUMERIC_SAMPLING, "watermark", "ignore_eos")
    sampling = {name: value for name in given if (value := getattr(args, name)) is not None}
    SamplingParams(**sampling)  # one refusal here, instead of one for every request
    questions = _questions(args)
    tokens: Tokens | None = LocalTokens(args.model_path) if args.model_path else None
    endpoint: OpenAIEndpoint | TritonEndpoint
    if is_http(args.url):
        endpoint = OpenAIEndpoint(args.url, args.name, args.api_key, chat=args.chat)
        sampling["max_tokens"] = _TOKEN_FORM_OUTPUT_LIMIT
        sender = None
    else:
        endpoint = TritonEndpoint(args.url, args.name)
        tokens = sender = tokens or endpoint.client

    with closing(endpoint):
        requests = text_requests(*_prompts(args, questions, sampling, tokens), sender, args.chat)
        if args.warmup:
            _warm_up(endpoint, args, sampling, sender)
        with tqdm(total=len(requests), unit="req", mininterval=0.5) as bar:
            run = run_load(
                endpoint,
                requests,
                args.concurrency,
                rate=args.request_rate,
                timeout=args.timeout,
                on_end=lambda _: bar.update(),
            )
    report.write_trace(run, args.output)
    print(report.request_table(run))
    print(report.summary_table(run, str(args.trace_dataset or "random"), args.dataset_language))
    if questions and args.max_output_len != 1 and not args.ignore_eos and (note := report.empty_replies(run)):
        bare = "" if args.chat else "A chat model ends a bare prompt at once: give --chat to use its template. "
        print(f"{note} {bare}--ignore_eos runs every reply to its limit.")
    if args.plot:
        report.plot_run(run, args.plot)
    for line in report.problems(run):
        print(line, file=sys.stderr)
    return 130 if len(run.traces) < run.total else int(len(run.returned) < run.total)


def _questions(args: argparse.Namespace) -> list[str] | None:
    if args.trace_dataset is None:
        if args.encoding:
            raise LoadError("--encoding: needs --trace_dataset")
        return None
    path = find_dataset(args.trace_dataset.expanduser())
    if args.output.exists() and path.exists() and args.output.samefile(path):
        raise LoadError(f"--output: {args.output} is the dataset")
    questions = read_prompts(path, args.encoding)
    return list(itertools.islice(itertools.cycle(questions), args.req_num or len(questions)))


def _prompts(
    args: argparse.Namespace, questions: list[str] | None, sampling: dict[str, Any], tokens: Tokens | None
) -> tuple[list[str], list[dict[str, Any]]]:
    """The text and the sampling settings of each request."""
    if questions is None:
        rng = random.Random(args.prompt_seed)
        lengths = [rng.randint(1, args.max_input_len or 16) for _ in range(args.req_num or 2000)]
        texts = [random_text(length, rng) for length in lengths]
        samplings = [sampling | {"max_tokens": rng.randint(1, args.max_output_len or 100)} for _ in texts]
        return cut(texts, lengths, tokens) if tokens else texts, samplings
    if args.max_input_len:
        if tokens is None:
            raise InvalidRequest("--max_input_len", "cutting questions for an http(s) URL needs --model_path")
        questions = cut(questions, [args.max_input_len] * len(questions), tokens)
    limit = {"max_tokens": args.max_output_len} if args.max_output_len else {}
    return questions, [sampling | limit] * len(questions)


def _warm_up(
    endpoint: OpenAIEndpoint | TritonEndpoint, args: argparse.Namespace, sampling: dict[str, Any], tokens: Tokens | None
) -> None:
    """Short prompts of its own, so that the run finds none of its prompts cached."""
    texts = [random_text(3, random.Random()) for _ in range(args.warmup)]
    requests: list[LoadRequest] = text_requests(texts, [sampling | {"max_tokens": 2}] * len(texts), tokens, args.chat)
    run = run_load(endpoint, requests, args.concurrency, timeout=args.timeout)
    if len(run.traces) < run.total:
        raise KeyboardInterrupt
    if not run.returned:
        raise LoadError(f"the warm-up failed (--warmup 0 skips it): {run.traces[0].error}")
