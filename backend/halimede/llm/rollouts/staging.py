"""Makes a checked folder of weights, which any rank can load at any time: now, after a sleep, or after a restart."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halimede.config.checkpoint import Checkpoint, open_checkpoint, rope_settings
from halimede.config.engine import EngineConfig
from halimede.config.quantization import stored_quantization
from halimede.config.scratch import scratch_folder
from halimede.models.registry import is_native
from halimede.models.weights.files import FLOATS, Stored, TensorFiles, fingerprints
from halimede.models.weights.writing import PartWriter
from halimede.protocol.errors import LoadError, did_you_mean
from halimede.protocol.weights import WeightUpdate
from halimede.runner.loading.survey import check_weights

_HEADS = ("lm_head.weight", "language_model.lm_head.weight")
_TABLES = ("embed_tokens.weight", "wte.weight", "embeddings.weight", "tok_embeddings.weight")
_IDLE_KEYS = ("dtype", "_version", "use_cache", "_token_id", "_name_or_path", "dropout", "_pdrop", "_coef")


class StoredNames:
    """Turns a trainer's tensors into those that transformers would save. It keeps experts stacked, for one."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config, self._checkpoint = config, checkpoint

    @cached_property
    def _model(self) -> Any:
        import transformers  # it takes seconds, and most names need none of it

        settings = self._checkpoint.for_transformers(self._config.trust_remote_code)
        named = (getattr(transformers, name, None) for name in settings.architectures or ())
        with torch.device("meta"):
            if own := next(filter(None, named), None):
                return own(settings)
            return transformers.AutoModelForCausalLM.from_config(
                settings, trust_remote_code=self._config.trust_remote_code
            )

    def convert(self, name: str, tensor: Tensor, known: dict[str, Stored]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        try:
            found, prefix = revert_weight_conversion(self._model, {name: tensor}), f"{self._model.base_model_prefix}."
        except Exception as error:  # a model's own code may raise anything
            raise LoadError(f"the model has no tensor {name!r:.200}, and transformers failed on it: {error}") from None

        def as_stored(own: str) -> str:
            return next((each for each in (own, own.removeprefix(prefix), prefix + own) if each in known), own)

        return {as_stored(own): values for own, values in found.items()}


class StagedWeights:
    """An update that is being put together. What it does not name stays as it is in `current`."""

    def __init__(self, checkpoint: Checkpoint, current: Path | None, names: StoredNames, spare: Path | None) -> None:
        """Random weights have no `current`, so their first update must be whole. `spare` is as for `PartWriter`."""
        self.spare = spare
        self._names, self._current = names, TensorFiles(current) if current else None
        self._known = self._current.stored if self._current else {}
        ties = checkpoint.config.get("tie_word_embeddings", checkpoint.text_config.get("tie_word_embeddings"))
        self._tied = bool(ties) or (bool(self._known) and self._known.keys().isdisjoint(_HEADS))
        self._given: set[str] = set()
        self._resources = ExitStack()
        self.folder = self._resources.enter_context(scratch_folder())

    def add(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        PartWriter(self.folder, self.spare).write(each for pair in tensors for each in self._checked(pair))

    def add_received(self, receive: Callable[[Path], None]) -> None:
        """`receive` writes files into a folder. They are taken as they are, unless a name has to change."""
        (inbox := self.folder / "received").mkdir()
        receive(inbox)
        files = TensorFiles(inbox)
        if files.stored.keys() <= self._known.keys() - set(_HEADS):
            for name, stored in files.stored.items():
                self._note(name, stored.shape, stored.dtype)
            for file in inbox.iterdir():
                file.rename(self.folder / file.name)
        else:
            self.add((name, files.read(name)) for name in files.stored)
        shutil.rmtree(inbox)

    def finish(self, check_current: Callable[[], None]) -> None:
        if not self._given:
            raise LoadError("the update has no tensors")
        if self._tied and self._given.intersection(_HEADS) and not any(x.endswith(_TABLES) for x in self._given):
            raise LoadError("the output head is tied to the embedding, so give the embedding")
        rest = sorted(self._known.keys() - self._given - set(_HEADS if self._tied else ()))
        if rest and self._current:
            PartWriter(self.folder, self.spare).write(zip(rest, map(self._current.read, rest), strict=True))
            check_current()
        places = {name: stored.file.name for name, stored in TensorFiles(self.folder).stored.items()}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))

    def close(self) -> None:
        self._resources.close()

    def _checked(self, pair: Any) -> Iterator[tuple[str, Tensor]]:
        match pair:
            case [str(name), Tensor() as tensor] if not tensor.is_meta:
                tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # of FSDP's shards
            case _:
                raise LoadError(f"each entry must be a name and a tensor with values (got {pair!r:.120})")
        plain = name in self._known or (self._tied and name in _HEADS)
        for own, values in ({name: tensor} if plain else self._names.convert(name, tensor, self._known)).items():
            if self._tied and own in _HEADS:
                self._given.add(own)
            else:
                self._note(own, tuple(values.shape), values.dtype)
                yield own, values

    def _note(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | str) -> None:
        if name in self._given:
            raise LoadError(f"{name:.200} is given twice")
        self._given.add(name)
        if not self._known:
            return
        if name not in self._known:
            raise LoadError(f"the model has no tensor {name!r:.200}{did_you_mean(name, self._known)}")
        _, wanted_shape, wanted_dtype = self._known[name]
        if shape != wanted_shape:
            raise LoadError(f"{name} has shape {list(shape)}, and the model's has {list(wanted_shape)}")
        if dtype != wanted_dtype and not {dtype, wanted_dtype} <= set(FLOATS.values()):
            raise LoadError(f"{name} is {dtype}, and the checkpoint stores it as {wanted_dtype}")


def checked_update(config: EngineConfig, checkpoint: Checkpoint, folder: Path, dtype: str) -> WeightUpdate:
    """Raises LoadError for all that the files' headers show, before any weight is touched."""
    if (folder / "config.json").exists():
        other = open_checkpoint(config.model_copy(update={"model": str(folder), "mmproj": None}), weights=False)
        _check_same_model(checkpoint, other)
    update = WeightUpdate(str(folder), dtype, fingerprints(folder))
    if is_native(config, checkpoint):
        check_weights(config, replace(checkpoint, update=update))
    else:
        TensorFiles(folder)
    return update


def _check_same_model(ours: Checkpoint, theirs: Checkpoint) -> None:
    """Each version of transformers saves other defaults, so only what both files state is compared."""

    def stated(checkpoint: Checkpoint) -> dict[str, Any]:
        settings = checkpoint.config | checkpoint.text_config | rope_settings(checkpoint.text_config)
        plain = {key: value for key, value in settings.items() if isinstance(value, int | float | str)}
        plain["quantization"] = stored.method if (stored := stored_quantization(checkpoint)) else "none"
        return {key: value for key, value in plain.items() if not key.endswith(_IDLE_KEYS)}

    old, new = stated(ours), stated(theirs)
    for key in sorted(old.keys() & new.keys()):
        if old[key] != new[key]:
            problem = f"its {key} is {new[key]!r:.80}, and the running model's is {old[key]!r:.80}"
            raise LoadError(f"{theirs.path}: {problem}. Another model needs a new engine, or `halimede upgrade`")
