"""The models behind a gateway, found by name as they are loaded and unloaded."""

import asyncio
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from dataclasses import dataclass
from typing import Protocol

from halimede.protocol import schema
from halimede.protocol.caller import Caller
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError

ANSWER_SECONDS = 10.0  # for health and metrics
_FRESH_SECONDS = 1.0
_INSTANCE_TRIES = 8  # for each instance; Triton gives a call to any of a model's


class UnknownModel(Exception):
    pass


class EngineClient(Protocol):
    """`AsyncClient` for Triton, or `LocalClient`. Closing a call's generator cancels its work."""

    @property
    def fixed(self) -> bool:
        """Whether it is for one model, and not for all of a repository's."""

    async def models(self) -> dict[str, "EngineClient"]:
        """A client of each model that is loaded, by Triton's name for it."""

    def call(self, call: schema.AnyRequest, caller: Caller = ...) -> AsyncGenerator[schema.Response, None]: ...

    async def close(self) -> None: ...


@dataclass(eq=False)
class Served:
    client: EngineClient
    description: schema.Description
    names: list[str]  # those that are listed
    other_names: list[str]
    triton_name: str

    @property
    def adapters(self) -> dict[str, str]:
        """The path of each LoRA adapter, by its name."""
        return use["paths"] if (use := self.description.get("adapters")) else {}

    def claims(self, name: str | None) -> bool:
        """Whether its operator gave it this name, or gave it to one of its adapters."""
        about = self.description
        given = [about["name"], *about["aliases"]] if about["exact_name"] else about["aliases"]
        return name in self.names or name in given or name in self.adapters

    def listed_as(self, name: str | None) -> str:
        return name if name and (name in self.names or name in self.adapters) else self.names[0]

    def names_for(self, allowed: Collection[str] | None) -> list[str]:
        """Those that a caller who may use these is shown. Any of the model's own names allows all of them."""
        if allowed is None:
            return [*self.names, *self.adapters]
        own = self.names * any(name in allowed for name in (*self.names, *self.other_names))
        return [*own, *(name for name in self.adapters if name in allowed)]

    async def instances(self) -> list[schema.Description]:
        """A fresh description of each of the model's instances that answers."""
        found, count = {self.description["instance"][0]: self.description}, self.description["instance"][1]
        for _ in range(_INSTANCE_TRIES * count):
            if len(found) < count:
                described = await _describe(self.client)
                found[described["instance"][0]] = described
        return list(found.values())


class Models:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._served: list[Served] = []
        self._ever: set[str] = set()  # every name that a model has had
        self._read_at = 0.0
        self._reading: asyncio.Task[list[Served]] | None = None

    async def read(self) -> list[Served]:
        """All that answer now, which is at least one. Callers that come together share the asking."""
        return await asyncio.shield(self._start_reading())

    async def refresh(self) -> None:
        """After a change, which a reading that is under way may have missed."""
        for _ in range(2):
            await self.read()

    async def find(self, name: str | None, allowed: Collection[str] | None = None) -> Served:
        """To a caller with a list of `allowed` names, other models and adapters do not exist."""
        found = await self._find(name)
        if found and (allowed is None or found.listed_as(name) in found.names_for(allowed)):
            return found
        listed = (
            ", ".join(repr(each) for served in self._served for each in served.names_for(allowed))
            or "none for this key"
        )
        if not name:
            raise InvalidRequest("model", f"is required, since this server has several: {listed}")
        raise UnknownModel(f"the model {name!r:.200} does not exist; this server has {listed}")

    async def _find(self, name: str | None) -> Served | None:
        """A name that is known waits for nothing. A lone model that has no served name answers to any."""
        stale = not self._client.fixed and time.monotonic() - self._read_at > _FRESH_SECONDS
        if found := self._named(name):
            if stale:
                self._start_reading()
            return found
        if stale or not self._lone(name):
            await self.read()
        return self._named(name) or self._lone(name)

    async def check_free(self, name: str, wanting: Served) -> None:
        """For an adapter's name. Raises InvalidRequest if requests for it already go to another model."""
        await self.refresh()
        for served in self._served:
            if served.triton_name != wanting.triton_name and (served.claims(name) or name in served.other_names):
                raise InvalidRequest("lora_name", f"{name!r:.80} is taken by the model {served.triton_name!r}")

    def _named(self, name: str | None) -> Served | None:
        """Triton's own name for a model counts last, unless an adapter of another model has it too."""
        found = [each for each in self._served if each.claims(name)]
        if not found or any(name in each.adapters for each in found):
            found += [each for each in self._served if name in each.other_names and each not in found]
        if len(found) > 1:
            models = " and ".join(repr(each.triton_name) for each in found)
            problem = f"{name!r:.200} is the name of a model or an adapter in each of Triton's models {models}"
            raise InvalidRequest("model", f"{problem}; rename one of them")
        return found[0] if found else None

    def _lone(self, name: str | None) -> Served | None:
        """Not while another model has only been unloaded: its clients must not get this one's answers."""
        if len(self._served) != 1 or (name in self._ever and not self._client.fixed):
            return None
        about = self._served[0].description  # with adapters, a wrong name must not get the base model's answer
        return self._served[0] if not name or not (about["exact_name"] or about.get("adapters")) else None

    def _start_reading(self) -> "asyncio.Task[list[Served]]":
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody need wait
        return self._reading

    async def _read(self) -> list[Served]:
        clients = await self._client.models()
        answers = await asyncio.gather(*map(_describe, clients.values()), return_exceptions=True)
        served: list[Served] = []
        for (own, client), described in zip(clients.items(), answers, strict=True):
            if not isinstance(described, BaseException):
                taken = any(described["name"] in each.names for each in served)
                plain = (described["exact_name"] or len(clients) == 1) and not taken
                names = [described["name"], *described["aliases"]] if plain else [own]
                others = [] if self._client.fixed else [own, described["name"]]
                served.append(Served(client, described, names, others, own))
        if not served:
            raise next(each for each in answers if isinstance(each, BaseException))
        self._served, self._read_at = served, time.monotonic()
        self._ever |= {name for each in served for name in (*each.names, *each.other_names)}
        return served


async def _describe(client: EngineClient) -> schema.Description:
    async def ask() -> schema.Response:
        async with aclosing(client.call(schema.DescribeRequest(memory=False))) as replies:
            return await anext(replies)

    try:
        return (await asyncio.wait_for(ask(), ANSWER_SECONDS))["description"]
    except asyncio.TimeoutError:
        raise RequestError(ErrorKind.UNAVAILABLE, "the engine does not answer") from None
    except RequestError as error:
        if error.kind is not ErrorKind.INTERNAL:
            raise
        raise RequestError(ErrorKind.UNAVAILABLE, f"the engine does not answer: {error.message}") from None
