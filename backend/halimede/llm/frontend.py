"""Puts the input and output processors around an engine. `LLM`, Triton and the gateway all open requests here."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any
from weakref import WeakValueDictionary, ref

import psutil
from loguru import logger

from halimede.engine.engine import Engine
from halimede.llm.adapters import AdapterRegistry
from halimede.llm.metrics import Totals
from halimede.llm.reply_size import bound_reply
from halimede.llm.request_log import RequestLog
from halimede.llm.rollouts.remote import answer_control
from halimede.llm.stream import RequestStream
from halimede.processing.input_processor import InputProcessor
from halimede.processing.output_processor import OutputProcessor
from halimede.processing.pooling import PoolingInputs, PoolingOutputs, check_task, tasks_of
from halimede.protocol import schema
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError, shutting_down, timed_out
from halimede.protocol.request import Tenancy, Transfer
from halimede.version import __version__

# Requests are prepared on threads of their own kind, so that none waits for a slower kind.
_THREADS = {"text": 2, "long text": 2, "media": 4, "video": 4, "grammar": 4, "adapter": 1, "control": 8}
_LONG_CHARACTERS = 50_000


class Frontend:
    def __init__(self, engine: Engine, instance: tuple[int, int] = (0, 1), totals: Totals | None = None) -> None:
        from halimede.llm.rollouts.rollouts import Rollouts  # it brings in torch, which only a client may lack

        self.engine, self.totals, self._instance = engine, totals or Totals(), instance
        self.inputs = InputProcessor(engine.config, engine.checkpoint)
        self.adapters = AdapterRegistry(engine)
        self.rollouts = Rollouts(engine)
        self._pools = {name: ThreadPoolExecutor(count, f"halimede-{name}") for name, count in _THREADS.items()}
        self._room = threading.Semaphore(max(engine.config.max_queue_size, 64))  # requests not yet tokenized
        self.draining = False  # new requests are refused, and those that are open go on
        self._by_id: WeakValueDictionary[str, RequestStream] = WeakValueDictionary()

    def open(self, request: schema.AnyRequest, wake: Callable[[], None], request_id: str = "") -> RequestStream:
        """Begin a server's request, and return at once. Any thread may call `wake`, even before this returns."""
        queued = request if isinstance(request, schema.QueuedRequest) else None
        stream = RequestStream(self.engine, wake, self.totals, queued.timeout if queued else None)
        stream.log = self._log(request_id) if queued else None
        stream.progress_seconds = queued.progress_seconds if queued else None
        if queued and queued.call_id:
            self._by_id[queued.call_id] = stream
        if stream.deadline:
            self._watch_deadline(stream.deadline, ref(stream))
        if isinstance(request, schema.DescribeRequest | schema.CancelRequest):  # these must not wait behind prompts
            self._prepare(request, stream)
        elif self.draining:
            stream.fail(shutting_down())
        elif not self._room.acquire(blocking=False):
            stream.fail(RequestError(ErrorKind.OVERLOADED, "too many requests are waiting to be tokenized"))
        else:
            try:
                work = self._pools[_pool_for(request)].submit(self._prepare, request, stream)
                work.add_done_callback(lambda _: self._room.release())
            except RuntimeError:
                stream.fail(shutting_down())
        return stream

    def open_here(
        self, request: schema.GenerateRequest | schema.PoolRequest, wake: Callable[[], None]
    ) -> RequestStream:
        """The same for a caller in this process. It tokenizes on the caller's thread, and bounds no reply."""
        stream = RequestStream(self.engine, wake, self.totals, request.timeout)
        stream.log = self._log("")
        try:
            if stream.log:
                stream.log.received(request)
            if isinstance(request, schema.PoolRequest):
                self._pool(request, stream)
            else:
                self._generate(request, stream, bounded=False)
        except RequestError as error:
            stream.fail(error)
        return stream

    def has_call(self, call_id: str) -> bool:
        return call_id in self._by_id

    def close(self) -> None:
        """Hand the requests already opened to the engine, and refuse new ones. The engine stays open."""
        for name, pool in self._pools.items():
            pool.shutdown(wait=name != "control")  # which may wait for requests, or for a trainer

    def _log(self, request_id: str) -> RequestLog | None:
        config = self.engine.config
        wanted = config.enable_log_requests or config.enable_log_outputs
        return RequestLog(config, request_id or secrets.token_hex(16)) if wanted else None

    def _watch_deadline(self, deadline: float, weak: "ref[RequestStream]") -> None:
        """Until the engine has the request, and keeps its time."""

        def waiting() -> bool:
            return (stream := weak()) is not None and not stream.started

        def expire() -> None:
            if stream := weak():
                stream.fail(timed_out())

        self.engine.set_alarm(deadline, expire, waiting)

    def _prepare(self, request: schema.AnyRequest, stream: RequestStream) -> None:
        try:
            if stream.log and isinstance(request, schema.QueuedRequest):
                stream.log.received(request)
            if stream.error is not None:
                return
            if isinstance(request, schema.RenderRequest):
                choices = self.inputs.process(request)[:: request.sampling.n]
                stream.answer({"token_ids": [list(choice.prompt) for choice in choices], "final": True})
            elif isinstance(request, schema.GenerateRequest):
                self._generate(request, stream, bounded=True)
            elif isinstance(request, schema.PoolRequest):
                self._pool(request, stream)
            elif isinstance(request, schema.AdapterRequest):
                self._update_adapters(request, stream)
            elif isinstance(request, schema.ControlRequest):
                self._need_one_instance("action")
                stream.answer({"result": answer_control(self.rollouts, self.engine.config, request), "final": True})
            elif isinstance(request, schema.UpgradeRequest):
                raise InvalidRequest("op", "only a server can be upgraded")
            else:
                stream.answer(self._answer(request))
        except RequestError as error:
            stream.fail(error)
        except BaseException as error:  # a panic in a Rust library is no Exception, and the request must still end
            logger.error("A request failed while being prepared: {}", type(error).__name__)  # it may quote the prompt
            stream.fail(RequestError(ErrorKind.INTERNAL, f"{type(error).__name__}: {error!s:.300}"))

    def _generate(self, request: schema.GenerateRequest, stream: RequestStream, bounded: bool) -> None:
        check_task(self.engine.checkpoint.pooling, "generate")
        transfer, handover = self._transfer(request.kv_transfer_params)
        adapter, choices = self.adapters.find(request.lora_name), self.inputs.process(request)
        for choice in choices:
            choice.transfer, choice.adapter, choice.tenant = (
                transfer,
                adapter,
                Tenancy(request.tenant, request.tenant_weight),
            )
        if bounded:
            context = min(self.engine.checkpoint.max_model_len, self.engine.capacity + 1)
            bound_reply(request, choices, context, self.engine.config.output_cap)
        length_penalty = request.sampling.length_penalty if request.sampling.use_beam_search else None
        if transfer and length_penalty is not None:
            raise InvalidRequest("use_beam_search", "cannot be combined with kv_transfer_params")
        stream.submit(choices, OutputProcessor(self.inputs, request, choices, handover), length_penalty)

    def _pool(self, request: schema.PoolRequest, stream: RequestStream) -> None:
        check_task(pooling := self.engine.checkpoint.pooling, request.task)
        assert pooling
        adapter, choices = self.adapters.find(request.lora_name), PoolingInputs(self.inputs, pooling, request).process()
        for choice in choices:
            choice.adapter, choice.tenant = adapter, Tenancy(request.tenant, request.tenant_weight)
        stream.submit(choices, PoolingOutputs(pooling, request, choices))

    def _update_adapters(self, request: schema.AdapterRequest, stream: RequestStream) -> None:
        if not self.engine.config.allow_runtime_lora_updating:
            raise InvalidRequest(
                "lora_name", "this server loads and unloads no adapters; see allow_runtime_lora_updating"
            )
        self._need_one_instance("lora_name")
        if request.lora_path is not None:
            self.adapters.add(request.lora_name, request.lora_path, request.load_inplace)
            return stream.answer({"final": True})
        adapter = self.adapters.remove(request.lora_name)

        def answer_when_unused() -> None:
            if any(used is adapter for used, _ in self.engine.adapters_in_use()):
                self.engine.set_alarm(time.monotonic() + 0.05, answer_when_unused, lambda: stream.error is None)
            else:
                stream.answer({"final": True})

        answer_when_unused()

    def _need_one_instance(self, field: str) -> None:
        if self._instance[1] > 1:
            raise InvalidRequest(field, "would reach only one of Triton's instances; use data_parallel_size")

    def _transfer(self, params: schema.KvTransferParams | None) -> tuple[Transfer | None, dict[str, Any] | None]:
        if not (params and (params.do_remote_decode or params.do_remote_prefill)):
            return None, None
        if self.engine.connector is None:
            raise InvalidRequest("kv_transfer_params", "needs a server that was started with --kv-transfer-config")
        return self.engine.connector.read(params)

    def _answer(
        self, request: schema.DescribeRequest | schema.TokenizeRequest | schema.DetokenizeRequest | schema.CancelRequest
    ) -> schema.Response:
        if isinstance(request, schema.CancelRequest):
            if stream := self._by_id.get(request.call_id):
                stream.cancel()
            return {"found": stream is not None, "final": True}
        if isinstance(request, schema.DescribeRequest):
            return {"description": self._describe(request.memory), "final": True}
        if isinstance(request, schema.DetokenizeRequest):
            return {"text": self.inputs.detokenize(request.token_ids, request.skip_special_tokens), "final": True}
        if any(not isinstance(prompt, str) for prompt in request.prompts or ()):
            raise RequestError(ErrorKind.INVALID, "must be text", "prompt")
        ids = [prompt.token_ids for _, prompt in self.inputs.prompts(request)]
        response: schema.Response = {
            "token_ids": ids,
            "max_model_len": self.engine.checkpoint.max_model_len,
            "final": True,
        }
        if request.return_pieces:
            piece = self.inputs.processor.need_tokenizer("prompt").piece
            response["pieces"] = [[piece(token) for token in each] for each in ids]
        return response

    def _describe(self, memory: bool) -> schema.Description:
        config, checkpoint, tokenizer = self.engine.config, self.engine.checkpoint, self.inputs.tokenizer
        return {
            "name": config.served_model_name or config.model,
            "aliases": list(config.served_model_aliases),
            "exact_name": config.served_model_name is not None,
            "model": config.model,
            "halimede_version": __version__,
            "ready": self.engine.ready and not self.draining,
            "max_model_len": checkpoint.max_model_len,
            "vocab_size": checkpoint.vocab_size,
            "eos_token_ids": sorted(self.inputs.end_tokens),
            "special_token_ids": sorted(tokenizer.special_ids) if tokenizer else [],
            "chat": self.inputs.processor.chat_template is not None,
            "defaults": self.inputs.defaults,
            "settings": config.model_dump(mode="json"),
            "config": checkpoint.config,
            "stats": asdict(self.engine.stats()),
            "finished": dict(self.totals.finished),
            "histograms": self.totals.histograms() | {"inter_token_latency_seconds": self.engine.gaps()},
            "instance": self._instance,
            "tasks": tasks_of(checkpoint.pooling),
            "adapters": self.adapters.describe(),
            "memory_bytes": _resident_bytes() if memory else None,
        }


def _pool_for(request: schema.AnyRequest) -> str:
    if isinstance(request, schema.DetokenizeRequest) and len(request.token_ids) > _LONG_CHARACTERS:
        return "long text"
    if isinstance(request, schema.ControlRequest):
        return "control"
    if not isinstance(request, schema.PromptRequest):
        return "adapter" if isinstance(request, schema.AdapterRequest) else "text"
    if request.has_media:
        return "video" if request.has_video else "media"
    if request.may_compile:
        return "grammar"
    return "long text" if request.characters > _LONG_CHARACTERS else "text"


def _resident_bytes() -> int:
    """Of this process and of the ranks that it started."""
    total, process = 0, psutil.Process()
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += each.memory_info().rss
    return total
