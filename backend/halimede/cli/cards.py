"""halimede cards: the card profiles, or one of them in full."""

import argparse
import shlex

from prettytable import PrettyTable

from halimede.cli.terminal import show
from halimede.config.cards import Card, Launch, find_card, profiles, read_card
from halimede.config.text import add_encoding_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("card", nargs="?", metavar="CARD", help="a profile's name or a YAML file, to show in full")
    add_encoding_flag(parser.add_argument, "that file")


def run(args: argparse.Namespace) -> int:
    cards = [find_card(args.card, args.encoding)] if args.card else [read_card(path) for path in profiles()]
    table = PrettyTable(["name", "label", "device", "api", "lang", "max_tokens", "sampling"], align="l")
    table.add_rows([_row(card) for card in cards])
    show(f"{table}\n")
    for card in cards if args.card else []:
        show(f"system under test: {_command(card.serving())}\n")
        show(f"reference: {_command(card.ref) if card.ref else 'none'}\n")
        show(f"no effect: {', '.join(card.idle)}\n" if card.idle else "")
    return 0


def _row(card: Card) -> list[object]:
    sampling = " ".join(f"{name}={value}" for name, value in card.sampling.items())
    return [card.name, card.label, card.device, card.api or "auto", card.lang or "all", card.max_tokens or "", sampling]


def _command(launch: Launch) -> str:
    settings = "".join(f"{name}={shlex.quote(value)} " for name, value in launch.env.items())
    return settings + shlex.join(["halimede", "serve", launch.model or "MODEL", *launch.flags])
