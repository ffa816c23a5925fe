"""Finds what a Responses request refers to: earlier turns, and single items.

An item's id is a prefix, its response's 32 digits and its place, so the store needs no index of items.
"""

import re
from typing import Any

from pydantic_core import from_json, to_json

from halimede.protocol.errors import InvalidRequest
from halimede.protocol.schema import MAX_JSON_BYTES, MAX_MESSAGES
from halimede.serving.dialects.fields import members, objects, string
from halimede.serving.dialects.http import Json
from halimede.serving.dialects.store import Entry, History

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]+")
_MAX_BYTES = MAX_JSON_BYTES // 2  # of all that one request refers to


class Recall:
    """One request's."""

    def __init__(self, history: History) -> None:
        self._history, self._bytes = history, 0
        self._items: dict[str, dict[str, Json]] = {}  # by response, then by id

    def resolve(self, given: Any) -> list[Json]:
        """The input, as items with no references."""
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        return [self._item(where, item) if is_reference(item) else item for where, item in objects(given, "input")]

    def turns(self, name: Any) -> list[Json]:
        """The inputs and outputs of a response and of all before it, the oldest first."""
        if not isinstance(name, str | None):
            raise InvalidRequest("previous_response_id", "must be a string")
        turns: list[list[Json]] = []
        while name is not None:
            if (entry := self._history.get(name)) is None:
                raise InvalidRequest(
                    "previous_response_id", "an earlier turn: " * bool(turns) + self._history.missing(name)
                )
            response = from_json(entry.response)
            turns.append(input_items(name, entry) + response["output"])
            self._count(len(entry.items) + len(to_json(response["output"])), "previous_response_id")
            if len(turns) > MAX_MESSAGES:
                raise InvalidRequest("previous_response_id", f"has more than {MAX_MESSAGES} turns before it")
            name = response["previous_response_id"]
        return [item for turn in reversed(turns) for item in turn]

    def _item(self, where: str, reference: Json) -> Json:
        wanted = string(reference, "id", where)
        name = f"resp_{found[1]}" if (found := _ITEM_ID.fullmatch(wanted)) else ""
        if name not in self._items and (entry := self._history.get(name)):
            items = input_items(name, entry) + from_json(entry.response)["output"]
            self._items[name] = {item["id"]: item for item in items}
        if (item := self._items.get(name, {}).get(wanted)) is None:
            raise InvalidRequest(f"{where}.id", self._history.missing(wanted))
        self._count(len(to_json(item)), where)
        return item

    def _count(self, size: int, field: str) -> None:
        self._bytes += size
        if self._bytes > _MAX_BYTES:
            raise InvalidRequest(field, f"refers to more than the limit of {_MAX_BYTES} bytes")


def is_reference(item: Any) -> bool:
    return isinstance(item, dict) and (
        item.get("type") == "item_reference" or (not item.get("type") and "role" not in item and "id" in item)
    )


def input_items(name: str, entry: Entry) -> list[Json]:
    """As OpenAI lists them: each with a type and an id, and a message's content in parts."""
    items = []
    for place, item in enumerate(from_json(entry.items)):
        item |= {"type": item.get("type") or "message", "id": f"in_{name.removeprefix('resp_')}{place:x}"}
        if item["type"] == "message" and isinstance(text := item["content"], str):
            said = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
            item["content"] = [{**said, "text": text}]
        items.append({"status": "completed"} | item)
    return items


def page_of(items: list[Json], query: dict[str, str]) -> Json:
    """The newest come first, unless `order` says otherwise."""
    given = members(query, "query", "after", "limit", "order", "include", "include[]")
    order, limit = given.get("order", "desc"), given.get("limit", "20")
    if order not in ("asc", "desc"):
        raise InvalidRequest("order", "must be asc or desc")
    if limit not in map(str, range(1, 101)):
        raise InvalidRequest("limit", "must be from 1 to 100")
    items = items if order == "asc" else items[::-1]
    if "after" in given:
        if given["after"] not in (ids := [item["id"] for item in items]):
            raise InvalidRequest("after", "is none of this response's input items")
        items = items[ids.index(given["after"]) + 1 :]
    page = items[: int(limit)]
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    return {"object": "list", "data": page, **ends, "has_more": len(items) > len(page)}
