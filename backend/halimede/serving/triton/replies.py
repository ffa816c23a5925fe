"""Triton's own objects: a request's tensors, and the responses and errors that answer it."""

import math
from typing import Any

import triton_python_backend_utils as pb
from loguru import logger

from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError
from halimede.serving.triton.tensors import Tensors

_MAX_INPUT_VALUES = 1 << 24
_FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_CODES = {
    ErrorKind.INVALID: "INVALID_ARG",
    ErrorKind.OVERLOADED: "UNAVAILABLE",
    ErrorKind.DEADLINE: "UNAVAILABLE",  # as for Triton's own time-outs
    ErrorKind.CANCELLED: "CANCELLED",
    ErrorKind.UNAVAILABLE: "UNAVAILABLE",
    ErrorKind.INTERNAL: "INTERNAL",
}


def read_inputs(request: Any) -> Tensors:
    inputs = {}
    for tensor in request.inputs():
        if math.prod(tensor.shape()) > _MAX_INPUT_VALUES:
            raise InvalidRequest(tensor.name(), f"has more than {_MAX_INPUT_VALUES} values")
        inputs[tensor.name()] = tensor.as_numpy()
    return inputs


def send_tensors(sender: Any, tensors: Tensors, final: bool) -> None:
    response = pb.InferenceResponse([pb.Tensor(name, values) for name, values in tensors.items()])
    sender.send(response, flags=_FINAL if final else 0)


def send_error(sender: Any, error: RequestError) -> None:
    failure = pb.TritonError(str(error), getattr(pb.TritonError, _CODES[error.kind]))
    sender.send(pb.InferenceResponse([], error=failure), flags=_FINAL)


def internal_error(error: Exception) -> RequestError:
    logger.error("A request failed in the Triton backend: {}", type(error).__name__)  # its text may quote the prompt
    return RequestError(ErrorKind.INTERNAL, f"{type(error).__name__}: {error!s:.300}")
