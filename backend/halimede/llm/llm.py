"""`LLM`: the engine in the caller's process."""

import itertools
import os
import queue
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

from loguru import logger
from tqdm import tqdm

from halimede.config.engine import EngineConfig
from halimede.config.vllm import translate
from halimede.engine.control import PauseMode, Tag
from halimede.engine.engine import Engine
from halimede.llm.assemble import start_engine
from halimede.llm.frontend import Frontend
from halimede.llm.inputs import Conversation, PromptInput, generate_request, prompt_batch, prompt_fields
from halimede.llm.metrics import RequestMetrics
from halimede.llm.outputs import (
    BeamSearchOutput,
    PoolingRequestOutput,
    RequestOutput,
    beam_output,
    pooled_outputs,
    request_output,
)
from halimede.llm.stream import RequestStream
from halimede.protocol import schema, validation
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError, numbered
from halimede.protocol.params import BeamSearchParams, SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
_Read = tuple[int, schema.Response, RequestMetrics]


class LLM:
    """A model, loaded and ready. Any number of threads may call it, and their requests share batches.

    `settings` are the engine's flags, with underscores. A method's `options` are the other fields of a request:
    priority, timeout, cache_salt, lora_request, lora_name, kv_transfer_params and add_special_tokens, and for chat also
    tools, tool_choice, parallel_tool_calls, reasoning_effort, enable_thinking, include_reasoning, chat_template_kwargs,
    add_generation_prompt and continue_final_message.
    """

    def __init__(self, model: str | os.PathLike[str] | EngineConfig, **settings: Any) -> None:
        settings, idle = translate(settings)
        if idle:
            logger.info("These arguments have no effect here: {}", ", ".join(idle))
        if isinstance(model, EngineConfig):
            config = EngineConfig(**model.model_dump(exclude_unset=True) | settings)
        else:
            given = {name: value for name, value in settings.items() if value is not None}
            config = EngineConfig(model=os.fspath(model), **given)
        self.engine: Engine = start_engine(config)
        self._close = weakref.finalize(self, self.engine.close)
        try:
            self.frontend = Frontend(self.engine)
        except BaseException:
            self.close()
            raise
        self._numbers = itertools.count()

    @property
    def has_chat_template(self) -> bool:
        return self.frontend.inputs.processor.chat_template is not None

    def get_tokenizer(self) -> Any:
        """transformers' class around a copy of the engine's tokenizer, with its chat template."""
        return self._transformers_tokenizer

    @cached_property
    def _transformers_tokenizer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        processor = self.frontend.inputs.processor
        own, template = processor.need_tokenizer("tokenizer"), processor.chat_template
        named = {name: own.named_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        return PreTrainedTokenizerFast(
            tokenizer_object=deepcopy(own.backend),
            chat_template=template and {"default": template.source, "tool_use": template.tool_source},
            model_max_length=self.engine.checkpoint.max_model_len,
            **{name: token for name, token in named.items() if token},
        )

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request gets for the values that it leaves unset."""
        return SamplingParams(**self.frontend.inputs.defaults, max_tokens=self.engine.config.max_new_tokens)

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        **options: Any,
    ) -> list[RequestOutput]:
        """An output for each prompt, in order. A prompt is a text, `{"prompt": ...}` or `{"prompt_token_ids": ...}`."""
        return self._complete(self._with(options, prompt_batch(prompts)), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        **options: Any,
    ) -> list[RequestOutput]:
        """An output for one conversation, or for each of a list of them."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        batch = messages if several else [messages]
        return self._complete(self._with(options, [{"messages": each} for each in batch]), sampling_params, use_tqdm)

    def stream(
        self, prompt: PromptInput, sampling_params: SamplingParams | None = None, **options: Any
    ) -> Generator[RequestOutput, None, None]:
        """One prompt's output in pieces. Closing the generator cancels the request."""
        return self._stream(
            generate_request(self._with(options, [prompt_fields(prompt)])[0], sampling_params, stream=True)
        )

    def stream_chat(
        self, messages: Conversation, sampling_params: SamplingParams | None = None, **options: Any
    ) -> Generator[RequestOutput, None, None]:
        return self._stream(
            generate_request(self._with(options, [{"messages": messages}])[0], sampling_params, stream=True)
        )

    def beam_search(
        self, prompts: Sequence[PromptInput], params: BeamSearchParams, *, use_tqdm: bool = False, **options: Any
    ) -> list[BeamSearchOutput]:
        """Each prompt's best `sequences`, in order."""
        return list(map(beam_output, self.generate(prompts, params.sampling(), use_tqdm=use_tqdm, **options)))

    def embed(
        self, prompts: PromptInput | Sequence[PromptInput], *, use_tqdm: bool = False, **options: Any
    ) -> list[PoolingRequestOutput]:
        """Each prompt's vector, in `outputs.embedding`.

        More `options` here are dimensions, use_activation, truncate_prompt_tokens and truncation_side.
        """
        return self._pool("embed", self._with(options, prompt_batch(prompts)), use_tqdm)

    def classify(
        self, prompts: PromptInput | Sequence[PromptInput], *, use_tqdm: bool = False, **options: Any
    ) -> list[PoolingRequestOutput]:
        """Each prompt's `outputs.probs` and `outputs.label`."""
        return self._pool("classify", self._with(options, prompt_batch(prompts)), use_tqdm)

    def score(
        self, data_1: str | Sequence[str], data_2: str | Sequence[str], /, *, use_tqdm: bool = False, **options: Any
    ) -> list[PoolingRequestOutput]:
        """`outputs.score` of one query with each document, or of each query with its own."""
        queries, documents = ([texts] if isinstance(texts, str) else list(texts) for texts in (data_1, data_2))
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest("data_1", f"must be one text, or one for each of the {len(documents)} others")
        pairs = [{"queries": [query], "prompts": [text]} for query, text in zip(itertools.cycle(queries), documents)]
        return self._pool("score", self._with(options, pairs), use_tqdm)

    def tokenize(self, prompt: str | Conversation, **options: Any) -> list[int]:
        """The ids that `generate` would use for a text, or `chat` for a conversation."""
        fields = {"prompts": [prompt]} if isinstance(prompt, str) else {"messages": prompt}
        return self.frontend.inputs.prompts(validation.validate(schema.TokenizeRequest, fields | options))[0][
            1
        ].token_ids

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.frontend.inputs.detokenize(list(token_ids), skip_special_tokens)

    @property
    def weight_version(self) -> str:
        return self.frontend.rollouts.weight_version

    def update_weights(self, named_tensors: Any, weight_version: str | None = None) -> str:
        """Takes a checkpoint's folder, or tensors under transformers' names: pairs or a mapping, of any or all.

        Returns their version once they serve. After a LoadError the old weights serve on.
        """
        return self.frontend.rollouts.update_weights(named_tensors, weight_version)

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Level 0 only stops. Level 1 frees the KV cache and moves the weights aside, and level 2 drops both."""
        self.frontend.rollouts.sleep(level, mode)

    def wake_up(self, tags: list[Tag] | None = None) -> None:
        self.frontend.rollouts.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self.frontend.rollouts.is_sleeping()

    def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Other threads' requests end with what they have, are waited for, or are kept until `resume`."""
        self.frontend.rollouts.pause(mode, clear_cache)

    def resume(self) -> None:
        self.frontend.rollouts.resume()

    def is_paused(self) -> bool:
        return self.frontend.rollouts.is_paused()

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """`reset_connector` empties the cache tiers too."""
        return self.frontend.rollouts.reset_prefix_cache(reset_running_requests, reset_connector)

    def close(self) -> None:
        """Stop the engine and free its memory. Open requests fail."""
        self._close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _with(self, options: dict[str, Any], batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Each prompt's fields with the call's options. `lora_request` is for all, or a list with one for each."""
        given = options.pop("lora_request", None)
        each = given if isinstance(given, list | tuple) else [given] * len(batch)
        if len(each) != len(batch):
            raise InvalidRequest("lora_request", f"has {len(each)} entries for {len(batch)} prompts")
        distinct = {id(one): one for one in each if one is not None}
        names = {key: {"lora_name": self.frontend.adapters.ensure(one)} for key, one in distinct.items()}
        return [fields | options | names.get(id(one), {}) for fields, one in zip(batch, each, strict=True)]

    def _complete(self, batch: list[dict[str, Any]], params: Params, use_tqdm: bool) -> list[RequestOutput]:
        each = params if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise InvalidRequest("sampling_params", f"has {len(each)} entries for {len(batch)} prompts")
        requests = []
        for index, (fields, sampling) in enumerate(zip(batch, each, strict=True)):
            with numbered(index, len(batch)):
                requests.append(generate_request(fields, sampling, stream=False))
        names = [str(next(self._numbers)) for _ in requests]
        with closing(self._run(requests)) as running:
            done: Iterator[_Read] = tqdm(running, total=len(requests)) if use_tqdm else running
            outputs = {i: request_output(names[i], last, last["choices"][0], metrics) for i, last, metrics in done}
        return [outputs[index] for index in range(len(requests))]

    def _pool(self, task: str, batch: list[dict[str, Any]], use_tqdm: bool) -> list[PoolingRequestOutput]:
        requests = []
        for index, fields in enumerate(batch):
            with numbered(index, len(batch)):
                requests.append(validation.validate(schema.PoolRequest, fields | {"task": task, "return_prompt": True}))
        with closing(self._run(requests)) as running:
            done: Iterator[_Read] = tqdm(running, total=len(requests)) if use_tqdm else running
            responses = {index: response for index, response, _ in done}
        names = map(str, self._numbers)
        return [next(pooled_outputs(task, responses[index], names)) for index in range(len(requests))]

    def _stream(self, request: schema.GenerateRequest) -> Generator[RequestOutput, None, None]:
        name, first = str(next(self._numbers)), None
        with closing(self._run([request])) as running:
            for _, response, metrics in running:
                first = first or response["choices"][0]
                yield request_output(name, response, first, metrics)

    def _run(self, requests: Sequence[schema.GenerateRequest | schema.PoolRequest]) -> Generator[_Read, None, None]:
        """Each response with its request's index. They enter as others end, so any batch fits the queue."""
        if self.is_sleeping():  # it would wait for a call that only this thread may be about to make
            raise RequestError(ErrorKind.UNAVAILABLE, "the engine is asleep; call wake_up")
        config, processor = self.engine.config, self.frontend.inputs.processor
        room = min(config.max_queue_size, 2 * config.max_num_seqs * config.data_parallel_size)
        woken: queue.SimpleQueue[int] = queue.SimpleQueue()
        running: dict[int, RequestStream] = {}
        begun = 0
        sizes = [
            each.sampling.n if isinstance(each, schema.GenerateRequest) else 1 + len(each.queries) for each in requests
        ]
        try:
            while running or begun < len(requests):
                while begun < len(requests):
                    if running and (sizes[begun] > room or not woken.empty() or processor.crowded):
                        break
                    running[begun] = self.frontend.open_here(requests[begun], partial(woken.put, begun))
                    room -= sizes[begun]
                    begun += 1
                index = woken.get()
                with numbered(index, len(requests)):
                    response = running[index].read() if index in running else None
                if response:
                    metrics = running[index].metrics
                    if response["final"]:
                        del running[index]
                        room += sizes[index]
                    yield index, response, metrics
        finally:
            for stream in running.values():
                stream.cancel()
