"""A model that has one of TensorRT-LLM's layouts, and passes its requests to a Halimede model. It loads no weights."""

import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import triton_python_backend_utils as pb

from halimede.protocol import schema, validation, wire
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.serving.dialects.triton.tensorrt import TensorRTDialect
from halimede.serving.triton import tensorrt_tensors, tensors
from halimede.serving.triton.replies import internal_error, read_inputs, send_error, send_tensors
from halimede.serving.triton.stub import unlink_shared_memory

MAX_OPEN = 4096  # each has a thread
_POLL_SECONDS = 0.2


class ThinModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        unlink_shared_memory()
        given = config.as_dict()
        layout = _parameter(given, "layout", *tensorrt_tensors.INPUTS)
        tensors.declare(given, tensorrt_tensors.INPUTS[layout], tensorrt_tensors.OUTPUTS[layout])
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args: dict[str, str]) -> None:
        unlink_shared_memory()
        config = json.loads(args["model_config"])
        self._layout, self._engine_model = _parameter(config, "layout"), _parameter(config, "engine_model")
        self._open: dict[str, Any] = {}  # the response senders, by call id
        self._closed = threading.Event()
        self._watch = threading.Thread(target=self._pass_on_cancellations, name="halimede-thin-watch", daemon=True)
        self._watch.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                if len(self._open) >= MAX_OPEN:
                    raise RequestError(ErrorKind.OVERLOADED, f"{MAX_OPEN} requests are open")
                options = validation.read_object(request.parameters() or "{}", "parameters")
                dialect = TensorRTDialect(
                    read_inputs(request), {"timeout": request.timeout() / 1e6 or None} | options, self._layout
                )
                dialect.request.call_id = call_id = secrets.token_hex(16)
                self._open[call_id] = sender
                threading.Thread(target=self._relay, args=(dialect, call_id), name="halimede-thin", daemon=True).start()
            except Exception as problem:
                send_error(sender, problem if isinstance(problem, RequestError) else internal_error(problem))

    def finalize(self) -> None:
        self._closed.set()
        self._watch.join()

    def _relay(self, dialect: TensorRTDialect, call_id: str) -> None:
        sender, ended = self._open[call_id], False
        try:
            for response in self._call(dialect.request):
                parts = list(dialect.write(response))
                for part in parts:
                    send_tensors(sender, part, ended := response["final"] and part is parts[-1])
            if not ended:
                raise RequestError(ErrorKind.UNAVAILABLE, f"the model {self._engine_model} ended before its last reply")
        except Exception as problem:
            error = problem.renamed(dialect.names) if isinstance(problem, RequestError) else internal_error(problem)
            if not ended:
                send_error(sender, error)
        finally:
            del self._open[call_id]

    def _call(self, call: schema.AnyRequest) -> Iterator[schema.Response]:
        given = [pb.Tensor(schema.INPUT_NAME, tensors.strings([wire.encode_request(call)]))]
        request = pb.InferenceRequest(
            model_name=self._engine_model, inputs=given, requested_output_names=[schema.OUTPUT_NAME]
        )
        try:
            for response in request.exec(decoupled=True):
                if response.has_error():
                    raise wire.decode_error(response.error().message())
                for tensor in response.output_tensors():
                    yield wire.decode_response(tensor.as_numpy().item())
        except pb.TritonModelException as error:
            raise wire.decode_error(str(error)) from None

    def _pass_on_cancellations(self) -> None:
        """Triton 2.51 does not cancel a request that a model made, so this sends Halimede's own cancel."""
        while not self._closed.wait(_POLL_SECONDS):
            for call_id in list(self._open):
                with suppress(KeyError, RequestError):
                    if self._open[call_id].is_cancelled():
                        list(self._call(schema.CancelRequest(call_id=call_id)))
                time.sleep(0.002)  # each asks the server, and waits


def _parameter(config: dict[str, Any], name: str, *choices: str) -> Any:
    value = config["parameters"].get(name, {}).get("string_value")
    if not value or (choices and value not in choices):
        raise pb.TritonModelException(f"config.pbtxt: needs the parameter {name}: {' or '.join(choices) or 'a model'}")
    return value
