"""One request at a time in the token form, with its measurements: the classes behind client/infer_client.py."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from halimede.measure.endpoints.triton import TENSORS, TritonEndpoint
from halimede.measure.trace import LoadRequest, Trace
from halimede.protocol.errors import InvalidRequest, RequestError


@dataclass
class InferRequest:
    request_id: int | str
    input_tensor: Any  # token ids shaped [L] or [1, L]: a list, an array or a CPU tensor
    input_lens: Any  # how many of them are the prompt, the rest being padding; None for all
    question: str  # the prompt's text, only to count its characters
    sampling_param: Mapping[str, Any] | None = None  # by tensor name; also max_tokens and other request parameters
    model_name: str | None = None  # default: the server's only model

    def job(self) -> LoadRequest:
        ids = np.asarray(self.input_tensor)
        if ids.dtype.kind not in "iu" or ids.shape not in ((ids.size,), (1, ids.size)):
            raise InvalidRequest("input_tensor", f"must be integers shaped [L] or [1, L] (got {ids.dtype} {ids.shape})")
        length = ids.size if self.input_lens is None else _one("input_lens", self.input_lens)
        if not isinstance(length, int) or not 1 <= length <= ids.size:
            raise InvalidRequest("input_lens", f"must be from 1 to input_tensor's {ids.size} (got {length!r})")
        sampling = {"do_sample": False}
        for name, value in (self.sampling_param or {}).items():
            if name != name.lower() and name.lower() not in TENSORS:
                raise InvalidRequest(name, f"is not one of {', '.join(TENSORS).upper()}")
            sampling[name.lower()] = _one(name, value)
        return LoadRequest(ids.ravel()[:length].tolist(), sampling, len(self.question))


class ModelClient:
    def __init__(self, client_id: int | str, server_url: str | None = None, timeout: float = 1800.0) -> None:
        self.client_id = client_id
        self.server_url = server_url
        self.timeout = timeout
        self.output_ids: list[int] = []  # of the last request
        self._endpoints: dict[str | None, TritonEndpoint] = {}

    def infer(self, request: InferRequest) -> tuple[bool, Trace]:
        """Whether the request succeeded, and its measurements, whose `error` says why not."""
        trace, self.output_ids = Trace(self.client_id, len(request.question)), []
        try:
            load = request.job()
            if request.model_name not in self._endpoints:
                self._endpoints[request.model_name] = TritonEndpoint(self.server_url, request.model_name)
            trace = Trace(self.client_id, load.characters, len(load.prompt))
            for tokens in self._endpoints[request.model_name].stream(load, self.timeout, str(request.request_id)):
                trace.add(len(tokens))
                self.output_ids += tokens
        except RequestError as error:
            trace.error = str(error)
        return trace.error is None, trace

    def close(self) -> None:
        while self._endpoints:
            self._endpoints.popitem()[1].close()


def _one(name: str, value: Any) -> Any:
    array = np.asarray(value)
    if array.size != 1:
        raise InvalidRequest(name, f"must hold one value (got shape {array.shape})")
    return array.item()
