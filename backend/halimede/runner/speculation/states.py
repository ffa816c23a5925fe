"""The target's hidden state at each token, where it lies in that token's cache block."""

import numpy as np
import torch
from torch import Tensor

from halimede.runner.step.state import RunnerState


class KeptStates:
    def __init__(self, states: Tensor) -> None:
        """`states` is [blocks, tokens, width]."""
        self._states, self._block_size = states, states.shape[1]

    def write(self, state: RunnerState, slots: np.ndarray, positions: np.ndarray, values: Tensor) -> None:
        self._states[self._places(state, slots, positions)] = values.to(self._states.dtype)

    def read(self, state: RunnerState, slots: np.ndarray, positions: np.ndarray) -> Tensor:
        return self._states[self._places(state, slots, positions)]

    def _places(self, state: RunnerState, slots: np.ndarray, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        owners, places = state.places(slots, positions)
        return state.pages[0][owners, 0, places // self._block_size], places % self._block_size


class HostStates(KeptStates):
    """Every step writes, and on a CPU torch's scatter wakes a second pool of threads, which spins through the next."""

    def __init__(self, states: Tensor) -> None:
        super().__init__(states)
        self._halved = states.dtype == torch.bfloat16
        self._array = (states.view(torch.uint16) if self._halved else states).numpy()

    def write(self, state: RunnerState, slots: np.ndarray, positions: np.ndarray, values: Tensor) -> None:
        rows = values.float().numpy()
        blocks = state.pages[0].numpy()[slots, 0, positions // self._block_size]
        self._array[blocks, positions % self._block_size] = (
            rows.view(np.uint32) + 0x8000 >> 16 if self._halved else rows
        )
