"""A running server's launch line, as upgrades change it."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from halimede.cli.launch_line import GATEWAY_FLAGS, TRITON_FLAGS, add_launch_flags, launch_config
from halimede.cli.words import plain_words
from halimede.config.engine import EngineConfig
from halimede.config.flags import Parser, model_name
from halimede.protocol.errors import LoadError

_FIXED = (*GATEWAY_FLAGS, *TRITON_FLAGS, "shutdown_timeout", "response_rate")


class _Refusing(Parser):
    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise LoadError((message or "--help is no setting").rpartition("error: ")[2].strip())


class LaunchLine:
    """The first line, and then what each upgrade gave. A later flag wins, and every --config is read again."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._running, self._layers = vars(args), [args.typed]

    def revise(self, words: list[str], whole: bool) -> tuple[EngineConfig, Callable[[], None]]:
        """A `Revise`."""
        from halimede.cli.serve import add_arguments, with_card

        first, plain = _Refusing(conflict_handler="resolve"), _Refusing(conflict_handler="resolve")
        add_arguments(first)
        add_launch_flags(plain, serves=True)
        plain.set_defaults(host=None, port=None, disable_log_requests=None)
        defaults = vars(plain.parse_args([]))
        layers = [None, words] if whole else [*self._layers, words]
        values: dict[str, Any] = defaults | {name: self._running[name] for name in _FIXED}
        for number, layer in enumerate(layers):
            if layer is None:
                continue
            parser = plain if number else first
            given = plain_words(layer, parser)
            args = parser.parse_args(given if number else with_card(first, given))
            args.model, args.model_argument = model_name(args), None
            values |= {name: value for name, value in vars(args).items() if value != defaults.get(name)}
        for name in _FIXED:
            if values[name] != self._running[name]:
                raise LoadError(f"--{name.replace('_', '-')}: changes only with a restart")

        def commit() -> None:
            self._layers = layers

        return launch_config(argparse.Namespace(**values)), commit
