"""An engine in this process."""

import threading

from halimede.config.engine import EngineConfig
from halimede.llm.frontend import Frontend
from halimede.measure.endpoints.native import NativeEndpoint
from halimede.measure.trace import LoadRequest, Trace
from halimede.protocol import schema
from halimede.protocol.errors import RequestError
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import EngineOutput, EngineRequest, Outbox


class LocalEndpoint(NativeEndpoint):
    def __init__(self, config: EngineConfig) -> None:
        from halimede.llm.assemble import start_engine  # it needs the extra [engine]

        self.engine = start_engine(config)
        try:
            self._frontend = Frontend(self.engine)
        except BaseException:
            self.engine.close()
            raise

    def ask(self, request: schema.AnyRequest) -> schema.Response:
        woken = threading.Semaphore(0)
        stream = self._frontend.open(request, woken.release)
        while (response := stream.read()) is None:
            woken.acquire()
        return response

    def send(self, request: LoadRequest, trace: Trace, timeout: float) -> None:
        assert not isinstance(request.prompt, str), "the engine takes token ids"
        ended = threading.Event()
        errors: list[RequestError] = []

        def read(_: EngineOutput | None) -> None:
            for output in outbox.take():
                trace.add(len(output.tokens))
                if output.final:
                    errors.extend([output.error] if output.error else [])
                    ended.set()

        outbox = Outbox(read)
        self.engine.submit(EngineRequest(request.prompt, SamplingParams(**request.sampling), timeout=timeout), outbox)
        ended.wait()
        if errors:
            raise errors[0]

    def close(self) -> None:
        self._frontend.close()
        self.engine.close()
