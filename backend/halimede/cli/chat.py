"""halimede chat: talk to a model in this process, or to a running Triton."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Generator
from typing import Any

from halimede.cli.terminal import show
from halimede.config.flags import add_engine_flags, engine_config, model_name
from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.protocol.params import SamplingParams

Messages = list[dict[str, Any]]
Answer = Callable[[Messages], Generator[str, None, None]]

_HELP = "/clear starts afresh, /exit or Ctrl-D leaves, and Ctrl-C stops an answer."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="a running Triton's gRPC host:port; MODEL is then its model's name, if needed")
    parser.add_argument("--system-prompt", metavar="TEXT", help="the system message")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    with contextlib.ExitStack() as resources:
        answer, has_template = _remote(args, resources) if args.url else _local(args, resources)
        if not has_template:
            raise LoadError("the model has no chat template; give it one with --chat-template")
        return _converse(answer, opening)


def _local(args: argparse.Namespace, resources: contextlib.ExitStack) -> tuple[Answer, bool]:
    config = engine_config(args)
    params = SamplingParams(seed=config.seed)

    from halimede.llm.llm import LLM

    llm = resources.enter_context(LLM(config))
    return lambda messages: (out.outputs[0].text for out in llm.stream_chat(messages, params)), llm.has_chat_template


def _remote(args: argparse.Namespace, resources: contextlib.ExitStack) -> tuple[Answer, bool]:
    from halimede.config.engine import EngineConfig
    from halimede.serving.client import Client

    sampling = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k", "repetition_penalty", "seed")}
    for name in EngineConfig.model_fields.keys() - {*sampling, "model", "max_new_tokens"}:
        if getattr(args, name) is not None:
            raise LoadError(f"--{name.replace('_', '-')}: has no effect with --url; give it to the server")
    params = SamplingParams(**sampling, **({"max_tokens": args.max_new_tokens} if args.max_new_tokens else {}))
    client = resources.enter_context(Client(args.url, model_name(args)))

    def answer(messages: Messages) -> Generator[str, None, None]:
        for reply in client.call(schema.GenerateRequest(messages=messages, sampling=params, stream=True)):
            yield reply["choices"][0]["text"]

    return answer, client.describe()["chat"]


def _converse(answer: Answer, opening: Messages) -> int:
    """From a pipe, each line is a turn, only answers are printed, and a refused turn makes the status 1."""
    interactive, messages, status = sys.stdin.isatty(), list(opening), 0
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() line editing and history)
        print(_HELP, file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return status
        if line == "/exit":
            return status
        if line == "/clear":
            messages = list(opening)
        elif line:
            asked, text = [*messages, {"role": "user", "content": line}], ""
            try:
                with contextlib.closing(answer(asked)) as pieces:
                    for piece in pieces:
                        text += piece
                        show(piece)
            except InvalidRequest as error:
                print(f"{error.field}: {error.message} (/clear starts afresh)", file=sys.stderr)
                status = int(not interactive)
                continue
            except KeyboardInterrupt:
                if not interactive:
                    raise
            show("\n")
            messages = [*asked, {"role": "assistant", "content": text}]
