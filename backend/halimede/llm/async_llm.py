"""`AsyncLLM`: the same engine for asyncio, shaped as vLLM's."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from typing import Any

from halimede.config.engine import EngineConfig
from halimede.engine.control import PauseMode, Tag
from halimede.llm.adapters import LoRARequest
from halimede.llm.inputs import PromptInput, generate_request, prompt_fields
from halimede.llm.llm import LLM
from halimede.llm.outputs import RequestOutput, joined, request_output
from halimede.llm.stream import RequestStream
from halimede.protocol.errors import Aborted, ErrorKind, InvalidRequest, RequestError
from halimede.protocol.params import RequestOutputKind, SamplingParams


class AsyncEngineArgs:
    """The arguments of `LLM`, for `AsyncLLM.from_engine_args`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self.model, self.settings = model, settings


class AsyncLLM:
    """Making one blocks until the model has loaded. After that, no method holds up the event loop."""

    def __init__(self, model: str | os.PathLike[str] | EngineConfig, **settings: Any) -> None:
        self._llm = LLM(model, **settings)
        self.engine, self._frontend = self._llm.engine, self._llm.frontend
        self._rollouts = self._frontend.rollouts
        self._open: dict[str, asyncio.Future[RequestStream]] = {}

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> "AsyncLLM":
        return cls(engine_args.model, **engine_args.settings)

    async def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        **options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as `sampling_params.output_kind` says. Closing the generator cancels the request."""
        if request_id in self._open:
            raise InvalidRequest("request_id", f"{request_id!r:.80} is in use")
        loop, woken, kind = asyncio.get_running_loop(), asyncio.Event(), sampling_params.output_kind

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed, and the engine must not hear of it
                loop.call_soon_threadsafe(woken.set)

        def begin() -> RequestStream:
            fields = prompt_fields(prompt) | options
            if lora_request:
                fields["lora_name"] = self._frontend.adapters.ensure(lora_request)
            request = generate_request(fields, sampling_params, stream=kind is not RequestOutputKind.FINAL_ONLY)
            return self._frontend.open_here(request, wake)

        opening = self._open[request_id] = loop.run_in_executor(None, begin)
        try:
            stream, first, output = await asyncio.shield(opening), None, None
            while not (output and output.finished):
                await woken.wait()
                woken.clear()
                if response := stream.read():
                    first = first or response["choices"][0]
                    new = request_output(request_id, response, first, stream.metrics)
                    output = joined(output, new) if output and kind is RequestOutputKind.CUMULATIVE else new
                    yield output
        finally:
            del self._open[request_id]
            opening.add_done_callback(_cancel)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each ends with what it has so far. An id that is not open is passed over."""
        for name in [request_id] if isinstance(request_id, str) else list(request_id):
            if opening := self._open.get(name):
                with suppress(RequestError):
                    (await asyncio.shield(opening)).stop(Aborted())

    async def check_health(self) -> None:
        if not self.engine.ready:
            raise RequestError(ErrorKind.UNAVAILABLE, "the engine is not ready")

    def get_tokenizer(self) -> Any:
        return self._llm.get_tokenizer()

    async def update_weights(self, named_tensors: Any, weight_version: str | None = None) -> str:
        return await asyncio.to_thread(self._llm.update_weights, named_tensors, weight_version)

    async def update_weight_version(self, new_version: str) -> None:
        await asyncio.to_thread(self._rollouts.update_weight_version, new_version)

    async def get_weight_version(self) -> str:
        return self._rollouts.weight_version

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        await asyncio.to_thread(self._rollouts.sleep, level, mode)

    async def wake_up(self, tags: list[Tag] | None = None) -> None:
        await asyncio.to_thread(self._rollouts.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._rollouts.is_sleeping()

    async def pause_generation(
        self, *, mode: PauseMode = "abort", wait_for_inflight_requests: bool = False, clear_cache: bool = True
    ) -> None:
        await asyncio.to_thread(self._rollouts.pause, mode, clear_cache, wait_for_inflight_requests)

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._rollouts.resume)

    async def is_paused(self) -> bool:
        return self._rollouts.is_paused()

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        return await asyncio.to_thread(self._llm.reset_prefix_cache, reset_running_requests, reset_connector)

    def shutdown(self) -> None:
        """Open requests fail."""
        self._llm.close()


def _cancel(opening: "asyncio.Future[RequestStream]") -> None:
    if not (opening.cancelled() or opening.exception()):
        opening.result().cancel()
