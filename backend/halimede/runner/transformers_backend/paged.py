"""Our paged attention inside a transformers model.

A step's tokens go in as one row with their own positions. That is right only if attention is the one place where
tokens meet, so `trace` finds out before any request does.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from halimede.kernels.interface import Attention, Kernels
from halimede.runner.transformers_backend.forward import Baseline, Forward

_NAME = "halimede"
_Attend = Callable[[Attention, Tensor, Tensor, Tensor], Tensor]  # of Q, K and V, each [tokens, heads, dim]
_attend: ContextVar[_Attend] = ContextVar("attend")


class Unsuited(Exception):
    """Why a model cannot use paged attention."""


class Layer(NamedTuple):
    core: Attention
    device: torch.device


def trace(forward: Forward, baseline: Baseline) -> list[Layer]:
    """Switch the model to our attention, and list its calls in order. If it is unsuited, it is left as it was."""
    model = forward.model
    settings = model.config.get_text_config()
    kinds = set(getattr(settings, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise Unsuited(f"it has {min(others)} layers")
    if not getattr(model, "_supports_attention_backend", False) or "position_ids" not in forward.takes:
        raise Unsuited("it does not use transformers' attention interface")
    layers: list[Layer] = []
    order = list(reversed(range(len(baseline.tokens))))  # anything that goes by rows instead of positions is now wrong

    def attend(core: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        layers.append(Layer(core, q.device))
        positions = torch.tensor(order, device=q.device)
        back = positions[:, None] - positions
        seen = (back >= 0) & (back < (core.window or len(order)))
        k, v = (each.repeat_interleave(core.heads // core.kv_heads, dim=1) for each in (k, v))
        q, k, v = (each.transpose(0, 1) for each in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, seen, scale=core.scale).transpose(0, 1)

    before, settings._attn_implementation = settings._attn_implementation, _NAME
    try:
        with _attending(attend):
            logits = forward(baseline.tokens[::-1], order, order)[0]
        if not layers or not baseline.agrees(logits):
            raise Unsuited("its tokens meet outside plain attention")
        slides = "sliding_attention" in kinds if kinds else getattr(settings, "sliding_window", None)
        if slides and not any(layer.core.window for layer in layers):
            raise Unsuited("it keeps its sliding window in a mask")
    except Exception as error:
        settings._attn_implementation = before
        raise error if isinstance(error, Unsuited) else Unsuited(f"{type(error).__name__}: {error}") from None
    return layers


class Paged:
    """Each traced layer is a recording of its own, since torch does the work in between."""

    def __init__(self, forward: Forward, layers: list[Layer], kernels: dict[torch.device, Kernels]) -> None:
        self._forward = forward
        self._inputs: dict[tuple[torch.device, int, int], Tensor] = {}
        self._layers = [self._record(kernels[device], core) for core, device in layers]

    def logits(self, tokens: Sequence[int], positions: Sequence[int], rows: Sequence[int]) -> Tensor:
        """The kernels' batches must already hold this step."""
        layers = iter(self._layers)

        def attend(_: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            inputs, run = next(layers)
            inputs[: len(q)] = torch.cat([q, k, v], dim=1)
            with torch.get_device_module(q.device).device(q.device) if q.device.type != "cpu" else nullcontext():
                return run().reshape(q.shape).to(q.dtype)

        with _attending(attend):
            return self._forward(tokens, positions, rows)[0]

    def _record(self, k: Kernels, core: Attention) -> tuple[Tensor, Callable[[], Tensor]]:
        shape = (core.heads + 2 * core.kv_heads, core.head_dim)
        if (key := (k.device, *shape)) not in self._inputs:
            self._inputs[key] = torch.zeros(len(k.batch.token_ids), *shape, dtype=k.dtype, device=k.device)
        inputs = self._inputs[key]
        return inputs, k.record(lambda: k.attention(k.wrap(inputs.flatten(1)), core, None))


@contextmanager
def _attending(attend: _Attend) -> Iterator[None]:
    before = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(before)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """What transformers calls, with [1, heads, tokens, dim]. It makes no mask for a custom attention."""
    extras = {
        "a mask of its own": attention_mask,
        "capped scores": options.get("softcap"),
        "sinks": options.get("s_aux"),
    }
    for name, extra in extras.items():
        if extra is not None:
            raise Unsuited(f"its attention has {name}")
    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    dim, value_dim = q.shape[2], v.shape[2]
    if value_dim > dim:
        raise Unsuited("its values are wider than its keys")
    core = Attention(q.shape[1], k.shape[1], dim, float(scaling or dim**-0.5), sliding_window or None)
    attended = _attend.get()(core, q, k, F.pad(v, (0, dim - value_dim)) if value_dim < dim else v)
    return attended[None, ..., :value_dim].contiguous(), None


AttentionInterface.register(_NAME, _attention)
