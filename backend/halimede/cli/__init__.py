"""The halimede command: one file per subcommand, each with add_arguments(parser) and run(args)."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from halimede.config.extras import MissingExtra, naming_extras
from halimede.protocol.errors import LoadError, RequestError

COMMANDS = {
    "serve": "serve a model through Triton and the OpenAI API",
    "upgrade": "move a running server to another checkpoint or other settings, with no request lost",
    "split": "serve a model with one server for prompts and one for decoding, behind vllm-router",
    "inspect": "tell whether and how a model would run here, without downloading its weights",
    "generate": "complete a prompt in this process",
    "chat": "talk to a model in the terminal",
    "run-batch": "answer a file of OpenAI batch requests",
    "bench": "measure speed and memory",
    "tune": "search for a model's fastest GPU kernels on this card",
    "eval": "measure accuracy on MMLU, C-Eval or GSM8K",
    "verify": "compare a system under test with a reference",
    "cards": "list the profiles of accelerator cards",
    "doctor": "report devices, kernels and versions, and what is wrong",
    "repository": "write a model repository for a Triton server of your own",
    "setup": "supply tritonserver and perf_analyzer where the machine has none",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("halimede", version("halimede"))
        parser.exit()


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The arguments, with the chosen command's `run`. Only that command's file is imported."""
    from halimede.cli.words import plain_words  # these bring in loguru, which reads `main`'s variables only then
    from halimede.config.flags import Parser

    parser = Parser(prog="halimede", description="An LLM serving engine for the Triton server.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, conflict_handler="resolve"
        )
        if name in argv[:1]:
            module = importlib.import_module(f"halimede.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
            if name == "upgrade":  # the other flags are for the server to read
                args, others = command.parse_known_args(argv[1:])
                return argparse.Namespace(**vars(args), command=name, others=others)
            words = plain_words(argv[1:], command)
            words = module.with_card(command, words) if name == "serve" else words
            return command.parse_args(words, argparse.Namespace(command=name, words=words, typed=argv[1:]))
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    # Through the environment, so that Triton's stub and the ranks log alike. Diagnosis would print prompts.
    os.environ.setdefault("LOGURU_FORMAT", "<green>{time:YYYY-MM-DD HH:mm:ss}</green> <level>{level}</level> {message}")
    os.environ.setdefault("LOGURU_DIAGNOSE", "false")
    argv = sys.argv[1:] if argv is None else argv
    try:
        with naming_extras():
            args = parse(argv)
            return args.run(args)
    except BrokenPipeError:  # the reader left, as `head` does; keep Python's last flush from complaining too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (LoadError, RequestError, OSError, MissingExtra) as error:
        print(f"halimede {argv[0]}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
