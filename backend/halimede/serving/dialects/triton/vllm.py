"""The text form: that of Triton's vLLM backend."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.triton.options import OptionsDialect, boolean
from halimede.serving.triton.tensors import TEXT_SWITCHES, Tensors, scalar, strings, text


class VllmDialect(OptionsDialect):
    """Outputs hold a value per sample, in order."""

    def __init__(self, inputs: Tensors, options: dict[str, Any]) -> None:
        self.names = {"prompt": "text_input", "prompts": "text_input", "images": "image", "videos": "video"}
        self._on = {name: boolean(name, options.pop(name)) for name in TEXT_SWITCHES if name in options}
        self._on |= {name: scalar(inputs, name) for name in TEXT_SWITCHES if name in inputs}
        stream = self._on.get("stream", False)
        exclude = self._on.get("exclude_input_in_output", stream)
        if stream and not exclude:
            raise InvalidRequest("exclude_input_in_output", "cannot be false in a stream")
        prompt = text(scalar(inputs, "text_input"), "text_input")
        images, videos = (
            [text(source, name) for source in inputs[name].ravel()] if name in inputs else []
            for name in ("image", "video")
        )
        self.read(options, prompts=[prompt], images=images, videos=videos, stream=stream)

        sampling = self.request.sampling
        if sampling.prompt_logprobs is not None:
            raise InvalidRequest("prompt_logprobs", f"the text form has no output for it; use {schema.INPUT_NAME}")
        if sampling.logprobs is None and (self._on.get("return_logprobs") or self._on.get("return_cumulative_logprob")):
            sampling.logprobs = 0
        self._prefix = "" if exclude else prompt
        self._reasons = ["None"] * sampling.n
        self._sums = np.zeros(sampling.n)

    def write(self, response: schema.Response) -> Iterator[Tensors]:
        choices: list[schema.ChoiceDelta] = [{"text": "", "token_ids": []}] * len(self._reasons)
        for choice in response["choices"]:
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
                    f"[{', '.join(json.dumps(schema.by_token_id(each)) for each in c.get('logprobs', ()))}]"
                    for c in choices
                ]
            )
        if self._on.get("return_num_input_tokens"):
            tensors["num_input_tokens"] = np.array([response["usage"]["prompt_tokens"]], np.uint32)
        if self._on.get("return_num_output_tokens"):
            tensors["num_output_tokens"] = np.array([len(choice["token_ids"]) for choice in choices], np.uint32)
        yield tensors
