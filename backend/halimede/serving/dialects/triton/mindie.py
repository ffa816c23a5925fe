"""The token form: that of Huawei's Triton sample for MindIE."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from halimede.config.engine import EngineConfig
from halimede.protocol import schema
from halimede.protocol.errors import Aborted, InvalidRequest
from halimede.protocol.params import SamplingParams
from halimede.serving.dialects.triton.options import OptionsDialect, boolean
from halimede.serving.triton.tensors import SAMPLING_INPUTS, Tensors, scalar

MORE, STOPPED, SEQUENCE_LIMIT, OUTPUT_LIMIT = 0, 1, 5, 6  # IBIS_EOS_ATTR's end flags
TOKEN_FORM_MAX_TOKENS = 512

_NEUTRAL = SamplingParams().model_dump(
    include={"top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}
)


class MindieDialect(OptionsDialect):
    """Its defaults are its own, whatever the checkpoint suggests."""

    def __init__(self, inputs: Tensors, options: dict[str, Any], config: EngineConfig) -> None:
        ids = inputs["INPUT_IDS"]
        if ids.shape not in ((1, ids.size), (ids.size,)) or ids.size == 0:
            raise InvalidRequest("INPUT_IDS", f"must have shape [1, L] with L at least 1 (got {list(ids.shape)})")
        tensors = {name.lower(): name for name in SAMPLING_INPUTS if name in inputs}
        self.names = tensors | {"prompt": "INPUT_IDS", "prompts": "INPUT_IDS"}
        self._count = 0

        values = {_sampling_key(key): value for key, value in options.items() if value is not None}
        values |= {key: scalar(inputs, name) for key, name in tensors.items()}
        if "top_k" in tensors and values["top_k"] < 0:
            raise InvalidRequest("TOP_K", f"must be at least 0 (got {values['top_k']})")
        if "top_p" in tensors and values["top_p"] == 0:  # MindIE's range leaves it out
            raise InvalidRequest("TOP_P", "must be greater than 0 (got 0.0)")
        # A temperature in the JSON asks for sampling, as it does in vLLM. The tensor does so only with DO_SAMPLE.
        sample = boolean("do_sample", values.pop("do_sample", "temperature" in values.keys() - tensors.keys()))
        values.pop("stream", None)  # this form always streams
        defaults = {**_NEUTRAL, "temperature": 1, "max_tokens": config.max_new_tokens or TOKEN_FORM_MAX_TOKENS}
        self.read(defaults | values, prompts=[ids.ravel().tolist()], stream=True)

        sampling = self.request.sampling
        for name, unset in (("n", 1), ("logprobs", None), ("prompt_logprobs", None)):
            if getattr(sampling, name) != unset:
                raise InvalidRequest(name, "the token form has no output for it; use the text form")
        if not sampling.max_tokens:
            raise InvalidRequest("max_tokens", "must be at least 1, since every response holds a token")
        self._limit = min(sampling.max_tokens, config.output_cap or sampling.max_tokens)
        sampling.detokenize = bool(sampling.stop)
        if not sample:
            sampling.temperature = 0

    def write(self, response: schema.Response) -> Iterator[Tensors]:
        for choice in response["choices"]:
            tokens = choice["token_ids"]
            if self._count == 0 and len(tokens) > 1:
                yield self._response(tokens[:1], None)
                tokens = tokens[1:]
            if choice.get("finish_reason") == "abort":  # which has no flag
                raise Aborted
            if tokens:
                yield self._response(tokens, choice.get("finish_reason"))

    def _response(self, tokens: list[int], finish_reason: str | None) -> Tensors:
        self._count += len(tokens)
        limit = OUTPUT_LIMIT if self._count == self._limit else SEQUENCE_LIMIT
        flag = MORE if finish_reason is None else limit if finish_reason == "length" else STOPPED
        return {"OUTPUT_IDS": np.array(tokens, np.int64), "IBIS_EOS_ATTR": np.array([flag, len(tokens)], np.int64)}


def _sampling_key(key: str) -> str:
    return key.lower() if key in SAMPLING_INPUTS else key
