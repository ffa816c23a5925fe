"""The model's inputs and outputs, and how a request's tensors are read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.serving.triton import tensorrt_tensors
from halimede.serving.triton.tensorrt_tensors import Declared

Tensors = dict[str, np.ndarray]

EMBEDDING_INPUT = "embedding_request"
SAMPLING_INPUTS = {
    "DO_SAMPLE": "BOOL",
    "TEMPERATURE": "FP32",
    "TOP_K": "INT32",
    "TOP_P": "FP32",
    "TYPICAL_P": "FP32",
    "SEED": "UINT64",
    "REPETITION_PENALTY": "FP32",
    "FREQUENCY_PENALTY": "FP32",
    "PRESENCE_PENALTY": "FP32",
    "WATERMARK": "BOOL",
}
TEXT_SWITCHES = (
    "stream",
    "exclude_input_in_output",
    "return_finish_reason",
    "return_cumulative_logprob",
    "return_logprobs",
    "return_num_input_tokens",
    "return_num_output_tokens",
)
_INPUTS = {
    "INPUT_IDS": ("INT64", [-1, -1]),
    **{name: (kind, [-1, -1]) for name, kind in SAMPLING_INPUTS.items()},
    "text_input": ("STRING", [1]),
    "sampling_parameters": ("STRING", [1]),
    EMBEDDING_INPUT: ("STRING", [1]),
    "image": ("STRING", [-1]),
    "video": ("STRING", [-1]),
    **{name: ("BOOL", [1]) for name in TEXT_SWITCHES},
    schema.INPUT_NAME: ("STRING", [1]),
}
_OUTPUTS = {
    "OUTPUT_IDS": ("INT64", [-1]),
    "IBIS_EOS_ATTR": ("INT64", [2]),
    "text_output": ("STRING", [-1]),
    "finish_reason": ("STRING", [-1]),
    "logprobs": ("STRING", [-1]),
    "cumulative_logprob": ("FP32", [-1]),
    "num_input_tokens": ("UINT32", [1]),
    "num_output_tokens": ("UINT32", [-1]),
    schema.OUTPUT_NAME: ("STRING", [1]),
}
POOLING_INPUTS: Declared = {
    "text_input": ("STRING", [-1]),
    "query": ("STRING", [-1]),
    "input_ids": ("INT64", [-1, -1]),
    "attention_mask": ("INT64", [-1, -1]),
}
_EMBEDDING_REQUEST = (
    *(EMBEDDING_INPUT, "return_num_input_tokens", "return_num_output_tokens"),
    *("text_output", "num_input_tokens", "num_output_tokens"),
)
_POOLING_OUTPUTS: Declared = {"embedding": ("FP32", [-1, -1]), "scores": ("FP32", [-1, -1])}
# Over HTTP, Triton turns an option into the input of its name, and refuses a value of another type. So these inputs
# would change what the text form's options mean, and are there only with the parameter `tensorrt_llm`.
_ALSO_OPTIONS = (
    *("max_tokens", "min_tokens", "temperature", "top_k", "top_p", "seed", "stop", "bad_words", "length_penalty"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def complete(config: dict[str, Any], pooling: bool = False) -> None:
    """Add the tensors that a configuration leaves out."""
    batched = config["max_batch_size"] > 0  # Triton then puts a dimension of its own in front
    inputs, outputs = (
        {name: (kind, dims[-1:] if batched else dims) for name, (kind, dims) in tensors.items()}
        for tensors in (_INPUTS, _OUTPUTS)
    )
    more_inputs, more_outputs = _tensorrts(batched)
    if "tensorrt_llm" not in config.get("parameters", {}):
        more_inputs = {name: tensor for name, tensor in more_inputs.items() if name not in _ALSO_OPTIONS}
    inputs, outputs = inputs | more_inputs | inputs, outputs | more_outputs | outputs
    if pooling:  # of the others, it keeps those that it can serve or that its file names
        own_inputs, own_outputs = (
            {name: (kind, dims[-1:] if batched else dims) for name, (kind, dims) in tensors.items()}
            for tensors in (POOLING_INPUTS, _POOLING_OUTPUTS)
        )
        written = {tensor["name"] for side in ("input", "output") for tensor in config[side]}
        kept = written | {schema.INPUT_NAME, schema.OUTPUT_NAME, *_EMBEDDING_REQUEST}
        inputs = {name: tensor for name, tensor in inputs.items() if name in kept} | own_inputs
        outputs = {name: tensor for name, tensor in outputs.items() if name in kept} | own_outputs
    declare(config, inputs, outputs)


def _tensorrts(batched: bool) -> tuple[Declared, Declared]:
    """In a model with no batch axis, the layout with token ids writes its own, as MindIE's does."""
    inputs: Declared = {}
    outputs: Declared = {}
    for merged, by_layout in ((inputs, tensorrt_tensors.INPUTS), (outputs, tensorrt_tensors.OUTPUTS)):
        merged |= by_layout["ensemble"] | by_layout["llmapi"]
        for name, (kind, dims) in by_layout["ids"].items():
            if name not in by_layout["llmapi"]:
                merged[name] = kind, dims if batched else [1, *dims]
    return inputs, outputs


def declare(config: dict[str, Any], inputs: Declared, outputs: Declared) -> None:
    """Every input becomes optional, since no request has them all."""
    for side, tensors in (("input", inputs), ("output", outputs)):
        declared = {tensor["name"]: tensor for tensor in config[side]}
        for name in declared.keys() - tensors.keys():
            raise LoadError(f"config.pbtxt: {side} {name} is not one of this model's")
        for name, (kind, dims) in tensors.items():
            if name not in declared:
                declared[name] = {"name": name, "data_type": f"TYPE_{kind}", "dims": dims}
                config[side].append(declared[name])
            elif declared[name]["data_type"] != f"TYPE_{kind}":
                raise LoadError(f"config.pbtxt: {side} {name} must be TYPE_{kind}")
    for tensor in config["input"]:
        tensor["optional"] = True


def scalar(inputs: Mapping[str, np.ndarray], name: str) -> Any:
    """The one value in a tensor; bytes for a string."""
    if name not in inputs:
        return None
    if inputs[name].size != 1:
        raise InvalidRequest(name, f"must hold one value (got shape {list(inputs[name].shape)})")
    return inputs[name].item()


def text(value: bytes, name: str) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise InvalidRequest(name, f"is not UTF-8: {error.reason} at byte {error.start}") from None


def strings(values: list[str] | list[bytes]) -> np.ndarray:
    return np.array([value.encode() if isinstance(value, str) else value for value in values], dtype=object)
