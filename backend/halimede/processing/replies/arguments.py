"""The ways of writing a call's arguments. Each can read them, write them, and give a grammar of the valid ones."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from halimede.processing import schemas
from halimede.processing.enforcement import flat_properties
from halimede.processing.lark import Lark
from halimede.processing.replies import values
from halimede.processing.replies.reader import GAP, SPACE, Reader, Reading, loose
from halimede.processing.tools import Function


class Call(Protocol):
    """What a call is read into."""

    function: Function | None

    def begin(self, name: str) -> bool:
        """False if no such function was offered."""

    def add(self, text: str) -> None:
        """The next piece of the arguments, as JSON."""


class Arguments(ABC):
    starts = ""  # a pattern for the first character, in a format that has no name before the arguments

    @abstractmethod
    def read(self, reader: Reader, call: Call) -> Reading[bool]:
        """Whether they were whole and well formed. Raising ValueError means False."""

    @abstractmethod
    def write(self, name: str, arguments: dict[str, Any]) -> str: ...

    @abstractmethod
    def rule(self, lark: Lark, function: Function) -> str: ...


class Json(Arguments):
    """`{"city": "Oslo"}`"""

    def read(self, reader: Reader, call: Call) -> Reading[bool]:
        pieces: list[str] = []

        def add(text: str) -> None:
            pieces.append(text)
            call.add(text)

        yield from reader.run(SPACE)
        if (yield from reader.peek()) != "{" or not (yield from values.scan(reader, add)):
            return False
        return isinstance(values.from_json("".join(pieces)), dict)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return values.to_json(arguments)

    def rule(self, lark: Lark, function: Function) -> str:
        return lark.json(function.parameters)


@dataclass(frozen=True)
class JsonWithName(Arguments):
    """`{"name": "weather", "arguments": {"city": "Oslo"}}`. Models also reorder keys, and add a type or an id."""

    key: str = "arguments"
    starts = r"\{"

    def read(self, reader: Reader, call: Call) -> Reading[bool]:
        early, streamed = None, False  # arguments that came before the name, or as a string
        yield from reader.match(GAP + self.starts)
        while member := (yield from reader.match(rf'{GAP}"(\w{{1,64}})"{GAP}:')):
            yield from reader.run(SPACE)
            own = member[1] in ("arguments", "parameters") and not streamed and not early
            if own and call.function and (yield from reader.peek()) == "{":
                if not (streamed := (yield from Json().read(reader, call))):
                    return False
            elif own or streamed or early or member[1] in ("name", "type", "id", "parameters"):
                pieces: list[str] = []
                if not (yield from values.scan(reader, pieces.append)):
                    return False
                value = values.from_json("".join(pieces))
                if own:
                    early = values.from_json(value) if isinstance(value, str) and value else value
                elif member[1] == "name" and not call.function and not (isinstance(value, str) and call.begin(value)):
                    return False
            else:
                return False
            if not (yield from reader.match(GAP + ",")):
                break
        closed = yield from reader.match(GAP + r"\}")
        if not streamed and closed and call.function and isinstance(early or {}, dict):
            call.add(values.to_json(early or {}))
            return True
        return streamed

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return values.to_json({"name": name, self.key: arguments})

    def rule(self, lark: Lark, function: Function) -> str:
        head = lark.literal(f'{{"name": "{function.name}", "{self.key}": ')
        return f'{head} {lark.json(function.parameters)} "}}"'


class _Pairs(Arguments):
    """Arguments that come one at a time, each after its key."""

    key: str
    separator: str
    closing: str

    @abstractmethod
    def _read_value(self, reader: Reader, call: Call, key: str) -> Reading[bool]: ...

    @abstractmethod
    def _write_pair(self, key: str, value: Any) -> str: ...

    @abstractmethod
    def _pair_rule(self, lark: Lark, key: str, schema: Any, root: dict[str, Any]) -> str: ...

    def read(self, reader: Reader, call: Call) -> Reading[bool]:
        comma = f"{GAP},?{GAP}" if self.separator else GAP
        marks, before = [comma + loose(self.closing), comma + loose(self.key)], "{"
        while found := (yield from reader.first(marks)):
            if found[0] == 0:
                call.add("{}" if before == "{" else "}")
                return True
            key = found[1]["key"].strip()
            call.add(f"{before}{values.to_json(key)}: ")
            before = ", "
            if not (yield from self._read_value(reader, call, key)):
                break
        return False

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return self.separator.join(self._write_pair(*pair) for pair in arguments.items()) + self.closing

    def rule(self, lark: Lark, function: Function) -> str:
        """In the schema's order. `first` is what may come while none has been written, and `rest` once one has."""
        first = rest = lark.literal(self.closing)
        properties, required = flat_properties(function.parameters)
        for key, schema in reversed(properties.items()):
            if schema is False and key not in required:
                continue
            written = key.join(re.split("KEY|WORD", self.key.replace("RAW", "true"))).strip()
            if not (found := re.fullmatch(loose(self.key), written)) or found["key"] != key:
                raise schemas.Unenforceable(f"this model's tool format cannot write the parameter {key!r:.80}")
            pair = lark.rule(self._pair_rule(lark, key, schema, function.parameters))
            first = lark.rule(f"{pair} {rest}" + ("" if key in required else f" | {first}"))
            rest = lark.rule(f"({lark.literal(self.separator)} {pair}){'' if key in required else '?'} {rest}")
        return first


@dataclass(frozen=True)
class Xml(_Pairs):
    """`<parameter=city>Oslo</parameter>`. A string is bare, so only the schema tells "1" from 1.

    Under a grammar, a string that has a pattern, a format or a length is written as JSON, since only that is enforced.
    """

    key: str
    value_end: str
    closing: str
    separator: str = ""

    def _read_value(self, reader: Reader, call: Call, key: str) -> Reading[bool]:
        assert call.function
        root = call.function.parameters
        schema = schemas.property_schema(root, key)
        types, quoted = schemas.types(schema, root), call.function.enforced and not schemas.bare_strings(schema, root)
        line = r"\n?" if self.key.endswith("\n") else ""
        follows = f"{loose(self.closing)}|{loose(self.key)}"  # else the end marker is part of the value
        end = rf"{line}{loose(self.value_end)}(?={GAP}(?:{follows}))"
        if line:
            yield from reader.match(r"\n")
        if "null" in types and (yield from reader.match(f"(?:null|None){end}")):
            call.add("null")
            return True
        if types - {"null"} == {"string"} and not quoted:
            call.add('"')
            if ended := (yield from reader.until([end], "\n<", lambda text: call.add(values.to_json(text)[1:-1]))):
                call.add('"')
            return bool(ended)
        pieces: list[str] = []
        if quoted:  # an end marker inside its quotes does not end it
            yield from values.scan(reader, pieces.append)
        if ended := (yield from reader.until([end], "\n<", pieces.append)):
            call.add(values.bare_as_json("".join(pieces), types, quoted))
        return bool(ended)

    def _head(self, key: str, raw: bool) -> str:
        return self.key.replace("RAW", json.dumps(raw)).replace("KEY", key)

    def _write_pair(self, key: str, value: Any) -> str:
        raw = isinstance(value, str)
        return self._head(key, raw) + (value if raw else values.to_json(value)) + self.value_end

    def _pair_rule(self, lark: Lark, key: str, schema: Any, root: dict[str, Any]) -> str:
        strings = schemas.bare_strings(schema, root)
        if not strings:
            value = f"{lark.json(schemas.standalone(schema, root))} {lark.literal(self.value_end)}"
        elif strings is True:
            after = self.value_end[len(self.value_end.rstrip()) :]
            value = f"{lark.text_through(self.value_end.strip())} {lark.literal(after)}"
        else:
            value = " | ".join(lark.literal(each + self.value_end) for each in strings)
        return f"{lark.literal(self._head(key, bool(strings)))} ({value})"


@dataclass(frozen=True)
class Literals(_Pairs):
    """`city="Oslo", days=2`. Under a grammar, values are JSON, which these notations' readers also take."""

    key: str
    separator: str
    closing: str
    quotes: tuple[str, ...]
    as_json: Callable[[str], str]
    dump: Callable[[Any], str]

    def _read_value(self, reader: Reader, call: Call, key: str) -> Reading[bool]:
        pieces: list[str] = []
        yield from reader.run(SPACE)
        if whole := (yield from values.scan(reader, pieces.append, self.quotes)):
            call.add(self.as_json("".join(pieces)))
        return whole

    def _write_pair(self, key: str, value: Any) -> str:
        return self.key.replace("WORD", key) + self.dump(value)

    def _pair_rule(self, lark: Lark, key: str, schema: Any, root: dict[str, Any]) -> str:
        value = lark.json(schemas.standalone(schema, root))
        strings = values.GEMMA_QUOTE in self.quotes and schemas.bare_strings(schema, root)
        if strings is True:
            value += f" | {lark.literal(values.GEMMA_QUOTE)} {lark.text_through(values.GEMMA_QUOTE)}"
        elif strings:
            value += "".join(f" | {lark.literal(self.dump(each))}" for each in strings if each != "null")
        return f"{lark.literal(self.key.replace('WORD', key))} ({value})"
