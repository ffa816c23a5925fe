"""The LoRA adapters that requests can name."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

from halimede.config.caches import fingerprint
from halimede.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from halimede.config.lora import lora_limits, named_adapters, open_adapter
from halimede.engine.engine import Engine
from halimede.protocol.errors import InvalidRequest, LoadError, did_you_mean
from halimede.protocol.request import Adapter
from halimede.protocol.schema import AdapterUse

MAX_ADAPTERS = 16384


@dataclass(frozen=True)
class LoRARequest:
    """An adapter for `LLM`'s methods, as in vLLM. It is read again whenever its id or its files have changed."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    load_inplace: bool = False  # read the files again

    def __post_init__(self) -> None:
        if not isinstance(self.lora_int_id, int) or self.lora_int_id < 1:
            raise InvalidRequest("lora_int_id", f"must be a positive integer (got {self.lora_int_id!r:.80})")


class AdapterRegistry:
    """Thread-safe."""

    def __init__(self, engine: Engine) -> None:
        """Raises LoadError for an adapter of the settings that cannot be served."""
        config, checkpoint = engine.config, engine.checkpoint
        self._engine, self._limits, self._lock = engine, lora_limits(config, checkpoint), threading.RLock()
        self._enabled = config.enable_lora or bool(config.lora_modules)
        self._reserved = {config.served_model_name or config.model, *config.served_model_aliases}
        self._named: dict[str, Adapter] = {}
        self._sources: dict[str, str] = {}  # as they were given
        self._requested: dict[str, tuple[str, list[str], Adapter]] = {}  # each LoRARequest's path and files, by key
        self._own = self._open(config.model, str(checkpoint.adapter)) if checkpoint.adapter else None
        self._configured = named_adapters(config)
        for name, path in self._configured.items():
            try:
                self.add(name, path)
            except InvalidRequest as error:
                raise LoadError(f"lora_modules: {error.message}") from None

    def find(self, name: str | None) -> Adapter | None:
        """With no name, the model's own adapter, if it has one."""
        if name is None:
            return self._own
        if adapter := self._named.get(name):
            return adapter
        if requested := self._requested.get(name):
            return requested[2]
        self._need_enabled("lora_name")
        raise InvalidRequest("lora_name", f"there is no adapter {name!r:.80}{did_you_mean(name, self._named.copy())}")

    def add(self, name: str, path: str, replace: bool = False) -> None:
        """Requests that are open keep the adapter that they began with."""
        self._need_enabled("lora_name")
        with self._lock:
            if name in self._reserved or (name in self._named and not replace):
                problem = "is the model's own name" if name in self._reserved else "is loaded; give load_inplace"
                raise InvalidRequest("lora_name", f"{name!r:.80} {problem}")
            if len(self._named) >= MAX_ADAPTERS and name not in self._named:
                raise InvalidRequest("lora_name", f"{MAX_ADAPTERS} adapters are loaded, which is the limit")
            try:
                adapter = self._open(name, path)
            except LoadError as error:
                raise InvalidRequest("lora_path", str(error)) from None
            self._sources[name], self._named[name] = path, adapter

    def take_over(self, old: "AdapterRegistry") -> None:
        """Those that clients have loaded into an earlier version. Raises LoadError if one does not suit this one."""
        for name, path in old._sources.copy().items():
            settings_agree = self._configured.get(name) == old._configured.get(name)
            if path != old._configured.get(name) and settings_agree and path != self._sources.get(name):
                try:
                    self.add(name, path, replace=True)
                except InvalidRequest as error:
                    raise LoadError(
                        f"the loaded adapter {name!r:.80} must be unloaded first: {error.message}"
                    ) from None

    def ensure(self, request: LoRARequest) -> str:
        """The key that `find` gives it for. Its name alone then stands for the adapter that was last read under it."""
        if not isinstance(request, LoRARequest):
            raise InvalidRequest("lora_request", "must be a halimede.LoRARequest")
        self._need_enabled("lora_request")
        name, path = request.lora_name, os.fspath(request.lora_path)
        key, files = f"{name}\n{request.lora_int_id}", _fingerprints(path)  # no name has a line break
        with self._lock:
            known = self._requested.get(key)
            taken = known[0] if known else self._configured.get(name, path)
            if taken != path and not request.load_inplace:
                raise InvalidRequest("lora_request", f"{name!r:.80} is the adapter at {taken}")
            if known is None or known[1] != files or request.load_inplace:
                self.add(name, path, replace=True)
                self._requested.pop(key, None)
                self._requested[key] = path, files, self._named[name]
            if len(self._requested) > MAX_ADAPTERS:
                del self._requested[next(iter(self._requested))]
        return key

    def remove(self, name: str) -> Adapter:
        with self._lock:
            self.find(name)
            del self._sources[name]
            return self._named.pop(name)

    def describe(self) -> AdapterUse | None:
        if not (self._enabled and self._limits):
            return None
        open_ones = self._engine.adapters_in_use()
        running, waiting = (sorted({one.name for one, runs in open_ones if runs == wanted}) for wanted in (True, False))
        return {"paths": self._sources.copy(), "slots": self._limits.slots, "running": running, "waiting": waiting}

    def _need_enabled(self, field: str) -> None:
        if not self._enabled:
            raise InvalidRequest(field, "needs an engine that was started with enable_lora")

    def _open(self, name: str, path: str) -> Adapter:
        assert self._limits
        try:
            adapter = open_adapter(name, path, self._limits.rank, self._engine.config.download_dir)
            if foreign := sorted(set.intersection(*map(set, self._engine.check_adapter(adapter)))):
                listed = f"{foreign[0]:.200}" + f" and {len(foreign) - 1} more" * (len(foreign) > 1)
                raise LoadError(f"it is for another base model, or for experts or an image encoder: it has {listed}")
        except LoadError as error:
            raise LoadError(f"the adapter {name!r:.80} is refused: {error}") from None
        return adapter


def _fingerprints(path: str) -> list[str]:
    """Of an adapter's files, if it is a folder."""
    files = (Path(os.path.expanduser(path), name) for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS))
    return [fingerprint(file) for file in files if os.path.isfile(file)]
