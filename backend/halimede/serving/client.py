"""gRPC clients of Halimede's own form. They need neither torch nor the model's files.

Each call is a stream of its own, so leaving a call cancels its work and nothing else. Every failure is a RequestError.
"""

import asyncio
import secrets
import struct
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

import grpc
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from halimede.protocol import groups, schema, wire
from halimede.protocol.caller import ID_PARAMETER, NOBODY, Caller
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.large_json import HEAVY_BYTES, HEAVY_VALUES
from halimede.serving.inbox import Inbox

PROBE_SECONDS = 5.0  # of silence from Triton, after which AsyncClient asks whether it lives
LOST_SECONDS = 15.0  # for the answer

_LOOKUP_SECONDS = 10.0
_CANCEL_TRIES = 32  # Triton gives each to any one of the model's instances
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 200),  # so that a restarted server is found again at once
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel is a new connection
    ("grpc.keepalive_time_ms", 330_000),  # Triton drops a client that pings a silent stream more often than each 300 s
    ("grpc.http2.max_pings_without_data", 0),  # no limit
]
_KINDS = {
    grpc.StatusCode.UNAVAILABLE: ErrorKind.UNAVAILABLE,
    grpc.StatusCode.CANCELLED: ErrorKind.UNAVAILABLE,  # by a server that shuts down
    grpc.StatusCode.DEADLINE_EXCEEDED: ErrorKind.DEADLINE,
}


class _Model(NamedTuple):
    name: str
    shape: list[int]  # a model with MindIE's configuration has a batch axis as well


class Client:
    """Blocking and thread-safe. `url` is Triton's gRPC host:port; `model` may be left out if it serves only one."""

    def __init__(self, url: str, model: str | None = None) -> None:
        self.url = url
        self._wanted = model
        self._channel = grpc.insecure_channel(url, _CHANNEL_OPTIONS)
        self._stub = GRPCInferenceServiceStub(self._channel)

    @property
    def model(self) -> str:
        """The Triton model's name."""
        return self._target.name

    @cached_property
    def _target(self) -> _Model:
        return _find_model(self._stub, self.url, self._wanted)

    def call(self, call: schema.AnyRequest, timeout: float | None = None) -> Generator[schema.Response, None, None]:
        stream = self._stub.ModelStreamInfer(iter([_request(self._target, call)]), timeout)
        try:
            with _grpc_errors(self.url):
                for response in stream:
                    if data := _content(response):
                        reply = wire.decode_response(data)
                        if reply["final"]:
                            next(stream, None)  # let the stream end, so that nothing is left to cancel
                        yield reply
                        if reply["final"]:
                            return
        finally:
            stream.cancel()
        raise _cut_short(self.url)

    def ask(self, call: schema.AnyRequest, timeout: float | None = None) -> schema.Response:
        """The only reply to a call that does not stream."""
        (reply,) = self.call(call, timeout)
        return reply

    def describe(self) -> schema.Description:
        return self.ask(schema.DescribeRequest(), _LOOKUP_SECONDS)["description"]

    def tokenize(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        ids: list[list[int]] = []
        for start in range(0, len(texts), schema.MAX_PROMPTS):
            batch = texts[start : start + schema.MAX_PROMPTS]
            ids += self.ask(schema.TokenizeRequest(prompts=[*batch], add_special_tokens=add_special_tokens))[
                "token_ids"
            ]
        return ids

    def tokenize_chat(self, conversation: list[dict[str, Any]]) -> list[int]:
        return self.ask(schema.TokenizeRequest(messages=conversation))["token_ids"][0]

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        call = schema.DetokenizeRequest(
            token_ids=[int(token) for token in token_ids], skip_special_tokens=skip_special_tokens
        )
        return self.ask(call)["text"]

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """The same for asyncio. It belongs to the loop that first uses it."""

    def __init__(self, url: str, model: str | None = None) -> None:
        self.url = url
        self._wanted = model
        self._target: _Model | None = None
        self._others: dict[str, AsyncClient] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._heard = 0  # responses so far
        self._group, self._inboxes = secrets.token_hex(16), dict[str, Inbox]()

    @cached_property
    def _channel(self) -> Any:
        return grpc.aio.insecure_channel(self.url, _CHANNEL_OPTIONS)

    @cached_property
    def _stub(self) -> Any:
        return GRPCInferenceServiceStub(self._channel)

    @property
    def fixed(self) -> bool:
        return self._wanted is not None

    async def models(self) -> dict[str, Any]:
        """An AsyncClient for each of Triton's Halimede models, or only this one if it was given a model."""
        if self._wanted is not None:
            return {self._wanted: self}
        with Client(self.url) as client:
            found = await asyncio.to_thread(_find_models, client._stub, self.url, None)
        for target in found:
            self._others.setdefault(target.name, AsyncClient(self.url, target.name))._target = target
        return {target.name: self._others[target.name] for target in found}

    async def _find(self) -> _Model:
        if self._target is None:
            with Client(self.url, self._wanted) as client:
                self._target = await asyncio.to_thread(lambda: client._target)
        return self._target

    async def call(self, call: schema.AnyRequest, caller: Caller = NOBODY) -> AsyncGenerator[schema.Response, None]:
        """A call that is left is cancelled by a call of its own, and its stream is read to the end all the same.

        Triton 2.51 can deadlock when gRPC cancels a stream at the instant in which a response is written to it.
        """
        call_id = secrets.token_hex(16) if isinstance(call, schema.QueuedRequest) else None
        sent, target = call.model_copy(update={"call_id": call_id}) if call_id else call, await self._find()
        request = await asyncio.to_thread(_request, target, sent) if _is_heavy(call) else _request(target, sent)
        request.parameters[schema.PARTS_PARAMETER].bool_param = True
        request.id = caller.request_id
        if caller.logged:
            request.parameters[ID_PARAMETER].string_param = caller.request_id
        parts: list[bytes] = []
        inbox, name = Inbox(), call_id or ""
        if isinstance(call, schema.GenerateRequest) and call.stream:
            request.parameters[groups.GROUP_PARAMETER].string_param = self._group
            self._inboxes[name] = inbox
        reader = self._spawn(self._read(request, inbox, caller))
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            while not isinstance(data := await inbox.get(), RequestError):
                if not inbox.empty():
                    await asyncio.sleep(0)  # a backlog must not keep the loop to itself
                if isinstance(data, dict):
                    yield cast(schema.Response, data)
                elif data.startswith(schema.MORE):
                    parts.append(data[1:])
                elif data:
                    heavy, data, parts = parts or len(data) > HEAVY_BYTES, b"".join([*parts, data]), []
                    reply = await asyncio.to_thread(wire.decode_response, data) if heavy else wire.decode_response(data)
                    call_id = None if reply["final"] else call_id
                    yield reply
                    if reply["final"]:
                        return
            raise data
        except RequestError:
            call_id = None
            raise
        finally:
            self._inboxes.pop(name, None)
            if call_id:
                self._spawn(self._leave(call_id, reader))

    async def _read(self, request: Any, inbox: Inbox, caller: Caller) -> None:
        """On a task of its own, because gRPC cancels a stream whose reader is cancelled."""
        try:
            with _grpc_errors(self.url):
                stream = self._stub.ModelStreamInfer(iter([request]), metadata=caller.trace or None)
                while (response := await stream.read()) is not grpc.aio.EOF:
                    self._heard += 1
                    self._deliver(response, inbox)
        except RequestError as error:
            inbox.own(error)
        finally:
            inbox.own(_cut_short(self.url))

    def _deliver(self, response: Any, inbox: Inbox) -> None:
        if response.error_message:
            inbox.own(wire.decode_error(response.error_message))
        elif (data := _content(response)).startswith(groups.SHARED):
            for call_id, number, reply in groups.read_shared(data):
                if call_id in self._inboxes:
                    self._inboxes[call_id].place(number, reply)
        elif data:
            inbox.own(data)

    async def _watch(self) -> None:
        """Ends the open calls when Triton's host vanishes, which TCP does not notice while nothing is being sent.

        gRPC's own pings may come only every five minutes, so this asks with an ordinary call.
        """
        while self._tasks:
            heard = self._heard
            await asyncio.sleep(PROBE_SECONDS)
            if not self._tasks or self._heard != heard:
                continue
            try:
                await self._stub.ServerLive(messages.ServerLiveRequest(), timeout=LOST_SECONDS)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and self._heard == heard:
                    lost = self._channel
                    del self._channel, self._stub
                    await lost.close()

    async def _leave(self, call_id: str, reader: asyncio.Task[None]) -> None:
        for seconds in (0.5, 2, 10):  # more than once, since a cancel may overtake a large call
            with suppress(RequestError):
                for _ in range(_CANCEL_TRIES):
                    if reader.done() or (await self.ask(schema.CancelRequest(call_id=call_id))).get("found", True):
                        break
            if (await asyncio.wait([reader], timeout=seconds))[0]:
                return
        reader.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def ask(self, call: schema.AnyRequest) -> schema.Response:
        async with aclosing(self.call(call)) as replies:
            return await anext(replies)

    async def close(self) -> None:
        await asyncio.gather(*(other.close() for other in self._others.values()))
        if self._tasks:
            for task in (await asyncio.wait(self._tasks, timeout=1))[1]:
                task.cancel()
        if self._watcher:
            self._watcher.cancel()
        await self._channel.close()


def _is_heavy(call: schema.AnyRequest) -> bool:
    if isinstance(call, schema.PromptRequest):
        return sum(len(each) for each in call.prompts or () if isinstance(each, list)) > HEAVY_VALUES
    return isinstance(call, schema.DetokenizeRequest) and len(call.token_ids) > HEAVY_VALUES


def _request(target: _Model, call: schema.AnyRequest) -> Any:
    data = wire.encode_request(call)
    request = messages.ModelInferRequest(model_name=target.name)
    request.inputs.add(name=schema.INPUT_NAME, datatype="BYTES", shape=target.shape)
    request.outputs.add(name=schema.OUTPUT_NAME)
    request.raw_input_contents.append(struct.pack("<I", len(data)) + data)
    return request


def _content(response: Any) -> bytes:
    if response.error_message:
        raise wire.decode_error(response.error_message)
    contents = response.infer_response.raw_output_contents
    return contents[0][4:] if contents else b""  # a string tensor starts with its length


def _find_models(stub: Any, url: str, wanted: str | None) -> list[_Model]:
    """At least one."""
    found = []
    with _grpc_errors(url):
        index = stub.RepositoryIndex(messages.RepositoryIndexRequest(ready=True), _LOOKUP_SECONDS)
    ready = sorted({entry.name for entry in index.models})
    for name in (name for name in ready if wanted in (None, name)):
        with suppress(grpc.RpcError):  # it has been unloaded meanwhile
            inputs = stub.ModelMetadata(messages.ModelMetadataRequest(name=name), _LOOKUP_SECONDS).inputs
            found += [_Model(name, [1] * len(tensor.shape)) for tensor in inputs if tensor.name == schema.INPUT_NAME]
    if not found:
        raise _no_choice(url, f"no Halimede model {wanted or 'that is ready'}", ready)
    return found


def _find_model(stub: Any, url: str, wanted: str | None) -> _Model:
    if len(found := _find_models(stub, url, wanted)) > 1:
        raise _no_choice(url, "several Halimede models, so name one", [each.name for each in found])
    return found[0]


def _no_choice(url: str, problem: str, ready: list[str]) -> RequestError:
    return RequestError(ErrorKind.UNAVAILABLE, f"Triton at {url} has {problem} (ready: {', '.join(ready) or 'none'})")


def _cut_short(url: str) -> RequestError:
    return RequestError(ErrorKind.UNAVAILABLE, f"the stream from Triton at {url} ended before its last reply")


@contextmanager
def _grpc_errors(url: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        kind = _KINDS.get(error.code(), ErrorKind.INTERNAL)
        if error.details() == "Internal error from Core":  # grpc.aio's words for a write to a connection that has gone
            kind = ErrorKind.UNAVAILABLE
        raise RequestError(kind, f"Triton at {url}: {error.details()}") from None
