"""The three request forms. Each turns a request's tensors into a call of the service, and its replies into tensors."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from halimede.config.engine import EngineConfig
from halimede.protocol import form
from halimede.protocol.errors import InvalidRequest, RequestError
from halimede.protocol.params import SamplingParams
from halimede.serving.triton.tensors import SAMPLING_INPUTS, TEXT_SWITCHES, Tensors, scalar, strings, text

MORE, STOPPED, SEQUENCE_LIMIT, OUTPUT_LIMIT = 0, 1, 5, 6  # IBIS_EOS_ATTR's end flags
TOKEN_FORM_MAX_TOKENS = 512

_CALL_OPTIONS = ("priority", "timeout", "cache_salt")
_NEUTRAL = SamplingParams().model_dump(
    include={"top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}
)


class Form(Protocol):
    @property
    def call(self) -> form.Call: ...

    def responses(self, reply: form.Reply) -> Iterable[Tensors]:
        """At least one for a final reply."""

    def field(self, name: str) -> str:
        """What the caller knows a field of `call` as."""


def read_request(inputs: Tensors, parameters: str, timeout: float | None, config: EngineConfig) -> Form:
    """`parameters` is the JSON of Triton's request parameters, and `timeout` its timeout in seconds."""
    prompts = [name for name in ("INPUT_IDS", "text_input", form.INPUT_NAME) if name in inputs]
    if len(prompts) != 1:
        raise InvalidRequest("inputs", f"give exactly one of INPUT_IDS, text_input and {form.INPUT_NAME}")
    if form.INPUT_NAME in inputs:
        _allow_only(inputs, form.INPUT_NAME)
        return OwnForm(inputs, timeout, form.PARTS_PARAMETER in parameters)
    options = {"timeout": timeout} | form.read_object(parameters or "{}", "parameters")
    if given := scalar(inputs, "sampling_parameters"):
        options |= form.read_object(given, "sampling_parameters")
    if "INPUT_IDS" in inputs:
        _allow_only(inputs, "INPUT_IDS", "sampling_parameters", *SAMPLING_INPUTS)
        return TokenForm(inputs, options, config)
    _allow_only(inputs, "text_input", "sampling_parameters", "image", *TEXT_SWITCHES)
    return TextForm(inputs, options)


def renamed(error: RequestError, request: Form) -> RequestError:
    return RequestError(error.kind, error.message, request.field(error.field)) if error.field else error


class OwnForm:
    def __init__(self, inputs: Tensors, timeout: float | None, in_parts: bool) -> None:
        self._in_parts = in_parts
        self.call = form.decode_call(scalar(inputs, form.INPUT_NAME))
        if isinstance(self.call, form.Generate) and self.call.timeout is None:
            self.call.timeout = timeout

    def responses(self, reply: form.Reply) -> Iterator[Tensors]:
        data = form.encode_reply(reply)
        size = form.PART_BYTES if self._in_parts else len(data)
        for start in range(0, len(data), size):
            yield {form.OUTPUT_NAME: strings([form.MORE * (start + size < len(data)) + data[start : start + size]])}

    def field(self, name: str) -> str:
        return name


class TokenForm:
    """The form of Huawei's Triton sample for MindIE. Its defaults are its own, whatever the checkpoint suggests."""

    def __init__(self, inputs: Tensors, options: dict[str, Any], config: EngineConfig) -> None:
        ids = inputs["INPUT_IDS"]
        if ids.shape not in ((1, ids.size), (ids.size,)) or ids.size == 0:
            raise InvalidRequest("INPUT_IDS", f"must have shape [1, L] with L at least 1 (got {list(ids.shape)})")
        self._names = {name.lower(): name for name in SAMPLING_INPUTS if name in inputs}
        self._count = 0

        values = {_sampling_key(key): value for key, value in options.items() if value is not None}
        values |= {key: scalar(inputs, name) for key, name in self._names.items()}
        if "top_k" in self._names and values["top_k"] < 0:
            raise InvalidRequest("TOP_K", f"must be at least 0 (got {values['top_k']})")
        # A temperature in the JSON asks for sampling, as it does in vLLM. The tensor does so only with DO_SAMPLE.
        sample = _boolean("do_sample", values.pop("do_sample", "temperature" in values.keys() - self._names.keys()))
        values.pop("stream", None)  # this form always streams
        defaults = {**_NEUTRAL, "temperature": 1, "max_tokens": config.max_new_tokens or TOKEN_FORM_MAX_TOKENS}
        self.call = _generate(self, defaults | values, prompts=[ids.ravel().tolist()], stream=True)

        sampling = self.call.sampling
        for name, unset in (("n", 1), ("logprobs", None), ("prompt_logprobs", None)):
            if getattr(sampling, name) != unset:
                raise InvalidRequest(name, "the token form has no output for it; use the text form")
        if not sampling.max_tokens:
            raise InvalidRequest("max_tokens", "must be at least 1, since every response holds a token")
        self._limit = min(sampling.max_tokens, config.max_output_len or sampling.max_tokens)
        sampling.detokenize = bool(sampling.stop)
        if not sample:
            sampling.temperature = 0

    def responses(self, reply: form.Reply) -> Iterator[Tensors]:
        for choice in reply["choices"]:
            tokens = choice["token_ids"]
            if self._count == 0 and len(tokens) > 1:
                yield self._response(tokens[:1], None)
                tokens = tokens[1:]
            if tokens:
                yield self._response(tokens, choice.get("finish_reason"))

    def field(self, name: str) -> str:
        return "INPUT_IDS" if name.startswith("prompt") and name != "prompt_logprobs" else self._names.get(name, name)

    def _response(self, tokens: list[int], finish_reason: str | None) -> Tensors:
        self._count += len(tokens)
        limit = OUTPUT_LIMIT if self._count == self._limit else SEQUENCE_LIMIT
        flag = MORE if finish_reason is None else limit if finish_reason == "length" else STOPPED
        return {"OUTPUT_IDS": np.array(tokens, np.int64), "IBIS_EOS_ATTR": np.array([flag, len(tokens)], np.int64)}


class TextForm:
    """The form of Triton's vLLM backend. Outputs hold a value per sample, in order."""

    def __init__(self, inputs: Tensors, options: dict[str, Any]) -> None:
        self._on = {name: _boolean(name, options.pop(name)) for name in TEXT_SWITCHES if name in options}
        self._on |= {name: scalar(inputs, name) for name in TEXT_SWITCHES if name in inputs}
        stream = self._on.get("stream", False)
        exclude = self._on.get("exclude_input_in_output", stream)
        if stream and not exclude:
            raise InvalidRequest("exclude_input_in_output", "cannot be false in a stream")
        prompt = text(scalar(inputs, "text_input"), "text_input")
        images = [text(image, "image") for image in inputs["image"].ravel()] if "image" in inputs else []
        self.call = _generate(self, options, prompts=[prompt], images=images, stream=stream)

        sampling = self.call.sampling
        if sampling.prompt_logprobs is not None:
            raise InvalidRequest("prompt_logprobs", f"the text form has no output for it; use {form.INPUT_NAME}")
        if sampling.logprobs is None and (self._on.get("return_logprobs") or self._on.get("return_cumulative_logprob")):
            sampling.logprobs = 0
        self._prefix = "" if exclude else prompt
        self._reasons = ["None"] * sampling.n
        self._sums = np.zeros(sampling.n)

    def responses(self, reply: form.Reply) -> Iterator[Tensors]:
        choices: list[form.Choice] = [{"text": "", "token_ids": []}] * len(self._reasons)
        for choice in reply["choices"]:
            index = choice["index"]
            choices[index] = choice
            self._reasons[index] = choice.get("finish_reason", self._reasons[index])
            self._sums[index] += sum(entry["logprob"] for entry in choice.get("logprobs", ()))
        tensors = {"text_output": strings([self._prefix + choice["text"] for choice in choices])}
        if self._on.get("return_finish_reason"):
            tensors["finish_reason"] = strings(self._reasons)
        if self._on.get("return_cumulative_logprob"):
            tensors["cumulative_logprob"] = self._sums.astype(np.float32)
        if self._on.get("return_logprobs"):
            tensors["logprobs"] = strings(
                [
                    f"[{', '.join(json.dumps(form.by_token_id(each)) for each in c.get('logprobs', ()))}]"
                    for c in choices
                ]
            )
        if self._on.get("return_num_input_tokens"):
            tensors["num_input_tokens"] = np.array([reply["usage"]["prompt_tokens"]], np.uint32)
        if self._on.get("return_num_output_tokens"):
            tensors["num_output_tokens"] = np.array([len(choice["token_ids"]) for choice in choices], np.uint32)
        yield tensors

    def field(self, name: str) -> str:
        return {"prompt": "text_input", "prompts": "text_input", "images": "image"}.get(name.partition(".")[0], name)


def _generate(request: Form, options: dict[str, Any], **fields: Any) -> form.Generate:
    """The call that `options`, under vLLM's names, ask for."""
    for name in ("guided_decoding", "structured_outputs"):
        if isinstance(options.get(name), str):  # Triton's parameters cannot hold an object, so it comes as JSON
            options[name] = form.read_object(options[name], name)
    fields |= {name: value for name in _CALL_OPTIONS if (value := options.pop(name, None)) is not None}
    try:
        return form.validate(form.Generate, {**fields, "sampling": SamplingParams(**options)})
    except RequestError as error:
        raise renamed(error, request) from None


def _allow_only(inputs: Tensors, *names: str) -> None:
    for name in inputs:
        if name not in names:
            raise InvalidRequest(name, f"does not go with {names[0]}")


def _sampling_key(key: str) -> str:
    return key.lower() if key in SAMPLING_INPUTS else key


def _boolean(name: str, value: Any) -> bool:
    if (word := str(value).lower()) not in ("true", "false", "1", "0"):
        raise InvalidRequest(name, f"must be true or false (got {value!r:.80})")
    return word in ("true", "1")
