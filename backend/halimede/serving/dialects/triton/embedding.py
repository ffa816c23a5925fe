"""`embedding_request`: the way in which Triton's own OpenAI front end asks its vLLM backend for a vector."""

import json
from collections.abc import Iterator

import numpy as np

from halimede.protocol import schema, validation
from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.base import Dialect
from halimede.serving.dialects.fields import members, one_or_many
from halimede.serving.triton.tensors import EMBEDDING_INPUT, Tensors, scalar, strings


class EmbeddingDialect(Dialect[schema.PoolRequest, Iterator[Tensors]]):
    def __init__(self, inputs: Tensors, timeout: float | None) -> None:
        self.names, self._inputs = dict.fromkeys(("prompt", "prompts"), f"{EMBEDDING_INPUT}.input"), inputs
        given = validation.read_object(scalar(inputs, EMBEDDING_INPUT), EMBEDDING_INPUT)
        given = members(given, EMBEDDING_INPUT, "input", "pooling_params")
        known = "dimensions", "use_activation", "truncate_prompt_tokens", "lora_name"
        options = members(given.get("pooling_params", {}), "pooling_params", *known)
        if isinstance(options.get("dimensions"), list) and len(options["dimensions"]) == 1:
            (options["dimensions"],) = options["dimensions"]
        if len(prompts := one_or_many(given.get("input"), self.names["prompt"])) > 1:
            raise InvalidRequest(self.names["prompt"], "must be one text, or one list of token ids")
        self.parse(schema.PoolRequest, {"prompts": prompts, "timeout": timeout, **options})

    def write(self, response: schema.Response) -> Iterator[Tensors]:
        tensors = {"text_output": strings([json.dumps(schema.read_vector(response["vectors"][0]))])}
        for name, count in (("num_input_tokens", response["usage"]["prompt_tokens"]), ("num_output_tokens", 0)):
            if scalar(self._inputs, f"return_{name}"):
                tensors[name] = np.array([count], np.uint32)
        yield tensors
