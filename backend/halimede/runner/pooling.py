"""A pooling model's step: each prompt's hidden states become one vector, however the prompt is cut into chunks."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F

from halimede.config.pooling import Mode, Pooling
from halimede.config.text import read_json
from halimede.kernels.transfer import download
from halimede.models.decoder import Decoder
from halimede.models.layers import Dense
from halimede.models.weights.safetensors import CheckpointWeights
from halimede.parallel.state import Communicator, ParallelState
from halimede.protocol.errors import LoadError
from halimede.protocol.step import COUNT, SLOT, START, StepPlan, StepResult
from halimede.runner.model import Model
from halimede.runner.steps import Sample, Stepper, Wait

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor] | None] = {
    "Identity": None,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": torch.sigmoid,
}


class PoolingStepper(Stepper):
    def __init__(
        self, model: Model, slots: int, parallel: ParallelState, communicator: Communicator | None = None
    ) -> None:
        super().__init__(model, slots, parallel, communicator)
        assert model.checkpoint.pooling
        self._modes, self._overflow = model.checkpoint.pooling.modes, model.platform.overflow
        self._layers = [
            (_floats(each.weight), 0 if each.bias is None else _floats(each.bias), each.activation)
            for each in model.pooled_layers
        ]
        self._lengths = np.zeros(slots + 1, np.int64)  # of each slot's prompt
        self._partial: dict[int, list[np.ndarray]] = {}  # by slot: for each mode, what its chunks so far come to

    def apply(self, plan: StepPlan) -> None:
        self.state.apply(plan)
        for slot, about in plan.new:
            self._lengths[slot] = about.prompt_length

    def start(self, model: Model, plan: StepPlan) -> Sample:
        counts, open_slots = plan.chunks[COUNT], len(self.state.open)
        ends, picked = counts.cumsum(), self._modes in (("cls",), ("lasttoken",))
        indices = (ends - counts if self._modes == ("cls",) else ends - 1) if picked else np.arange(counts.sum())
        lots = model.forward(plan, self.state, indices if self._parallel.last else indices[:0])
        chunks = list(
            zip(*plan.chunks[[SLOT, START, COUNT]].tolist(), self._lengths[plan.chunks[SLOT]].tolist(), strict=True)
        )

        def finish(_: np.ndarray | None) -> Wait:
            result = StepResult(np.zeros(len(plan) * self._parallel.last, np.int32), open_slots=open_slots)
            copies = [download(lot.float()) for lot in lots]  # one lot holds all of a step's rows
            if not (copies and self._parallel.samples):
                return lambda: result

            def pool() -> StepResult:
                (rows,) = copies[0]()
                return self._pool(result, chunks, rows[:, None] if picked else np.split(rows, ends[:-1]))

            if model.platform.queued:
                return pool
            pool()  # before the next step takes the rows' memory
            return lambda: result

        return finish

    def _pool(self, result: StepResult, chunks: list[tuple[int, ...]], parts: Iterable[np.ndarray]) -> StepResult:
        for row, ((slot, start, count, length), rows) in enumerate(zip(chunks, parts, strict=True)):
            before = self._partial.pop(slot, None) if start else None
            sofar = [
                _gathered(mode, rows, start, before[index] if before else None)
                for index, mode in enumerate(self._modes)
            ]
            if start + count < length:
                self._partial[slot], vector = sofar, rows[-1]
            else:
                whole = [values / _divisor(mode, length) for mode, values in zip(self._modes, sofar, strict=True)]
                vector = result.vectors[row] = self._project(np.concatenate(whole).astype(np.float32))
            if not np.isfinite(vector).all():
                result.tokens[row], result.errors[row] = -1, self._overflow.replace("the logits", "the hidden states")
        return result

    def _project(self, vector: np.ndarray) -> np.ndarray:
        for weight, bias, activation in self._layers:
            vector = np.einsum("ij,j", weight, vector) + bias  # BLAS would wake its threads
            vector = activation(torch.from_numpy(vector)).numpy() if activation else vector
        return vector


def load_pooled_layers(decoder: Decoder, pooling: Pooling) -> list[Dense]:
    if pooling.tokens:
        *against, wanted = decoder.head_rows([_token_id(decoder, token) for token in pooling.tokens])
        return [Dense((wanted - sum(against))[None])]
    if pooling.task == "classify":
        return decoder.load_classifier(len(pooling.labels))
    layers, width = [], decoder.config.hidden_size * len(pooling.modes)
    for folder in pooling.dense:
        layers.append(_read_dense(folder, width))
        width = len(layers[-1].weight)
    if pooling.dimensions and pooling.dimensions > width:
        raise LoadError(f"pooler_config.dimensions: {pooling.dimensions} is more than the model's {width}")
    return layers


def _read_dense(folder: Path, inputs: int) -> Dense:
    about, weights = read_json(folder / "config.json"), CheckpointWeights(folder)
    name = str(about.get("activation_function", "Tanh")).rpartition(".")[2]
    if name not in _ACTIVATIONS or about.get("use_residual"):
        raise LoadError(f"{folder}: a Dense module has no residual here, and one of {', '.join(_ACTIVATIONS)}")
    outputs = (weights.shape("linear.weight") or (0,))[0]
    bias = weights.read("linear.bias", (outputs,)) if about.get("bias", True) else None
    weight = weights.read("linear.weight", (outputs, inputs))
    weights.refuse_unread(lambda _: True)
    return Dense(weight, bias, _ACTIVATIONS[name])


def _token_id(decoder: Decoder, token: int | str) -> int:
    file = decoder.checkpoint.path / "tokenizer.json"
    found: int | str | None = token
    if isinstance(token, str):
        found = tokenizers.Tokenizer.from_file(str(file)).token_to_id(token) if file.exists() else None
    if not isinstance(found, int) or not 0 <= found < decoder.config.vocab_size:
        raise LoadError(f"classifier_from_token: {token!r:.80} is no token of {file}")
    return found


def _gathered(mode: Mode, rows: np.ndarray, start: int, before: np.ndarray | None) -> np.ndarray:
    """Rows are added one after another, so the sum is the same wherever the chunks end."""
    if mode in ("cls", "lasttoken"):
        return rows[-1].copy() if mode == "lasttoken" else rows[0].copy() if before is None else before
    if mode == "weightedmean":
        rows = rows * np.arange(start + 1, start + 1 + len(rows), dtype=np.float32)[:, None]
    rows = rows if before is None else np.vstack([before, rows])
    return rows.max(axis=0) if mode == "max" else np.add.reduce(rows, axis=0)


def _divisor(mode: Mode, length: int) -> float:
    return {"mean": length, "mean_sqrt_len_tokens": length**0.5, "weightedmean": length * (length + 1) / 2}.get(mode, 1)


def _floats(values: torch.Tensor) -> np.ndarray:
    return values.float().contiguous().numpy().copy()


def stepper_class(model: Model) -> type[Stepper]:
    return PoolingStepper if model.checkpoint.pooling else Stepper
