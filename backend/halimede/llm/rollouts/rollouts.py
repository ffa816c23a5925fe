"""The calls that a trainer makes to one engine, under vLLM's names. `LLM` and the server's routes both come here."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from halimede.config.quantization import stored_quantization
from halimede.engine.control import PauseMode, Tag
from halimede.engine.engine import Engine
from halimede.llm.rollouts.staging import StagedWeights, StoredNames, checked_update
from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.protocol.jobs import ClearPages, JoinTrainer, ReceiveTensors
from halimede.protocol.params import StrictModel
from halimede.protocol.validation import checked

Version = Annotated[str, Field(min_length=1, max_length=256, coerce_numbers_to_str=True)]
Dtype = Literal["float32", "float16", "bfloat16", "float8_e4m3fn", "int8", "uint8", "int32", "int64"]


class InitInfo(StrictModel):
    master_address: str = Field(min_length=1, max_length=256)
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(default=1, ge=1)
    world_size: int = Field(ge=2)
    packed: Literal[False] = False


class UpdateInfo(StrictModel):
    names: list[str]
    dtype_names: list[Dtype]
    shapes: list[list[Annotated[int, Field(ge=0, lt=2**31)]]]
    packed: Literal[False] = False

    @model_validator(mode="after")
    def _one_of_each(self) -> "UpdateInfo":
        if not len(set(self.names)) == len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("needs distinct names, and one type and one shape for each")
        return self


class Rollouts:
    """Thread-safe. Weights that cannot be used raise LoadError, and the old ones serve on."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._control, self._lock = engine, engine.control, threading.RLock()
        self._names = StoredNames(engine.config, engine.checkpoint)
        self._in_use: StagedWeights | None = None
        self._retired: StagedWeights | None = None  # the next update writes over its files
        self._open: StagedWeights | None = None  # between start_weight_update and finish_weight_update
        self._trainer: str | None = None  # the address and port of the last to join
        engine.on_close.append(self._close)

    @property
    def weight_version(self) -> str:
        return self._control.wanted.version

    @checked
    def weight_info(self) -> dict[str, str | None]:
        transfer = self._engine.config.weight_transfer_config
        backend = None if transfer is None else transfer.get("backend", "nccl")
        return {"weight_version": self.weight_version, "backend": backend, "trainer": self._trainer}

    @checked
    def update_weights(self, weights: Any, weight_version: Version | None = None) -> str:
        if isinstance(weights, str | os.PathLike):
            self._check_updatable()
            if not os.path.isdir(folder := os.path.expanduser(weights)):
                raise LoadError(f"{folder!r:.300} is not a folder on the engine's machine")
            with self._lock:
                return self._load(Path(folder).resolve(), weight_version)
        if not isinstance(weights, Iterable):
            raise InvalidRequest("weights", "must be a folder, or tensors with their names")
        with self._lock:
            self.start_weight_update()
            with self._staging() as staged:
                staged.add(weights.items() if isinstance(weights, Mapping) else weights)
            return self.finish_weight_update(weight_version)

    @checked
    def reload_weights(self, weights_path: str | None = None, weight_version: Version | None = None) -> str:
        return self.update_weights(weights_path or self._engine.checkpoint.path, weight_version)

    @checked
    def update_weight_version(self, new_version: Version) -> None:
        self._control.relabel(new_version)

    @checked
    def init_weight_transfer_engine(self, init_info: InitInfo) -> None:
        if (backend := self.weight_info()["backend"]) is None:
            raise InvalidRequest("init_info", "needs an engine that was started with weight_transfer_config")
        if init_info.rank_offset + self.get_world_size() > init_info.world_size:
            raise InvalidRequest("init_info.world_size", f"leaves no room for {self.get_world_size()} ranks")
        ranks = self.get_world_size(include_dp=False)
        join = partial(JoinTrainer, init_info.master_address, init_info.master_port)
        with self._lock:
            self._trainer = f"{init_info.master_address}:{init_info.master_port}"
            self._engine.on_every_replica(
                lambda replica: join(init_info.rank_offset + replica * ranks, init_info.world_size, backend)
            )

    @checked
    def start_weight_update(self) -> None:
        """One that was started and never finished is dropped."""
        self._check_updatable()
        engine = self._engine
        with self._lock:
            self._drop_open()
            update = self._control.wanted.residency.update
            random = engine.config.load_format == "dummy"
            current = Path(update.folder) if update else None if random else engine.checkpoint.path
            self._open = StagedWeights(
                engine.checkpoint, current, self._names, self._retired.folder if self._retired else None
            )

    @checked
    def receive_weights(self, update_info: UpdateInfo) -> None:
        """It blocks while the trainer broadcasts them. A list of none only asks whether a trainer is still joined."""
        if not update_info.names:
            with self._lock:
                self._engine.on_every_replica(lambda _: ReceiveTensors([], None, None))
            return
        listed = list(zip(update_info.names, map(str, update_info.dtype_names), update_info.shapes, strict=True))

        def receive(folder: Path) -> None:
            spare = str(self._retired.folder) if self._retired else None
            self._engine.on_every_replica(
                lambda replica: ReceiveTensors(listed, None if replica else str(folder), spare)
            )

        with self._lock, self._staging() as staged:
            staged.add_received(receive)

    @checked
    def finish_weight_update(self, weight_version: Version | None = None) -> str:
        with self._lock, self._staging() as staged:
            staged.finish(partial(self._control.check_source, self._control.wanted.residency.update))
            version = self._load(staged.folder, weight_version)
            self._in_use, self._open = staged, None
            return version

    @checked
    def sleep(self, level: Annotated[int, Field(ge=0, le=2)] = 1, mode: PauseMode = "abort") -> None:
        if level:
            self._check_whole("sleep")
        self._control.sleep(level, mode)

    @checked
    def wake_up(self, tags: list[Tag] | None = None) -> None:
        self._control.wake_up(tags)

    @checked
    def is_sleeping(self) -> bool:
        return bool(self._control.asleep)

    @checked
    def pause(
        self, mode: PauseMode = "abort", clear_cache: bool = True, wait_for_inflight_requests: bool = False
    ) -> None:
        self._control.pause("wait" if wait_for_inflight_requests else mode, clear_cache)

    @checked
    def resume(self) -> None:
        self._control.resume()

    @checked
    def is_paused(self) -> bool:
        return self._control.paused

    @checked
    def abort_requests(self) -> None:
        self._control.abort_all()

    @checked
    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_external: bool = False) -> bool:
        if reset_external and self._engine.config.offloads:
            self._engine.on_every_replica(lambda _: ClearPages())
        self._control.reset_cache(reset_running_requests)
        return True

    @checked
    def get_world_size(self, include_dp: bool = True) -> int:
        config = self._engine.config
        return config.ranks * config.data_parallel_size if include_dp else config.ranks

    def _close(self) -> None:
        for staged in filter(None, (self._open, self._in_use, self._retired)):
            staged.close()

    def _load(self, folder: Path, version: str | None) -> str:
        engine = self._engine
        update = checked_update(engine.config, engine.checkpoint, folder, engine.footprint.precision)
        self._control.update(update, version)
        if self._retired:
            self._retired.close()
        self._retired, self._in_use = self._in_use, None
        return self.weight_version

    @contextmanager
    def _staging(self) -> Iterator[StagedWeights]:
        """A failure drops all of the update."""
        if self._open is None:
            raise LoadError("no update is open: it has failed, or start_weight_update was not called")
        try:
            yield self._open
        except BaseException:
            self._drop_open()
            raise

    def _drop_open(self) -> None:
        if self._open:
            self._open.close()
        self._open = None

    def _check_updatable(self) -> None:
        self._check_whole("new weights")
        if (stored := stored_quantization(self._engine.checkpoint)) and stored.method == "gguf":
            raise LoadError("a GGUF model takes no new weights; serve the checkpoint with quantization int4 or int8")

    def _check_whole(self, wanted: str) -> None:
        if self._engine.connector:
            raise LoadError(f"kv_transfer_config rules out {wanted}, since other servers read this one's blocks")
