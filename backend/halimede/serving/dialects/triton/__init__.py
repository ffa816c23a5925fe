"""The dialects of the Triton model, which are told apart by their input tensors."""

from collections.abc import Iterator
from typing import Any

from halimede.config.engine import EngineConfig
from halimede.protocol import schema, validation
from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.base import Dialect
from halimede.serving.dialects.triton.embedding import EmbeddingDialect
from halimede.serving.dialects.triton.mindie import MindieDialect
from halimede.serving.dialects.triton.native import NativeDialect
from halimede.serving.dialects.triton.tensorrt import TensorRTDialect
from halimede.serving.dialects.triton.vectors import VectorsDialect
from halimede.serving.dialects.triton.vllm import VllmDialect
from halimede.serving.triton.tensorrt_tensors import INPUTS, Layout
from halimede.serving.triton.tensors import EMBEDDING_INPUT, SAMPLING_INPUTS, TEXT_SWITCHES, Tensors, scalar

TritonDialect = Dialect[Any, Iterator[Tensors]]

_TEXT = {"text_input", *TEXT_SWITCHES}
_ONLY_TENSORRTS = (INPUTS["ensemble"].keys() | INPUTS["llmapi"].keys()) - _TEXT


def read_request(
    inputs: Tensors, parameters: str, timeout: float | None, config: EngineConfig, task: str = "generate"
) -> TritonDialect:
    """`parameters` is the JSON of Triton's request parameters, `timeout` its timeout in seconds, `task` the model's."""
    if EMBEDDING_INPUT in inputs:
        _allow_only(inputs, EMBEDDING_INPUT, "return_num_input_tokens", "return_num_output_tokens")
        return EmbeddingDialect(inputs, timeout)
    if task != "generate" and schema.INPUT_NAME not in inputs:
        return VectorsDialect(inputs, validation.read_object(parameters or "{}", "parameters"), timeout, task)
    prompts = [name for name in ("INPUT_IDS", "input_ids", "text_input", schema.INPUT_NAME) if name in inputs]
    if len(prompts) != 1:
        raise InvalidRequest("inputs", f"give exactly one of INPUT_IDS, input_ids, text_input and {schema.INPUT_NAME}")
    if schema.INPUT_NAME in inputs:
        _allow_only(inputs, schema.INPUT_NAME)
        return NativeDialect(inputs, timeout, validation.read_object(parameters or "{}", "parameters"))
    options = {"timeout": timeout} | validation.read_object(parameters or "{}", "parameters")
    if given := scalar(inputs, "sampling_parameters"):
        options |= validation.read_object(given, "sampling_parameters")
    if "INPUT_IDS" in inputs:
        _allow_only(inputs, "INPUT_IDS", "sampling_parameters", *SAMPLING_INPUTS)
        return MindieDialect(inputs, options, config)
    if "input_ids" in inputs or not _ONLY_TENSORRTS.isdisjoint(inputs):
        newer = "streaming" in inputs or any(
            name in INPUTS["llmapi"].keys() - INPUTS["ids"].keys() - _TEXT for name in inputs
        )
        layout: Layout = "ids" if "input_ids" in inputs else "llmapi" if newer else "ensemble"
        rest = {name: tensor for name, tensor in inputs.items() if name != "sampling_parameters"}
        return TensorRTDialect(rest, options, layout)
    _allow_only(inputs, "text_input", "sampling_parameters", "image", "video", *TEXT_SWITCHES)
    return VllmDialect(inputs, options)


def _allow_only(inputs: Tensors, *names: str) -> None:
    for name in inputs:
        if name not in names:
            raise InvalidRequest(name, f"does not go with {names[0]}")
