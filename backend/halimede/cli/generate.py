"""halimede generate: answer a prompt in this process."""

import argparse
import sys
import time
from pathlib import Path

from halimede.cli.terminal import show
from halimede.config.flags import add_engine_flags, engine_config
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.params import SamplingParams

_MAX_NEW_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", default="Why is the sky blue?", help="the text, or - to read standard input")
    for kind in ("image", "video"):
        about = f"a file or URL; its {kind} comes before the prompt. It may be repeated"
        parser.add_argument(f"--{kind}", action="append", default=[], type=_source, metavar="SOURCE", help=about)
    parser.add_argument("--batch-size", type=int, default=1, metavar="N", help="copies of the prompt to run at once")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="send the prompt as a user's message (default: if the model has a chat template)",
    )
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = engine_config(args)
    if args.batch_size < 1:
        raise InvalidRequest("--batch-size", f"must be at least 1 (got {args.batch_size})")
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    seeds = [None if config.seed is None else config.seed + copy for copy in range(args.batch_size)]
    params = [SamplingParams(seed=seed, max_tokens=config.max_new_tokens or _MAX_NEW_TOKENS) for seed in seeds]

    from halimede.llm.llm import LLM

    with LLM(config) as llm:
        chat = llm.has_chat_template if args.chat is None else args.chat
        media = {kind: getattr(args, kind) for kind in ("image", "video")}
        parts = [{"type": kind, kind: source} for kind, sources in media.items() for source in sources]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": prompt}]}]
        plain = {"prompt": prompt, "multi_modal_data": media}
        started, outputs = time.perf_counter(), []
        if args.batch_size == 1:
            for piece in llm.stream_chat(messages, params[0]) if chat else llm.stream(plain, params[0]):
                show(piece.outputs[0].text)
                outputs.append(piece.outputs[0])
            show("\n")
        else:
            copies = args.batch_size
            results = llm.chat([messages] * copies, params) if chat else llm.generate([plain] * copies, params)
            outputs = [result.outputs[0] for result in results]
            show("".join(f"[{copy}] {output.text}\n" for copy, output in enumerate(outputs)))
        seconds = time.perf_counter() - started

    tokens = sum(len(output.token_ids) for output in outputs)
    cut = "; cut off by a length limit (see --max-new-tokens)" * any(o.finish_reason == "length" for o in outputs)
    print(f"{tokens} tokens in {seconds:.2f} s ({tokens / seconds:.1f} a second){cut}", file=sys.stderr)
    return 0


def _source(text: str) -> str | Path:
    """The user's own file needs no --allowed-local-media-path."""
    return text if text.lower().startswith(("http://", "https://", "file://", "data:")) else Path(text).expanduser()
