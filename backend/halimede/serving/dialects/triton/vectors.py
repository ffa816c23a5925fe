"""A pooling model as an ordinary Triton model: a batch of texts or of ids in, and a matrix of floats out."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np

from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.base import Dialect
from halimede.serving.dialects.fields import members
from halimede.serving.triton.tensors import POOLING_INPUTS, Tensors, text

_OPTIONS = ("dimensions", "use_activation", "truncate_prompt_tokens", "truncation_side", "add_special_tokens")


class VectorsDialect(Dialect[schema.PoolRequest, Iterator[Tensors]]):
    def __init__(self, inputs: Tensors, parameters: dict[str, Any], timeout: float | None, task: str) -> None:
        """`task` is what the model does without a query."""
        for name in sorted(inputs.keys() - POOLING_INPUTS.keys()):
            raise InvalidRequest(name, "is no input of a pooling model")
        source = "text_input" if "text_input" in inputs else "input_ids"
        if ("text_input" in inputs) == ("input_ids" in inputs):
            raise InvalidRequest("inputs", "give exactly one of text_input and input_ids")
        if source == "text_input" and "attention_mask" in inputs:
            raise InvalidRequest("attention_mask", "does not go with text_input")
        self.names = {"prompt": source, "prompts": source, "queries": "query"}
        fields = members(parameters, "parameters", *_OPTIONS, "max_tokens_per_doc", "lora_name", "binary_data_output")
        fields.pop("binary_data_output", None)
        fields["prompts"] = _texts(inputs, source) if source == "text_input" else _rows(inputs)
        fields |= {"task": "score", "queries": _texts(inputs, "query")} if "query" in inputs else {"task": task}
        self.parse(schema.PoolRequest, fields | {"timeout": timeout})

    def write(self, response: schema.Response) -> Iterator[Tensors]:
        rows = np.stack([np.frombuffer(base64.b64decode(vector), "<f4") for vector in response["vectors"]])
        yield {"embedding" if self.request.task == "embed" else "scores": rows}


def _texts(inputs: Tensors, name: str) -> list[str]:
    return [text(value, name) for value in inputs[name].flat]


def _rows(inputs: Tensors) -> list[list[int]]:
    ids = inputs["input_ids"]
    mask = inputs.get("attention_mask", np.ones_like(ids))
    if mask.shape != ids.shape:
        raise InvalidRequest("attention_mask", f"must have the shape of input_ids, {list(ids.shape)}")
    if len(ids) > schema.MAX_PROMPTS:
        raise InvalidRequest("input_ids", f"has {len(ids)} rows, and the limit is {schema.MAX_PROMPTS}")
    return [row[kept != 0].tolist() for row, kept in zip(ids, mask, strict=True)]
