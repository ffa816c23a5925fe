"""Single layers, beside the best published times of vLLM 0.24, TensorRT-LLM 1.3 and SGLang 0.5.14 on an H100.

Those are from ai-dynamo/aiconfigurator, commit 095f58a51. The two MLP rows are interpolated between its shapes.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from halimede.kernels.batch import StepContext
from halimede.kernels.gpu.card import CardProperties
from halimede.kernels.gpu.choice import AnyCase, AttentionCase, KernelChoice, ProductCase
from halimede.kernels.moe import Experts
from halimede.measure.gpu_check.limits import Limits
from halimede.measure.gpu_check.stages import Verdict
from halimede.runner.tuning.needs import Need
from halimede.runner.tuning.timing import seconds_for
from halimede.runner.tuning.trials import ProductTrial, Trial, TrialRoom, make_trial, product_case
from halimede.runner.tuning.tune import choose_kernels, count_workers, worker_command

_ROWS = (1, 32, 256, 8192)
_ROOM = TrialRoom(_ROWS[-1], cache_bytes=1 << 30)
# Microseconds at each of those, in 16 bits and in FP8.
_PRODUCTS = {
    "QKV": (6144, 4096, (19.9, 22.1, 24.3, 531), (14.3, 14.3, 16.6, 325)),
    "output": (4096, 4096, (15.0, 15.1, 18.7, 344), (11.6, 11.3, 14.0, 228)),
    "gate and up": (28672, 4096, (79, 86, 96, 2607), (44, 46, 57, 1395)),
    "down": (4096, 14336, (42, 44, 57, 1193), (28, 27, 40, 808)),
}
_ATTENTION = (11.7, 56, 364, 912), (8.4, 35, 188, 796)
_QWEN_EXPERTS = (42, 359, 446, 1514), (28, 195, 250, 1196)
_GPT_OSS_EXPERTS = 60, 201, 356, 3087
_GATED: dict[str, Any] = {"activation": "silu", "gated": True}


class TimedLayer(NamedTuple):
    title: str
    cases: tuple[AnyCase, ...]  # experts have two
    published: Mapping[int, float]  # microseconds, by rows


def layers(dtype: str, card: CardProperties) -> Iterator[TimedLayer]:
    """On the interpreter they are a 64th as wide."""
    shrink = 64 if card.interpreted else 1

    def product(form: str | None, outputs: int, inputs: int, **options: Any) -> ProductCase:
        if form == "fp8":  # with a scale for each output
            options["block"] = max(inputs // shrink, 32)
        return product_case(form, dtype, outputs // shrink, max(inputs // shrink, 32), **options)

    def experts(form: str | None, hidden: int, inner: int, count: int, top_k: int) -> tuple[AnyCase, ...]:
        routed: dict[str, Any] = {"experts": top_k if card.interpreted else count, "top_k": top_k}
        inner = max(inner, 32 * shrink)
        return product(form, 2 * inner, hidden, shared_input=True, **routed, **_GATED), product(
            form, hidden, inner, **routed
        )

    for index, form in enumerate([None, "fp8"]):
        kind = "FP8" if form else dtype
        for title, (outputs, inputs, *times) in _PRODUCTS.items():
            options = _GATED if title == "gate and up" else {}
            case = product(form, outputs, inputs, prequantized=bool(form) and outputs > inputs, **options)
            yield TimedLayer(f"{title}, {kind}", (case,), dict(zip(_ROWS, times[index], strict=True)))
        if card.fp8 or not form:
            heads, cache = (2, 1, 32) if card.interpreted else (32, 8, 128), "float8_e4m3fn" if form else dtype
            attention = partial(AttentionCase, "attention", dtype, False, *heads, cache, 16)
            *decodes, prompt = zip(_ROWS, _ATTENTION[index], strict=True)
            yield TimedLayer(f"decode attention at 1,024 tokens, {kind}", (attention(1024),), dict(decodes))
            yield TimedLayer(f"prompt attention, {kind}", (attention(8192),), dict([prompt]))
        published = dict(zip(_ROWS, _QWEN_EXPERTS[index], strict=True))
        yield TimedLayer(f"Qwen3-30B-A3B's experts, {kind}", experts(form, 2048, 768, 128, 8), published)
    published = dict(zip(_ROWS, _GPT_OSS_EXPERTS, strict=True))
    yield TimedLayer("gpt-oss-20b's experts, MXFP4", experts("MXFP4", 2880, 2880, 32, 4), published)


class LayerTimer:
    def __init__(self, device: torch.device, card: CardProperties) -> None:
        self._device, self._card, self._choice = device, card, KernelChoice()

    def tune(self, name: str, wanted: list[TimedLayer], seconds: float) -> Verdict:
        """`name` is the `device` setting."""
        needs = [Need(case, _ROWS[-1], 256) for layer in wanted for case in layer.cases]
        selector, began = make_trial(needs[0].case, self._device, self._card).kernels.selector, time.monotonic()
        command, workers = worker_command(name, self._device), count_workers(self._device)
        self._choice = choose_kernels(selector, needs, command, began + seconds, further=True, workers=workers)
        return True, f"{time.monotonic() - began:.0f} s"

    def judge(self, layer: TimedLayer, limits: Limits) -> Verdict:
        trials = [make_trial(case, self._device, self._card, _ROOM) for case in layer.cases]
        kernels, passed, cells = trials[0].kernels, True, []
        kernels.selector = kernels.selector.choosing(self._choice)
        for rows, published in layer.published.items():
            size, count = layer.cases[0].size_of(rows, layer.title.startswith("prompt")), rows
            if self._card.interpreted:
                count = min(rows, 2)
            work = trials[0].workload(size, count) if len(trials) == 1 else _mixture(trials[0], trials[1], count)
            taken, target = seconds_for(work, self._device) * 1e6, published / limits.speed(computing=rows > 256)
            passed &= taken <= target
            cells.append(f"{rows:,} {'row' if rows == 1 else 'rows'}: {taken:.1f} µs (target {target:.1f})")
        return None if self._card.interpreted else passed, "; ".join(cells)


def _mixture(up: Trial, down: Trial, rows: int) -> Callable[[], object]:
    """From the routing to the sum."""
    assert isinstance(up, ProductTrial) and isinstance(down, ProductTrial)
    x, logits = (up.random(rows, width).to(up.dtype) for width in (up.case.inputs, up.case.experts))
    layer = Experts(up.matrix, down.matrix, up.case.top_k, normalize=True)
    return lambda: up.kernels.ops(StepContext(rows, 1), x).experts(x, logits, layer)
