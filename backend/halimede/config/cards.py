"""Card profiles: how to serve on an accelerator card, and how to start the reference that it is compared with.

A profile is YAML in Halimede's own layout (configs/cards), or in that of the cards' testing platform.
"""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from halimede.config.devices import VENDORS
from halimede.config.text import ENCODING_FLAG, parsing_yaml, read_text, reading
from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.protocol.params import SamplingParams

VERSION = 1
LANGUAGES = ("en", "zh")
APIS = ("completion", "chat")

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "repetition_penalty")
_SHARED_KEYS = ("label", "api", "lang", "max_model_len", "max_tokens", *_SAMPLING_KEYS)


@dataclass(frozen=True)
class Launch:
    """The arguments and environment of one `halimede serve`."""

    model: str | None = None
    flags: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def from_words(words: Sequence[str]) -> "Launch":
        """Of a command line. A program at its start, such as `vllm serve`, and NAME=VALUE before that, may be there."""
        rest, env = list(words), {}
        while rest and (setting := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", rest[0], re.DOTALL)):
            env[setting[1]] = setting[2]
            del rest[0]
        if rest[1:2] == ["-m"]:  # python -m vllm.entrypoints.openai.api_server
            del rest[:2]
            del rest[: 2 if rest[1:2] == ["serve"] else 1]
        elif rest[1:2] == ["serve"] and not rest[0].startswith("-"):
            del rest[:2]
        elif rest and rest[0].endswith(".sh"):
            del rest[0]
        model = rest.pop(0) if rest and not rest[0].startswith("-") else None
        rest = [part for word in rest for part in (word.split("=", 1) if word.startswith("--model=") else [word])]
        if model is None and "--model" in rest[:-1]:
            at = rest.index("--model")
            model, rest = rest[at + 1], rest[:at] + rest[at + 2 :]
        return Launch(model, tuple(rest), env)

    def overridden(self, other: "Launch") -> "Launch":
        return Launch(other.model or self.model, self.flags + other.flags, self.env | other.env)


@dataclass(frozen=True)
class Card:
    name: str
    label: str
    device: str
    api: str | None  # None: chat where the model has a template
    lang: str | None  # None: every language
    max_tokens: int | None
    sampling: dict[str, float]
    sut: Launch
    ref: Launch | None
    idle: tuple[str, ...]  # the keys that have no effect

    def serving(self) -> Launch:
        """The system under test, with the card's sampling as the default of its requests."""
        defaults = self.sampling | ({"max_new_tokens": self.max_tokens} if self.max_tokens else {})
        flags = tuple(f"--{name.replace('_', '-')}={value}" for name, value in defaults.items())
        return Launch(flags=flags).overridden(self.sut)


def profiles() -> list[Path]:
    """A wheel carries them inside the package. A checkout has them in configs/."""
    packaged = Path(__file__).with_name("profiles")
    folder = packaged if packaged.is_dir() else Path(__file__).parents[3] / "configs" / "cards"
    return sorted(folder.glob("*.yaml"), key=lambda path: path.stem.lower())


def find_card(name: str, encoding: str | None = None) -> Card:
    """By a file's path, or by a profile's name or label in any letter case and punctuation."""
    if os.path.isfile(path := Path(os.path.expanduser(name))):
        return read_card(path, encoding)
    cards = [read_card(profile) for profile in profiles()]
    for card in cards:
        if _plain(name) in (_plain(card.name), _plain(card.label)):
            return card
    raise LoadError(f"--card: {name!r} is neither a file nor one of {', '.join(card.name for card in cards)}")


def read_card(path: Path, encoding: str | None = None) -> Card:
    with reading(path):
        text = read_text(path, encoding, ENCODING_FLAG)
        with parsing_yaml():
            root = yaml.compose(text, yaml.BaseLoader)  # nodes know their line, and stay text
        if root is None:
            raise ValueError("is empty")
        return _card(path.stem, root)


def _card(name: str, root: yaml.Node) -> Card:
    keys = _mapping(root)
    own = "version" in keys
    if own and _text(keys["version"]) != str(VERSION):
        raise _problem(keys["version"], f"version: this release reads version {VERSION}")
    sut_key, ref_key = ("sut", "ref") if own else ("sut_config", "ref_config")
    if sut_key not in keys:
        raise _problem(root, "a profile needs `version: 1` and `sut`, or the testing platform's `sut_config`")
    idle = _unknown(keys, (*_SHARED_KEYS, "version", sut_key, ref_key), own)

    length = _count(keys, "max_model_len")
    shared = Launch(env={"MAX_MODEL_LEN": str(length)} if length else {})
    sides, devices = {}, {}
    for key in (sut_key, ref_key):
        if key in keys:
            side = _mapping(keys[key])
            side |= _mapping(side.pop("values")) if "values" in side and not own else {}
            idle += [f"{key}.{each}" for each in _unknown(side, ("device", "command", "env"), own)]
            if "command" not in side:
                raise _problem(keys[key], f"{key}: needs a command")
            devices[key] = device = _choice(side, "device", ["auto", *VENDORS])
            base = Launch(flags=("--device", device) if device else (), env=_environment(side.get("env")))
            sides[key] = shared.overridden(base).overridden(Launch.from_words(_words(side["command"])))

    return Card(
        name=name,
        label=_text(keys["label"]) if "label" in keys else name,
        device=devices[sut_key] or "auto",
        api=_choice(keys, "api", APIS),
        lang=_choice(keys, "lang", LANGUAGES),
        max_tokens=_count(keys, "max_tokens"),
        sampling={key: _sampling_value(key, keys[key]) for key in _SAMPLING_KEYS if key in keys},
        sut=sides[sut_key],
        ref=sides.get(ref_key),
        idle=tuple(idle),
    )


def _words(node: yaml.Node) -> list[str]:
    """A command as one text or as a list. Where a list lost a line break, an item holds several words."""
    try:
        if not isinstance(node, yaml.SequenceNode):
            return shlex.split(_text(node).replace("\\\n", " "))
        words = []
        for index, item in enumerate(map(_text, node.value)):
            several = index == 0 or item.startswith("-") or re.search(r"\s-(\s|-?[a-z])", item)
            is_data = "{" in item or "\n" in item  # JSON, or a chat template
            words += [word for word in shlex.split(item) if word != "-"] if several and not is_data else [item]
    except ValueError as error:
        raise error if str(error).startswith("line ") else _problem(node, f"command: {error}") from None
    return words


def _environment(node: yaml.Node | None) -> dict[str, str]:
    """A mapping, or Kubernetes' list of name and value."""
    pairs = []
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            if "name" not in (entry := _mapping(item)) or entry.keys() - {"name", "value"}:
                raise _problem(item, "env: each entry needs a name and a value, and nothing else")
            pairs.append((entry["name"], _text(entry["value"]) if "value" in entry else ""))
    elif node is not None:
        _mapping(node)
        pairs = [(name, _text(value)) for name, value in node.value]
    for name, _ in pairs:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", _text(name)):
            raise _problem(name, f"env: {_text(name)!r:.80} is not a valid variable")
    return {_text(name): value for name, value in pairs}


def _mapping(node: yaml.Node) -> dict[str, yaml.Node]:
    """By keys in lower case. A key with no value counts as absent."""
    if not isinstance(node, yaml.MappingNode):
        raise _problem(node, "expected keys and values, such as `lang: en`")
    keys = {}
    for key, value in node.value:
        if (name := _text(key).lower().replace("-", "_")) in keys or name == "<<":
            raise _problem(key, "merge keys are not supported" if name == "<<" else f"{name}: is given twice")
        keys[name] = value
    return {name: value for name, value in keys.items() if value.value not in ("", "~", "null")}


def _unknown(keys: dict[str, yaml.Node], known: Sequence[str], refuse: bool) -> list[str]:
    names = [name for name in keys if name not in known]
    if names and refuse:
        raise _problem(keys[names[0]], f"{names[0]}: is not one of {', '.join(known)}")
    return names


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _problem(node, "expected a single value")
    if re.search("[\0\ud800-\udfff]", node.value):
        raise _problem(node, "must be valid Unicode, with no NUL")
    return node.value.strip()


def _choice(keys: dict[str, yaml.Node], name: str, choices: Sequence[str]) -> str | None:
    value = _text(keys[name]).lower() if name in keys else None
    if value is not None and value not in choices:
        raise _problem(keys[name], f"{name}: must be one of {', '.join(choices)} (got {value!r:.80})")
    return value


def _count(keys: dict[str, yaml.Node], name: str) -> int | None:
    if name in keys and not re.fullmatch(r"0*[1-9][0-9]{0,8}", value := _text(keys[name])):
        raise _problem(keys[name], f"{name}: must be a whole number above 0 (got {value!r:.80})")
    return int(_text(keys[name])) if name in keys else None


def _sampling_value(name: str, node: yaml.Node) -> Any:
    try:
        return getattr(SamplingParams(**{name: _text(node)}), name)
    except InvalidRequest as error:
        raise _problem(node, f"{name}: {error.message}") from None


def _problem(node: yaml.Node, cause: str) -> ValueError:
    return ValueError(f"line {node.start_mark.line + 1}: {cause}")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
