"""Requests through NVIDIA's own gRPC client, as existing programs send them."""

import json
import queue

import numpy as np
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype

TYPES = {"INPUT_IDS": np.int64, "TOP_K": np.int32, "SEED": np.uint64, "DO_SAMPLE": bool, "WATERMARK": bool}
ENDLESS = {"max_tokens": 10**6, "ignore_eos": True}
LONG_CONTEXT = {"max_model_len": 1 << 17, "allow_long_max_model_len": True}  # in which ENDLESS takes many minutes


class Failed(Exception):
    pass


def tensor(name, value):
    if isinstance(value, np.ndarray):
        array = value
    elif name.isupper():
        array = np.array([value if name == "INPUT_IDS" else [value]], TYPES.get(name, np.float32))
    elif isinstance(value, bool):
        array = np.array([value])
    else:
        array = np.array([json.dumps(value) if isinstance(value, dict) else value], object)
    return grpcclient.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


class Stream:
    """One gRPC stream. Leaving the `with` block cancels what is open on it."""

    def __init__(self, server, model="tiny"):
        self.model, self.open = model, 0
        self.client = grpcclient.InferenceServerClient(server.grpc)
        self.results = results = queue.SimpleQueue()
        self.client.start_stream(lambda result, error: results.put(error or result))

    def send(self, parameters=None, request_id="", timeout=None, **inputs):
        self.open += 1
        tensors = [tensor(name, value) for name, value in inputs.items()]
        self.client.async_stream_infer(
            self.model, tensors, request_id=request_id, parameters=parameters, timeout=timeout
        )
        return self

    def receive(self, seconds=120):
        """The next response's outputs as lists, with "id" and "final"."""
        result = self.results.get(timeout=seconds)
        if isinstance(result, Exception):
            self.open -= 1
            raise Failed(str(result))
        response = result.get_response()
        outputs = {output.name: result.as_numpy(output.name).tolist() for output in response.outputs}
        final = response.parameters["triton_final_response"].bool_param
        self.open -= final
        return outputs | {"id": response.id, "final": final}

    def responses(self, seconds=120):
        responses = [self.receive(seconds)]
        while not responses[-1]["final"]:
            responses.append(self.receive(seconds))
        return responses

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_stream(cancel_requests=self.open > 0)
        self.client.close()


def ask(server, parameters=None, model="tiny", **inputs):
    with Stream(server, model) as stream:
        return stream.send(parameters, **inputs).responses()


def joined(responses):
    return [token for response in responses for token in response["OUTPUT_IDS"]]
