"""AsyncClient against a host that goes silent, as one does that loses power."""

import asyncio

import grpc
import pytest
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc as services

from halimede.protocol import groups, schema, wire
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.serving import client as module
from halimede.serving import inbox as inboxes
from halimede.serving.client import AsyncClient, _grpc_errors


class Triton(services.GRPCInferenceServiceServicer):
    """Answers a call once it has been asked three times whether it lives."""

    def __init__(self):
        self.asked = asyncio.Semaphore(0)

    async def RepositoryIndex(self, *_):
        return messages.RepositoryIndexResponse(models=[{"name": "m"}])

    async def ModelMetadata(self, *_):
        return messages.ModelMetadataResponse(inputs=[{"name": schema.INPUT_NAME, "shape": [1]}])

    async def ServerLive(self, *_):
        self.asked.release()
        return messages.ServerLiveResponse(live=True)

    async def ModelStreamInfer(self, *_):
        for _ in range(3):
            await self.asked.acquire()
        reply = b"size" + wire.encode_response({"final": True})
        yield messages.ModelStreamInferResponse(infer_response={"raw_output_contents": [reply]})


class Cable:
    """Relays connections. Those that are open when it is cut carry nothing more, and never close."""

    def __init__(self, port):
        self._port, self._cuts, self.ends = port, 0, []

    def cut(self):
        self._cuts += 1

    async def relay(self, near_in, near_out):
        far_in, far_out = await asyncio.open_connection("127.0.0.1", self._port)
        self.ends += [near_out, far_out]
        await asyncio.gather(self._carry(near_in, far_out), self._carry(far_in, near_out), return_exceptions=True)

    async def _carry(self, reader, writer):
        cuts = self._cuts
        while (data := await reader.read(1 << 16)) and cuts == self._cuts:
            writer.write(data)


def test_a_silent_stream_is_kept_and_one_to_a_vanished_host_ends(monkeypatch):
    monkeypatch.setattr(module, "PROBE_SECONDS", 0.05)

    async def run():
        triton, server = Triton(), grpc.aio.server()
        services.add_GRPCInferenceServiceServicer_to_server(triton, server)
        cable = Cable(server.add_insecure_port("127.0.0.1:0"))
        await server.start()
        relay = await asyncio.start_server(cable.relay, "127.0.0.1")
        client = AsyncClient(f"127.0.0.1:{relay.sockets[0].getsockname()[1]}")
        try:
            assert await client.ask(schema.DescribeRequest()) == {"final": True}
            with monkeypatch.context() as impatient:
                impatient.setattr(module, "LOST_SECONDS", 0.2)
                cable.cut()
                with pytest.raises(RequestError) as lost:
                    await client.ask(schema.DescribeRequest())
            assert lost.value.kind is ErrorKind.UNAVAILABLE
            assert await client.ask(schema.DescribeRequest()) == {"final": True}
        finally:
            await client.close()
            relay.close()
            for end in cable.ends:
                end.close()
            await server.stop(None)

    asyncio.run(asyncio.wait_for(run(), 60))


def test_messages_that_overtake_others_wait_and_a_lost_one_is_an_error(monkeypatch):
    monkeypatch.setattr(inboxes, "GAP_SECONDS", 0.05)

    async def run():
        inbox, error = inboxes.Inbox(), RequestError(ErrorKind.DEADLINE, "late")
        inbox.place(1, "b"), inbox.own(groups.numbered(0, b"a")), inbox.own(groups.numbered(4)), inbox.own(error)
        inbox.place(3, "d")
        assert inbox.qsize() == 2
        inbox.place(2, "c")
        assert [await inbox.get() for _ in range(6)] == [b"a", "b", "c", "d", b"", error]

        inbox = inboxes.Inbox()
        inbox.own(b"from"), inbox.own(b"the first release"), inbox.place(3, "after a gap")
        *given, lost = [await inbox.get() for _ in range(3)]
        assert given == [b"from", b"the first release"] and "lost" in lost.message

    asyncio.run(asyncio.wait_for(run(), 60))


@pytest.mark.parametrize(("details", "kind"), [("Internal error from Core", "unavailable"), ("a fault", "internal")])
def test_a_write_to_a_triton_that_has_just_died_may_be_tried_again(details, kind):
    with pytest.raises(RequestError) as caught, _grpc_errors("127.0.0.1:1"):
        raise grpc.aio.AioRpcError(grpc.StatusCode.INTERNAL, grpc.aio.Metadata(), grpc.aio.Metadata(), details)
    assert caught.value.kind.value == kind
