"""A trainer's side of a weight transfer to a server."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import torch

from halimede.kernels.weights.formats import dtype_name
from halimede.llm.rollouts.rollouts import UpdateInfo
from halimede.parallel.store import serve_store
from halimede.parallel.trainer_group import TIMEOUT, TrainerGroup
from halimede.protocol.errors import LoadError
from halimede.protocol.validation import validating


class WeightSender:
    """Joins the server at `url` in a torch.distributed group, which its ranks find at this machine's `address`.

    `device` is a GPU of the trainer's if the server's backend is nccl. A refusal raises LoadError.
    """

    def __init__(
        self, url: str, admin_key: str | None = None, address: str = "127.0.0.1", device: str | torch.device = "cpu"
    ) -> None:
        headers = {"authorization": f"Bearer {admin_key}"} if admin_key else {}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False)
        self._thread = ThreadPoolExecutor(1, "halimede-sender")
        self._address, self._device = address, torch.device(device)
        self._join()

    def send(
        self, named_tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]], version: str | None = None
    ) -> str:
        """Returns the new weights' version once they serve."""
        tensors = dict(named_tensors)
        if not tensors:
            raise LoadError("there are no tensors to send")
        info = _describe(tensors)
        # The server's refusals of these two would be read only after the broadcast had timed out.
        with validating():
            UpdateInfo.model_validate(info)
        if not self._is_joined():
            self._join()
        self._call("POST", "/start_weight_update")
        received = self._thread.submit(self._call, "POST", "/update_weights", {"update_info": info})
        try:
            for tensor in tensors.values():
                self._group.broadcast(tensor.detach().to(self._group.device).contiguous())
        finally:
            received.result()
        return self._call("POST", "/finish_weight_update", {"weight_version": version})["weight_version"]

    def close(self) -> None:
        self._thread.shutdown()
        self._http.close()

    def _is_joined(self) -> bool:
        """Not after a restart, an upgrade or a failed transfer, nor once another sender has joined."""
        try:
            self._call("POST", "/update_weights", {"update_info": _describe({})})
        except LoadError:
            return False
        return self._call("GET", "/weight_info")["trainer"] == f"{self._address}:{self._port}"

    def _join(self) -> None:
        size = self._call("GET", "/get_world_size")["world_size"] + 1
        wanted = "nccl" if self._device.type == "cuda" else "gloo"
        if (backend := self._call("GET", "/weight_info")["backend"]) != wanted:
            raise LoadError(f"this needs {wanted}, and the server's --weight-transfer-config gives {backend}")
        store, self._port = serve_store(self._address, TIMEOUT)
        info = {"master_address": self._address, "master_port": self._port, "rank_offset": 1, "world_size": size}
        joined = self._thread.submit(self._call, "POST", "/init_weight_transfer_engine", {"init_info": info})
        self._group = TrainerGroup(store, self._address, 0, size, self._device)
        joined.result()

    def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        reply = self._http.request(method, path, json=body)
        if not reply.is_success:
            raise LoadError(f"{path} answered {reply.status_code}: {reply.text:.1000}")
        return reply.json()


def _describe(tensors: Mapping[str, torch.Tensor]) -> dict[str, list[Any]]:
    return {
        "names": list(tensors),
        "dtype_names": [dtype_name(tensor.dtype) for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }
