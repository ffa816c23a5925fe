"""Reads a reply with transformers' own parser, for a checkpoint that describes its format in `response_template`."""

from collections.abc import Mapping
from typing import Any

from halimede.config.engine import EngineConfig
from halimede.processing.chat.messages import REASONING_KEYS
from halimede.processing.replies import values
from halimede.processing.replies.parser import ReplyParser
from halimede.processing.tools import Function
from halimede.protocol.errors import LoadError

_BATCH = 4096  # the library copies the whole reply for each piece, so a long one is fed in pieces of this share of it


def chosen_source(config: EngineConfig, tokenizer_settings: Mapping[str, Any]) -> Any:
    """The checkpoint's `response_template`, if it has one and the flags choose it."""
    flags, source = {config.tool_call_parser, config.reasoning_parser}, tokenizer_settings.get("response_template")
    if "hf" in flags and not source:
        raise LoadError("the parser hf needs a response_template in the model's tokenizer_config.json")
    return source if "hf" in flags or flags == {"auto"} else None


class ResponseTemplate:
    def __init__(self, source: Any) -> None:
        try:
            from transformers.utils.chat_parsing import ResponseParser

            ResponseParser(source, prefix="")
        except Exception as error:  # an older transformers has no parser, and a newer one raises what it meets
            raise LoadError(f"tokenizer_config.json: response_template: {error!s:.300}") from None
        self.source, self.library_parser = source, ResponseParser
        self.has_calls = "tool_calls" in source["fields"]
        self.markers = repr(source["fields"]).replace("\\", "")  # holds the text of each special token that it names


class TemplateParser(ReplyParser):
    """A call is given once it is whole. From the first thing that the library cannot read, all is text."""

    def __init__(
        self,
        template: ResponseTemplate,
        functions: Mapping[str, Function],
        prompt: str,
        short_ids: bool,
        several: bool = True,
    ) -> None:
        super().__init__(short_ids)
        tools: list[Any] = [{"name": name, "parameters": function.parameters} for name, function in functions.items()]
        self._functions, self._field, self._several = functions, "", several
        self._unsaid = ""  # what the library has had, and has given nothing for
        self._batch: list[str] = []
        self._waiting = self._fed = 0
        try:
            self._library: Any = template.library_parser(template.source, prefix=prompt, tools=tools)
        except Exception:  # the caller's own start of the reply is malformed
            self._library = None
        for event in self._library.initial_events if self._library else ():
            self._field = "" if event["type"] == "region_close" else event["field"]

    def feed(self, text: str) -> None:
        self._batch.append(text)
        self._waiting += len(text)
        if self._waiting * _BATCH >= self._fed:
            self._read(last=False)

    def finish(self, cut_off: bool) -> None:
        self._read(last=False)
        self._read(last=True)
        self._said.flush()

    def _read(self, last: bool) -> None:
        text, tokens, was_thinking = "".join(self._batch), len(self._batch), self._field in REASONING_KEYS
        self._batch, self._waiting, self._fed = [], 0, self._fed + len(text)
        self._unsaid += text
        try:
            if self._library:
                events = self._library.finalize()[1] if last else self._library.feed(text)
                for event in events:
                    self._take_event(event, event is events[-1])
        except Exception:  # its content parsers raise whatever they meet
            self._library, self._field = None, ""
        if not self._library:
            self._said.add(self._unsaid)
            self._unsaid = ""
        self.reasoning_tokens += tokens * (was_thinking and self._field in REASONING_KEYS)

    def _take_event(self, event: dict[str, Any], last: bool) -> None:
        field = event["field"]
        self._field = "" if event["type"] == "region_close" else field
        if event["type"] == "region_open" and field in REASONING_KEYS:
            self._said.trim()
            self._thought.trim()
        elif event["type"] == "region_chunk" and field != "tool_calls":
            (self._thought if field in REASONING_KEYS else self._said).add(event["text"])
            self._unsaid = self._unsaid.partition(event["text"])[2]
        elif event["type"] == "region_close" and field != "content":
            if field == "tool_calls":
                self._take_calls(event["value"] if isinstance(event["value"], list) else [event["value"]])
            self._said.trim()
            self._unsaid = "" if last else self._unsaid

    def _take_calls(self, calls: list[Any]) -> None:
        found = []
        for call in calls:
            function = call.get("function", call)
            arguments = function.get("arguments") or {}
            arguments = values.from_json(arguments) if isinstance(arguments, str) else arguments
            if function["name"] not in self._functions or not isinstance(arguments, dict):
                raise ValueError("not a call")
            found.append((function["name"], values.to_json(arguments)))
        for name, text in found if self._several else found[:1]:
            self._begin_call(name)
            self._add_arguments(text)
            self.complete += 1
