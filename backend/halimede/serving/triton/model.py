"""The class that Triton's Python backend loads. Importing it brings in no torch, since Triton does so twice."""

import gc
import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb
from loguru import logger

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.repository import read_model
from halimede.llm.assemble import start_engine
from halimede.llm.service import Service
from halimede.processing.pooling import tasks_of
from halimede.protocol.caller import MAX_ID_CHARACTERS
from halimede.protocol.errors import LoadError, RequestError
from halimede.serving.dialects.triton import read_request
from halimede.serving.dialects.triton.native import NativeDialect
from halimede.serving.triton import tensors
from halimede.serving.triton.instances import for_instance, instance_gpus
from halimede.serving.triton.link import ABORT, DRAIN, LauncherLink
from halimede.serving.triton.metrics import TritonMetrics
from halimede.serving.triton.replies import internal_error, read_inputs, send_error
from halimede.serving.triton.responder import Responder
from halimede.serving.triton.stub import follow_python_path, unlink_shared_memory
from halimede.serving.triton.watch import ModelName, Watch


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        unlink_shared_memory()  # this runs in a stub of its own
        given = config.as_dict()
        tensors.complete(given, pooling := _pools(given))
        if not pooling:
            config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args: dict[str, str]) -> None:
        link = self._link = LauncherLink()
        name, version, model = args["model_name"], args["model_version"], json.loads(args["model_config"])
        gpus, device = instance_gpus(model), int(args["model_instance_device_id"])
        labels = {"model": name, "version": version} | ({"gpu": str(device)} if len(gpus) > 1 else {})
        try:
            unlink_shared_memory()
            _check_numpy()
            follow_python_path()
            engine = start_engine(for_instance(_read_settings(model, name), gpus, device))
            try:
                self._task = tasks_of(engine.checkpoint.pooling)[0]
                self._decoupled = pb.using_decoupled_model_transaction_policy(model)
                if self._task == "generate" and not self._decoupled:
                    raise LoadError("config.pbtxt: model_transaction_policy: must be decoupled")
                number = gpus.index(device) if len(gpus) > 1 else 0
                self._service = Service(engine, (number, len(gpus)))
                self._metrics = TritonMetrics(self._service, labels, number)
            except BaseException:
                engine.close()
                raise
        except LoadError as error:
            link.report({"refused": str(error)})
            raise pb.TritonModelException(str(error)) from None
        except Exception as error:
            logger.exception("The model did not load")
            link.report({"broken": f"The model did not load: {error}"})
            raise
        gc.freeze()  # a full collection over torch's objects would stall every stream for tens of milliseconds
        self._responder = Responder(self._service, self._metrics)
        self._responder.start()
        self._watch = Watch(
            self._service, self._responder, link, ModelName(name, int(version), model["max_batch_size"] > 0)
        )

    def execute(self, requests: list[Any]) -> None:
        if DRAIN in self._link.orders():
            self._service.drain()
        for request in requests:
            sender = request.get_response_sender()
            try:
                timeout, parameters = request.timeout() / 1e6 or None, request.parameters()
                dialect = read_request(
                    read_inputs(request), parameters, timeout, self._service.engine.config, self._task
                )
                logged_id = dialect.request_id if isinstance(dialect, NativeDialect) else None
                if isinstance(dialect, NativeDialect) and not self._decoupled:
                    dialect.answer_once()
                self._responder.open(sender, dialect, logged_id, request.request_id()[:MAX_ID_CHARACTERS])
            except Exception as problem:
                error = problem if isinstance(problem, RequestError) else internal_error(problem)
                self._metrics.failed(error)
                send_error(sender, error)

    def is_ready(self) -> bool:
        """Newer servers ask this; 2.51 does not."""
        return self._service.engine.ready and not self._service.draining

    def finalize(self) -> None:
        self._watch.close()
        self._service.close(0 if ABORT in self._link.orders() else self._service.engine.config.drain_seconds)
        self._responder.close()
        self._metrics.close()


def _pools(model: dict[str, Any]) -> bool:
    """A model that cannot be opened is left for `initialize` to report."""
    try:
        follow_python_path()
        return open_checkpoint(_read_model(model)[0], weights=False).pooling is not None
    except LoadError:
        return False


def _read_model(model: dict[str, Any]) -> tuple[EngineConfig, list[str]]:
    parameters = {key: value["string_value"] for key, value in model.get("parameters", {}).items()}
    return read_model(Path(pb.get_model_dir()), parameters)


def _read_settings(model: dict[str, Any], name: str) -> EngineConfig:
    config, idle = _read_model(model)
    if config.node_rank:
        raise LoadError("node_rank: only node 0 runs Triton; start the other nodes with `halimede serve`")
    if idle:
        pb.Logger.log_warn(f"Model {name}: these settings have no effect: {', '.join(idle)}")
    return config


def _check_numpy() -> None:
    """A stub that was built for numpy 1 misreads tensors under numpy 2, without any error."""
    sent = np.array([[1, 2, 3]], np.int64)
    if not np.array_equal(pb.Tensor("check", sent).as_numpy(), sent):
        raise LoadError(f"this Triton's Python backend corrupts tensors under numpy {np.__version__}: use numpy<2")
