"""halimede verify: a system under test against a reference, with a verdict."""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from loguru import logger

from halimede.cli import serve
from halimede.cli.guards import interrupt_on_termination, refuse
from halimede.cli.launch_line import launch_config
from halimede.cli.terminal import show
from halimede.cli.words import plain_words
from halimede.config.cards import APIS, LANGUAGES, Card, Launch, find_card
from halimede.config.engine import EngineConfig
from halimede.config.flags import Parser, model_name
from halimede.config.text import add_encoding_flag
from halimede.measure.commands import number, output_file
from halimede.measure.report import printable
from halimede.measure.verify import prompts, report, sides
from halimede.measure.verify.probe import Probe
from halimede.measure.verify.recording import Plan, Recording, load_recording
from halimede.measure.verify.verdict import THRESHOLDS, compare
from halimede.protocol.errors import LoadError, RequestError

_STATUS = {"pass": 0, "fail": 1, "incomplete": 2}
_PLAN_FLAGS = ("prompts", "encoding", "lang", "api", "max_tokens", "concurrency")
_TRANSFORMERS_FLAGS = ("model", "revision", "device", "device_ids", "dtype", "trust_remote_code", "max_model_len")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="for each side that names none")
    add = parser.add_argument_group("the two sides").add_argument
    add("--model", help="the same as MODEL")
    add("--card", help="a profile from `halimede cards`, or a YAML file: both sides' flags, and the prompts' settings")
    add("--sut", metavar="SIDE", help="the system under test: a URL, or flags of `halimede serve`, as in --sut='-tp 2'")
    add("--ref", metavar="SIDE", help="the same, a recording, or 'transformers [FLAGS]' (default: the card's, or that)")
    for side in ("sut", "ref"):
        add(f"--{side}-name", metavar="NAME", help="the model's name at that URL (default: ask the server)")
        add(f"--{side}-api-key", metavar="KEY", help="for that URL (default: HALIMEDE_API_KEY)")
    add("--timeout", type=number(float), default=1800, help="seconds for a request, or a start (default: 1800)")

    add = parser.add_argument_group("the prompts, which a recording fixes").add_argument
    add("--prompts", type=Path, metavar="FILE", help="JSON lines or CSV with `prompt` or `question`, or .txt lines")
    add_encoding_flag(add, "the file of --prompts, else of --card")
    add("--lang", choices=[*LANGUAGES, "all"], help="of the built-in prompts (default: all)")
    add("--api", choices=APIS, help="chat applies the chat template (default: chat, if the reference has one)")
    add("--max-tokens", type=number(int), metavar="N", help="a reply's limit (default: 64)")
    add("--concurrency", type=number(int), metavar="N", help="requests at once, under load (default: 32)")

    add = parser.add_argument_group("results").add_argument
    add("--precision", choices=list(THRESHOLDS), help="whose thresholds apply (default: the coarser side's)")
    add("--record", type=output_file, metavar="FILE", help="save the reference; without --sut, do nothing else")
    add("--output", type=output_file, metavar="FILE", help="the JSON result (default: verify.json)")
    add("--report", type=output_file, metavar="FILE", help="the HTML report (default: beside it, as .html)")


def run(args: argparse.Namespace) -> int:
    """The exit status is 0 for a pass, 1 for a failure, and 2 where no verdict was reached."""
    try:
        with interrupt_on_termination():
            return _verify(args)
    except (LoadError, RequestError, OSError) as error:
        print(f"halimede verify: {printable(str(error))}", file=sys.stderr)
        return _STATUS["incomplete"]


def _verify(args: argparse.Namespace) -> int:
    card = find_card(args.card, None if args.prompts else args.encoding) if args.card else None
    if card and card.idle:
        logger.info("These keys of {} have no effect: {}", args.card, ", ".join(card.idle))
    only_records = args.record is not None and args.sut is None
    sut = None if only_records else _side(args, "sut", card.sut if card else None)
    recorded = Path(args.ref).expanduser() if args.ref and _is_recording(args.ref) else None
    if only_records:
        refuse(args, ("output", "report", "precision"), "needs --sut, since --record alone compares nothing")
    output = args.output or Path("verify.json")
    html = args.report or output.with_suffix(".html")
    files = [path.resolve() for path in (recorded, args.prompts, args.record, *([output, html] if sut else [])) if path]
    if len(set(files)) < len(files):
        raise LoadError("--ref, --prompts, --record, --output and --report must name different files")
    for path in (output, html) if sut else ():
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise LoadError(f"cannot write {path}; see --output and --report")

    if recorded:
        refuse(args, (*_PLAN_FLAGS, "record", "ref_name", "ref_api_key"), "the reference is already recorded")
        reference = load_recording(recorded)
    else:
        reference = _record(args, _side(args, "ref", card.ref if card else None), _plan(args, card))
    failures = [error for case in reference.cases for error in case.errors]
    if not any(case.scores for case in reference.cases):
        raise LoadError(f"the reference answered no prompt: {failures[0] if failures else 'it was interrupted'}")
    if sut is None:
        for failure in failures:
            print(printable(failure), file=sys.stderr)
        show(f"Recorded {sum(bool(case.scores) for case in reference.cases)} prompts in {args.record}\n")
        return _STATUS["incomplete" if failures else "pass"]

    with sut.open(args.timeout) as (endpoint, system):
        probe = Probe(endpoint, system, reference.plan, reference)
        try:
            probe.run()
        finally:
            result = compare(probe.recording, reference, args.precision)
            output.write_text(json.dumps(result, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")
            report.write_html(result, html)
            show(f"{report.as_text(result)} (see {html} and {output})\n")
    return _STATUS[result["verdict"]]


def _record(args: argparse.Namespace, side: sides.Side, plan: Plan) -> Recording:
    with side.open(args.timeout) as (endpoint, system):
        probe = Probe(endpoint, system, plan)
        try:
            probe.run()
        finally:
            if args.record and any(case.reply for case in probe.recording.cases):
                probe.recording.save(args.record)
    return probe.recording


def _plan(args: argparse.Namespace, card: Card | None) -> Plan:
    if args.prompts:
        refuse(args, ["lang"], "chooses among the built-in prompts, which --prompts replaces")
    elif not args.card:
        refuse(args, ["encoding"], "needs --prompts or --card")
    lang = args.lang or (card.lang if card else None)
    api: Any = args.api or (card.api if card else None)
    return Plan(
        prompts=prompts.read_prompts(args.prompts, args.encoding)
        if args.prompts
        else prompts.built_in(None if lang == "all" else lang),
        api=api,
        max_tokens=args.max_tokens or (card and card.max_tokens) or 64,
        sampling=card.sampling if card else {},
        concurrency=args.concurrency or 32,
    )


def _is_recording(text: str) -> bool:
    path = Path(text).expanduser()
    return os.path.isfile(path) or (path.suffix == ".json" and len(text.split()) == 1 and not sides.is_url(text))


def _side(args: argparse.Namespace, role: str, profile: Launch | None) -> sides.Side:
    """Everything that can be checked without starting the side is checked here."""
    text = getattr(args, role)
    if text is None:
        text = "transformers" if role == "ref" and profile is None else ""
    if sides.is_url(text := text.strip()):
        key = getattr(args, f"{role}_api_key") or os.environ.get("HALIMEDE_API_KEY")
        return sides.Remote(text, getattr(args, f"{role}_name"), key)
    refuse(args, (f"{role}_name", f"{role}_api_key"), f"needs a URL in --{role}")
    try:
        words = shlex.split(text)
        is_oracle = words[:1] == ["transformers"]
        if role == "sut" and (is_oracle or _is_recording(text)):
            raise LoadError("must be a URL or flags; only the reference can be transformers or a recording")
        base = Launch(flags=("--dtype", "float32")) if is_oracle else profile or Launch()
        launch = base.overridden(Launch(model_name(args))).overridden(Launch.from_words(words[is_oracle:]))
        given = _serve_arguments(launch)
        if is_oracle:
            others = [name for name in EngineConfig.model_fields if name not in _TRANSFORMERS_FLAGS]
            refuse(given, others, "does not apply to transformers")
            if given.dtype == "auto" or launch.env:
                raise LoadError("transformers takes a named dtype, and no variables")
            return sides.Transformers(launch_config(given))
        refuse(given, ("card", "triton_url"), "cannot be used here")
        return sides.Launched(launch, launch_config(given), given.api_key and given.api_key[0])
    except ValueError as error:
        raise LoadError(f"--{role}: {error}") from None


def _serve_arguments(launch: Launch) -> argparse.Namespace:
    parser = Parser(allow_abbrev=False, conflict_handler="resolve", add_help=False, exit_on_error=False)
    serve.add_arguments(parser)
    try:
        given, unknown = parser.parse_known_args(plain_words(launch.flags, parser))
    except argparse.ArgumentError as error:
        raise LoadError(str(error)) from None
    if unknown:
        raise LoadError(f"`halimede serve` does not take {shlex.join(unknown)}{parser.suggestion(unknown)}")
    if model_name(given):
        raise LoadError(f"{model_name(given)}: a side's own model goes before its flags")
    given.model = launch.model
    return given
