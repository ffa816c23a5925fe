"""A Triton server, over gRPC. Load goes in the token form, so MindIE's own backend can be measured too."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2 as messages
from tritonclient.utils import np_to_triton_dtype

from halimede.measure.endpoints.native import NativeEndpoint
from halimede.measure.trace import LoadRequest, Trace
from halimede.protocol import schema, wire
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError
from halimede.serving.client import Client

DEFAULT_PORTS = (8001, 8111)  # Triton's own, and the one in MindIE's launch line

# The sampling tensors, by their names in lower case. Any other setting travels as a request parameter.
TENSORS: dict[str, tuple[type, Any]] = {
    "do_sample": (np.bool_, True),  # a temperature of 0 is greedy all the same
    "temperature": (np.float32, 1),
    "top_k": (np.int32, 0),
    "top_p": (np.float32, 1),
    "typical_p": (np.float32, 1),
    "seed": (np.uint64, None),
    "repetition_penalty": (np.float32, 1),
    "frequency_penalty": (np.float32, 0),
    "presence_penalty": (np.float32, 0),
    "watermark": (np.bool_, False),
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def find_server() -> str:
    for port in DEFAULT_PORTS:
        try:
            socket.create_connection(("localhost", port), timeout=2).close()
        except OSError:
            continue
        return f"localhost:{port}"
    ports = " or ".join(map(str, DEFAULT_PORTS))
    raise RequestError(ErrorKind.UNAVAILABLE, f"no server listens on localhost port {ports}; start one, or give --url")


class TritonEndpoint(NativeEndpoint):
    """`url` and `model` are looked up when they are None."""

    def __init__(self, url: str | None = None, model: str | None = None, timeout: float = 1800) -> None:
        self._timeout = timeout
        self.url = url.removeprefix("grpc://") if url else find_server()
        self.client = Client(self.url, model)
        self.triton_model = self.client.model
        # A request and then a half-close is a one-way stream to gRPC, which needs no Python threads beside the
        # caller's. The bandwidth probe would answer small responses with pings, at a cost to both ends.
        self._channel = grpc.insecure_channel(self.url, [("SingleThreadedUnaryStream", 1), ("grpc.http2.bdp_probe", 0)])
        self._infer = self._channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            messages.ModelInferRequest.SerializeToString,
            messages.ModelStreamInferResponse.FromString,
        )

    def stream(self, request: LoadRequest, timeout: float | None = None, request_id: str = "") -> Iterator[memoryview]:
        """The token ids in each response."""
        responses = self._infer(self._request(request, request_id), timeout)
        try:
            for response in responses:
                if response.error_message:
                    raise wire.decode_error(response.error_message)
                result = response.infer_response
                outputs = dict(zip((out.name for out in result.outputs), result.raw_output_contents, strict=True))
                if outputs:
                    yield memoryview(outputs["OUTPUT_IDS"]).cast("q")
                    if any(outputs["IBIS_EOS_ATTR"][:8]):
                        with suppress(grpc.RpcError):
                            next(responses, None)  # let the stream close, or the server would see a cancellation
                        return
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise RequestError(ErrorKind.DEADLINE, f"no end after {timeout:g} s") from None
            raise RequestError(ErrorKind.UNAVAILABLE, f"Triton at {self.url}: {error.details()}") from None
        finally:
            responses.cancel()
        raise RequestError(ErrorKind.UNAVAILABLE, "the stream closed before the end flag")

    def send(self, request: LoadRequest, trace: Trace, timeout: float) -> None:
        for tokens in self.stream(request, timeout):
            trace.add(len(tokens))

    def ask(self, request: schema.AnyRequest) -> schema.Response:
        return self.client.ask(request, self._timeout)

    def close(self) -> None:
        self._channel.close()
        self.client.close()

    def _request(self, request: LoadRequest, request_id: str) -> Any:
        message = messages.ModelInferRequest(model_name=self.triton_model, id=request_id)
        tensors = {"INPUT_IDS": np.array([request.prompt], np.int64)}
        for name, (dtype, default) in TENSORS.items():
            if (value := request.sampling.get(name, default)) is not None:
                tensors[name.upper()] = _scalar(name.upper(), value, dtype)
        for name, array in tensors.items():
            message.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
            message.raw_input_contents.append(array.tobytes())
        for name, value in request.sampling.items():
            if name not in TENSORS and value is not None:
                setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)
        return message


def _scalar(name: str, value: Any, dtype: type) -> np.ndarray:
    """A [1, 1] tensor. numpy alone would wrap a seed of -1 around and round a TOP_K of 0.5 down."""
    array: np.ndarray = np.array([[value]])
    if array.dtype.kind in "biuf":
        array = array.astype(dtype)
        if dtype is np.float32 or array.item() == value:
            return array
    raise InvalidRequest(name, f"{value!r:.40} is not a {np.dtype(dtype).name}")
