"""Our paged attention inside a transformers model.

A step's tokens go in as one row with their own positions. That is right only if attention is the one place where
tokens meet, so `trace` finds out before any request does.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from halimede.kernels.backend import Body, Kernels, RunBody
from halimede.kernels.layers import Attention
from halimede.protocol.step import StepPlan
from halimede.runner.model import CompiledModel, ModelOutput
from halimede.runner.step.batch import BatchWriter
from halimede.runner.step.sampling import Picks
from halimede.runner.step.state import RunnerState
from halimede.runner.transformers_backend.forward import SAMPLED_ROWS, Baseline, Forward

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


class Paged(CompiledModel):
    """Each traced layer is compiled alone, since torch does the work in between."""

    def __init__(
        self,
        forward: Forward,
        layers: list[Layer],
        kernels: dict[torch.device, Kernels],
        writers: dict[torch.device, BatchWriter],
        blocks: int,
    ) -> None:
        caches = {device: kernels[device].layout.allocate(blocks) for device in {layer.device for layer in layers}}
        self._forward, self._writers, self.caches = forward, writers, list(caches.values())
        self._inputs: dict[tuple[torch.device, int, int], Tensor] = {}
        self._layers = [self._compile(kernels[device], core, caches[device]) for core, device in layers]

    @torch.no_grad()
    def forward(self, plan: StepPlan, state: RunnerState, picks: Picks) -> ModelOutput:
        if not len(plan):
            return ModelOutput(iter(()))
        (slots, positions), layers = plan.token_rows(), iter(self._layers)
        contexts = {device: writer.write(plan, state) for device, writer in self._writers.items()}

        def attend(_: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            inputs, run = next(layers)
            inputs[: len(q)] = torch.cat([q, k, v], dim=1)
            with torch.get_device_module(q.device).device(q.device) if q.device.type != "cpu" else nullcontext():
                return (
                    run(contexts[q.device]).outputs[0].reshape(q.shape).to(q.dtype, copy=True)
                )  # the next call reuses it

        tokens = state.read_tokens(slots, positions)()[0].tolist()
        with _attending(attend):
            logits, _ = self._forward(tokens, positions.tolist(), picks.indices.tolist())
        return ModelOutput(iter(logits.split(SAMPLED_ROWS)))

    def _compile(self, kernels: Kernels, core: Attention, cache: Tensor) -> tuple[Tensor, RunBody]:
        shape = (core.heads + 2 * core.kv_heads, core.head_dim)
        if (key := (kernels.device, *shape)) not in self._inputs:
            self._inputs[key] = kernels.buffer(kernels.batch.max_tokens, *shape)
        qkv = self._inputs[key].flatten(1)
        return self._inputs[key], kernels.compile(lambda ops: Body([ops.attention(ops.wrap(qkv), core, None)]), cache)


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
