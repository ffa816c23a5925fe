"""Tool calls in the Hermes (Qwen) and Llama 3 formats: the grammar that forces them, and the parser that finds them."""

import json
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from halimede.processing.grammar import check_tool_schemas, literal, schema_rule
from halimede.processing.tokenizer import Tokenizer
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.schema import GenerateRequest, ToolCallDelta

Functions = dict[str, dict[str, Any]]  # by name

MAX_TOOLS = 128

_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class ToolFormat:
    """A call is a JSON object with a name and arguments. Without an `opening`, calls can only start the reply."""

    opening: str
    closing: str
    arguments_key: str
    separator: str
    prefix: str = ""  # may come before the calls, and means nothing


HERMES = ToolFormat("<tool_call>", "</tool_call>", "arguments", "\n")
LLAMA3 = ToolFormat("", "", "parameters", "; ", prefix="<|python_tag|>")


def choose_format(setting: str, template: str) -> ToolFormat:
    if setting == "auto":
        return LLAMA3 if "ipython" in template and HERMES.opening not in template else HERMES
    return LLAMA3 if setting == "llama3_json" else HERMES


def read_tools(tools: list[dict[str, Any]]) -> Functions:
    """Each of OpenAI's tool definitions, checked, as its `function` by name."""
    if len(tools) > MAX_TOOLS:
        raise InvalidRequest("tools", f"has {len(tools)} entries, and the limit is {MAX_TOOLS}")
    functions: Functions = {}
    for place, tool in enumerate(tools):
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise InvalidRequest(f"tools.{place}", 'must be {"type": "function", "function": {...}}')
        name, parameters = function.get("name"), function.get("parameters") or {}
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name in functions:
            raise InvalidRequest(f"tools.{place}.function.name", "must be unique, and made of letters, digits and _-.:")
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InvalidRequest(f"tools.{place}.function.parameters", "must be the JSON schema of an object")
        functions[name] = function
    return functions


def offered_functions(request: GenerateRequest) -> Functions:
    """Those that the model may call, under the request's tool_choice."""
    functions, choice = read_tools(request.tools or []), request.tool_choice or "auto"
    if isinstance(choice, dict):
        name = choice["function"].get("name") if isinstance(choice.get("function"), dict) else None
        if not isinstance(name, str) or name not in functions:
            raise InvalidRequest("tool_choice", f"must name a function in tools (got {name!r:.80})")
        return {name: functions[name]}
    if choice == "required" and not functions:
        raise InvalidRequest("tool_choice", "needs tools")
    return {} if choice == "none" else functions


def describe_tools(tools: list[dict[str, Any]]) -> str:
    """Instructions for a model whose template has none."""
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = '{"name": FUNCTION_NAME, "arguments": ARGUMENTS_OBJECT}'
    return (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n"
        f"To call one, write:\n{HERMES.opening}\n{example}\n{HERMES.closing}"
    )


def tool_grammar(
    functions: Collection[dict[str, Any]], style: ToolFormat, tokenizer: Tokenizer, several: bool, otherwise: str | None
) -> str:
    """A Lark grammar of calls to these functions.

    `otherwise` is what the reply may be instead: a rule, or "TEXT" for anything. With None, it must call.
    """

    def marker(text: str) -> str:
        token = tokenizer.token_id(text)
        return literal(text) if token is None else f"<[{token}]>"

    rules = []
    for place, function in enumerate(functions):
        schema = {"type": "object"} | (function.get("parameters") or _NO_PARAMETERS)
        head = literal(f'{{"name": "{function["name"]}", "{style.arguments_key}": ')
        rules += [f'f{place}: {head} a{place} "}}"', f"a{place}: {schema_rule(schema, 'tools')}"]
    check_tool_schemas(function.get("parameters") or {} for function in functions)
    body = " | ".join(f"f{place}" for place in range(len(functions)))
    more = f"({literal(style.separator)} call)*" if several else ""
    if style.opening:
        rules += [f'body: "\\n" ({body}) "\\n" {marker(style.closing)}', f"call: {marker(style.opening)} body"]
    else:
        rules += [f"call: {body}"]
    prefix = f"{marker(style.prefix)}? " if tokenizer.token_id(style.prefix) is not None else ""
    start = f"{prefix}call {more}"

    if otherwise == "TEXT" and style.opening:
        # A lazy rule ends at the first opening, so no text can hold one that is not followed by a valid call.
        lazy = "[lazy]" if tokenizer.token_id(style.opening) is None else ""
        rules += [r"TEXT: /(.|\n)*/", "text: TEXT", f"lead{lazy}: TEXT {marker(style.opening)}"]
        start = f"text | lead body {more}"
    elif otherwise is not None:
        rules += ["other: " + (r"/\s*[^{\s](.|\n)*/" if otherwise == "TEXT" else otherwise)]
        start += " | other"
    return "\n".join([f"start: {start}", *rules])


class ToolParser:
    """Splits an output's text into content and calls, a character at a time, so that its pieces' sizes do not matter.

    Whatever does not turn out to be a call to one of `names` is content. Arguments stream once the name is known.
    """

    def __init__(self, style: ToolFormat, names: Collection[str]) -> None:
        self.calls = 0  # begun
        self.complete = 0
        self._style = style
        self._names = names
        self._content = ""  # not yet taken
        self._deltas: list[ToolCallDelta] = []
        self._spoke = False
        self._held = ""  # may yet be a marker, or the space around one
        self._object = ""  # the JSON object that is being read
        self._depth = 0
        self._in_string = self._escaped = self._in_arguments = False

    def feed(self, text: str) -> None:
        for character in text:
            if self._depth:
                self._read_object(character)
            else:
                self._read_text(character)

    def finish(self) -> None:
        if self.calls == self.complete and (self._object or not self.calls):
            self._release(len(self._held))
            self._content += self._object

    def take(self) -> tuple[str, list[ToolCallDelta]]:
        """The content and the call deltas since the last take."""
        taken = self._content, self._deltas
        self._content, self._deltas = "", []
        return taken

    def _read_text(self, character: str) -> None:
        style = self._style
        self._held += character
        while self._held:
            rest = self._held.lstrip(" \t\r\n;" if self.calls else None)
            noise = style.closing if self.calls and style.closing else "" if self._spoke else style.prefix
            if noise and rest == noise:
                self._held = ""
                return
            if rest.startswith(style.opening) and (style.opening or not self._spoke):
                rest = rest[len(style.opening) :].lstrip()
                if rest == "{":
                    self._held, self._object, self._depth = self._held[:-1], "{", 1
                if rest in ("", "{"):
                    return
            elif style.opening.startswith(rest):
                return
            if noise.startswith(rest):
                return
            self._release(1)

    def _release(self, count: int) -> None:
        self._content += self._held[:count]
        self._held, self._spoke = self._held[count:], True

    def _read_object(self, character: str) -> None:
        self._object += character
        if self._in_arguments:
            self._add_arguments(character)
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character == '"':
            self._in_string = True
        elif character == "{":
            self._depth += 1
            head = _HEAD.fullmatch(self._object) if self._depth == 2 else None
            if head and head[1] in self._names:
                self._begin_call(head[1], "{")
                self._in_arguments = True
        elif character == "}":
            self._depth -= 1
            self._in_arguments &= self._depth > 1
            if not self._depth:
                self._end_object()

    def _end_object(self) -> None:
        if self.calls == self.complete:  # no call was begun: its keys are in another order, or it is not one
            try:
                value = json.loads(self._object)
                arguments = value.pop("arguments", None) or value.pop("parameters", None) or {}
                is_call = value.get("name") in self._names and value.keys() <= {"name", "type", "parameters"}
            except (ValueError, TypeError, RecursionError):
                is_call = False
            if is_call:
                text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                self._begin_call(value["name"], text.encode(errors="backslashreplace").decode())
            else:
                self._held += self._object
                self._release(len(self._held))
        self.complete = self.calls
        self._held = self._object = ""

    def _begin_call(self, name: str, arguments: str) -> None:
        identity = f"call_{secrets.token_hex(12)}"
        self._deltas.append({"index": self.calls, "id": identity, "name": name, "arguments": arguments})
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        if self._deltas:
            self._deltas[-1]["arguments"] += text
        else:
            self._deltas.append({"index": self.calls - 1, "arguments": text})
