"""What a chat template can show, and in which format, found by rendering small conversations with it."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from halimede.config.engine import EngineConfig
from halimede.processing.chat.messages import REASONING_KEYS, Message
from halimede.processing.replies.formats import (
    REASONING_FORMATS,
    THINK,
    TOOL_ALIASES,
    TOOL_FORMATS,
    ReasoningFormat,
    ToolFormat,
)
from halimede.processing.replies.parser import FormatParser, Thinking
from halimede.processing.tools import read_tools

IdStyle = Callable[[str, str, int], str]  # from a call's id, name and number in the conversation

_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_TOOLS: list[Message] = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in ("probe_called", "probe_offered")
]
_USER: Message = {"role": "user", "content": "probe question"}


def own_id(identity: str, name: str, number: int) -> str:
    return identity


def nine_characters(identity: str, name: str, number: int) -> str:
    """Mistral's."""
    fits = re.fullmatch("[A-Za-z0-9]{9}", identity[-9:])
    return identity[-9:] if fits else hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:9]


def _numbered(identity: str, name: str, number: int) -> str:
    """Kimi's, whose template writes the id in place of the name."""
    return f"functions.{name}:{number}"


@dataclass
class Traits:
    family: str | None = None  # of tool calls; None if the template has none that we know
    variants: tuple[ToolFormat, ...] = TOOL_FORMATS["hermes"]  # the one that it writes comes first
    reasoning: ReasoningFormat | None = None
    shows_system: bool = True
    shows_system_before_results: bool = True  # Mistral Nemo's has it only when the user spoke last
    shows_developer: bool = False
    shows_tools: bool = False
    shows_calls: bool = False
    shows_several_calls: bool = False  # in one message
    shows_calls_beside_text: bool = True
    shows_results: bool = False
    reasoning_in_text: bool = False  # it has no key for past reasoning, but takes it at the start of the content
    string_arguments: bool = False
    call_id: IdStyle = own_id


def find_traits(render: Callable[..., str], source: str, config: EngineConfig) -> Traits:
    """`render` takes messages and the template's variables. The parser flags win over what is found."""
    probe, traits = _Probe(render), Traits()
    if prompt := probe.text([_USER]):
        shown = probe.text([{"role": "system", "content": "probe rule"}, _USER])
        traits.shows_system = "probe rule" in shown or "probe question" not in prompt
    if "developer" in source:
        traits.shows_developer = "probe rule" in probe.text([{"role": "developer", "content": "probe rule"}, _USER])
    if "tool" in source:
        _find_tools(probe, source, traits)
    if (name := TOOL_ALIASES.get(config.tool_call_parser, config.tool_call_parser)) in TOOL_FORMATS:
        traits.variants = traits.variants if name == traits.family else TOOL_FORMATS[name]
        traits.family = name

    style = traits.reasoning = reasoning_format(source, config)
    if style and not style.answer and not prompt.rstrip().endswith((style.opening, style.closing)):
        thought = dict.fromkeys(REASONING_KEYS, "probe thought")
        if "probe thought" not in probe.turn({"role": "assistant", "content": "probe answer", **thought}):
            inline = {"role": "assistant", "content": f"{style.opening}probe thought{style.closing}probe answer"}
            traits.reasoning_in_text = probe.turn(inline).startswith(inline["content"])
    return traits


def reasoning_format(source: str, config: EngineConfig) -> ReasoningFormat | None:
    found = (style for style in REASONING_FORMATS.values() if style.opening in source)
    return REASONING_FORMATS.get(config.reasoning_parser) or next(found, THINK if THINK.closing in source else None)


def _find_tools(probe: "_Probe", source: str, traits: Traits) -> None:
    found = []  # for each way of giving a call that the template shows: how well it did, and the traits
    for call_id, strings, text in product((own_id, nine_characters, _numbered), (False, True), ("", None)):
        if "probe value" in (turn := probe.turn(_calling(1, call_id, strings, text))):
            family, variants = _family_of(turn)
            found.append(((family is not None, "probe_called" in turn), family, variants, call_id, strings, text))
            if family:
                break
    history = [_USER]
    if found:
        _, traits.family, traits.variants, traits.call_id, traits.string_arguments, text = max(
            found, key=lambda each: each[0]
        )
        ways = traits.call_id, traits.string_arguments
        traits.shows_calls = True
        traits.shows_calls_beside_text = text is not None
        traits.shows_several_calls = probe.turn(_calling(2, *ways, text)).count("probe value") == 2
        history = [_USER, _calling(1, *ways, text)]
    identity = traits.call_id(f"call_{0:024}", "probe_called", 0)
    result = {"role": "tool", "tool_call_id": identity, "name": "probe_called", "content": "probe result"}
    whole = probe.text([*history, result] if found else [_USER, {"role": "assistant", "content": "?"}, result], _TOOLS)
    if found and whole:
        shown = probe.text([{"role": "system", "content": "probe rule"}, *history, result], _TOOLS)
        traits.shows_system_before_results = "probe rule" in shown
    traits.shows_tools = re.search("probe_offered|^probe_called", probe.text([_USER], _TOOLS) + whole) is not None
    traits.shows_results = "probe result" in whole and (traits.shows_calls or traits.shows_tools)
    if not found:
        hinted = ((name, style) for name, each in TOOL_FORMATS.items() for style in each if style.hint)
        if first := next(((name, style) for name, style in hinted if str(style.hint) in source), None):
            traits.family, traits.variants = first[0], _first(first[1], TOOL_FORMATS[first[0]])


def _calling(count: int, call_id: IdStyle, strings: bool, text: str | None) -> Message:
    arguments = {"a": "probe value"}
    function = {"name": "probe_called", "arguments": json.dumps(arguments) if strings else arguments}
    ids = [call_id(f"call_{number:024}", "probe_called", number) for number in range(count)]
    calls = [{"id": identity, "type": "function", "function": function} for identity in ids]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def _family_of(turn: str) -> tuple[str | None, tuple[ToolFormat, ...]]:
    """The format in which this text is the probe's call. One that has its spaces right too is preferred."""
    call = "probe_called", {"a": "probe value"}
    matches: list[tuple[bool, int, str, tuple[ToolFormat, ...]]] = []
    for family, variants in TOOL_FORMATS.items():
        for style in variants:
            parser = FormatParser([style], read_tools(_TOOLS), THINK, Thinking.MAY_OPEN)
            parser.feed(turn)
            parser.finish(cut_off=False)
            calls = parser.take()[2]
            if parser.complete == len(calls) == 1 and (calls[0]["name"], json.loads(calls[0]["arguments"])) == call:
                matches.append((style.write([call]) not in turn, len(matches), family, _first(style, variants)))
    return min(matches)[2:] if matches else (None, TOOL_FORMATS["hermes"])


def _first(style: ToolFormat, variants: tuple[ToolFormat, ...]) -> tuple[ToolFormat, ...]:
    return (style, *(each for each in variants if each is not style))


class _Probe:
    def __init__(self, render: Callable[..., str]) -> None:
        self._render = render

    def text(self, messages: list[Message], tools: list[Message] | None = None, prompt: bool = True) -> str:
        """Empty if the template refuses. One for images may want each content as a list of parts."""
        as_parts = [m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages]
        texts: list[str] = []
        for attempt in (messages, as_parts):
            try:
                texts.append(self._render(attempt, tools=tools, add_generation_prompt=prompt))
            except Exception:  # a template is a program, and may fail in any way
                continue
            if "probe question" in texts[-1]:
                return texts[-1]
        return texts[0] if texts else ""

    def turn(self, message: Any) -> str:
        """What follows the question when the assistant answers with this: as the model would write it, if possible."""
        prompt, whole = self.text([_USER], _TOOLS), self.text([_USER, message], _TOOLS, prompt=False)
        return whole.removeprefix(prompt) if prompt and whole.startswith(prompt) else whole.split("probe question")[-1]
