"""An engine in this process."""

import threading

from halimede.config.engine import EngineConfig
from halimede.llm.assemble import start_engine
from halimede.measure.load import Job, Trace
from halimede.protocol.errors import RequestError
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import Output, Request


class LocalTarget:
    def __init__(self, config: EngineConfig) -> None:
        self.engine = start_engine(config)

    def send(self, job: Job, trace: Trace, timeout: float) -> None:
        assert not isinstance(job.prompt, str), "the engine takes token ids"
        ended = threading.Event()
        errors: list[RequestError] = []

        def sink(output: Output) -> None:
            trace.add(len(output.tokens))
            if output.final:
                errors.extend([output.error] if output.error else [])
                ended.set()

        self.engine.submit(Request(job.prompt, SamplingParams(**job.sampling), timeout=timeout), sink)
        ended.wait()
        if errors:
            raise errors[0]

    def cache_counts(self) -> tuple[int, int]:
        stats = self.engine.stats()
        return stats.cached_tokens, stats.prompt_tokens

    def close(self) -> None:
        self.engine.close()
