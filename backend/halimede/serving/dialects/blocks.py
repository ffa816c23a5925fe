"""What the Responses and Messages APIs share: a reply is a row of blocks, each of reasoning, of text or of one call."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import to_json

from halimede.protocol import schema
from halimede.protocol.errors import Aborted, InvalidRequest
from halimede.serving.dialects.fields import REQUEST_FIELDS, taken
from halimede.serving.dialects.http import HttpDialect, Json, handover

_NO_PLACE_IN_THE_REPLY = ("n", "logprobs", "prompt_logprobs", "detokenize")


@dataclass
class ContentBlock:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    cut_off: bool = False  # by a limit on the output

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockDialect(HttpDialect[schema.GenerateRequest]):
    """A subclass writes the events of a stream, and the whole reply. One block is open at a time."""

    blocks: list[ContentBlock]
    usage: schema.Usage
    last: schema.ChoiceDelta  # the latest delta

    def read(self, body: Json, fields: Json) -> None:
        """`fields` are the request's so far. Whatever is left of `body` must be a sampling setting."""
        for name in _NO_PLACE_IN_THE_REPLY:
            if name in body:
                raise InvalidRequest(name, "is not supported")
        fields = {"include_reasoning": True} | fields | taken(body, *REQUEST_FIELDS, "include_reasoning")
        self.parse(schema.GenerateRequest, fields | {"sampling": body})
        self.streams, self.blocks, self._begun = self.request.stream, [], False

    def write(self, response: schema.Response) -> bytes:
        self.usage, (self.last,), streams = response["usage"], response["choices"], self.streams
        events = [self.start_once()] if streams else []
        for block, text in self._pieces(self.last):
            if not self.blocks or block.call_id or block.kind != self.blocks[-1].kind:
                events += [self.closed(self.blocks[-1])] if streams and self.blocks else []
                block.index = len(self.blocks)
                self.blocks.append(block)
                events += [self.opened(block)] if streams else []
            self.blocks[-1].pieces.append(text)
            events += [self.grown(self.blocks[-1], text)] if streams and text else []
        if self.last.get("finish_reason") == "abort":  # these APIs have no word for it
            raise Aborted
        if self.last.get("finish_reason") == "length":
            self.blocks[-1].cut_off = True
        if not streams:
            return to_json(self.whole() | handover(response))
        if response["final"]:
            events += [*map(self.closed, self.blocks[-1:]), self.ended()]
        return b"".join(events)

    def start_once(self) -> bytes:
        begun, self._begun = self._begun, True
        return b"" if begun else self.started()

    def _pieces(self, delta: schema.ChoiceDelta) -> list[tuple[ContentBlock, str]]:
        """In the order of writing: the rest of an open call came before anything else."""
        calls = [
            (ContentBlock("call", 0, call.get("id", ""), call.get("name", "")), call["arguments"])
            for call in delta.get("tool_calls", ())
        ]
        words = [(ContentBlock("reasoning", 0), delta.get("reasoning", "")), (ContentBlock("text", 0), delta["text"])]
        continued = bool(calls) and not calls[0][0].call_id
        pieces = [*calls[:continued], *(each for each in words if each[1]), *calls[continued:]]
        silent = not pieces and "finish_reason" in delta and not self.blocks  # clients expect one block at least
        return words[1:] if silent else pieces

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def started(self) -> bytes: ...

    @abstractmethod
    def opened(self, block: ContentBlock) -> bytes: ...

    @abstractmethod
    def grown(self, block: ContentBlock, text: str) -> bytes: ...

    @abstractmethod
    def closed(self, block: ContentBlock) -> bytes: ...

    @abstractmethod
    def ended(self) -> bytes: ...
