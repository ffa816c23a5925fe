"""Rotary position tables, with the scalings that checkpoints use.

Scalings that depend on the sequence's length (dynamic, longrope) are fixed at load from max_model_len. Otherwise a
token's keys would depend on when they were computed.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from halimede.kernels import torch_threads
from halimede.kernels.layers import Linear
from halimede.kernels.weights.formats import LazyWeight
from halimede.protocol.errors import LoadError

Settings = dict[str, Any]
Scaled = tuple[torch.Tensor, float]  # the frequencies, and a factor on the cosines and sines


def check_rope_type(settings: Settings) -> str:
    kind = settings["rope_type"]
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise LoadError(f"config.json: rope_type {kind!r} is not supported; the choices are {', '.join(_SCALINGS)}")
    return kind


def rope_table(
    settings: Settings, dims: int, trained_length: int, length: int, rows: int | None = None
) -> torch.Tensor:
    """[length, dims]: the cosines, then the sines. float32 throughout, to round as transformers does.

    With `rows`, only the first so many.
    """
    kind = check_rope_type(settings)
    known = {"trained": trained_length, "length": length, "exponents": torch.arange(0, dims, 2).float() / dims}
    try:
        frequencies, factor = _SCALINGS[kind]({"original_max_position_embeddings": trained_length} | settings | known)
    except KeyError as error:
        raise LoadError(f"config.json: rope_type {kind!r} needs the key {error}") from None
    except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        raise LoadError(f"config.json: bad RoPE settings {settings}: {error}") from None
    if not frequencies.isfinite().all():
        raise LoadError(f"config.json: bad RoPE settings {settings}: the frequencies are not finite")
    angles = torch.arange(rows or length).float()[:, None] * frequencies
    torch.set_num_threads(1)  # on AArch64, the last bit of a sine depends on where torch divides the work
    try:
        return torch.cat([angles.cos(), angles.sin()], dim=1) * factor
    finally:
        torch_threads.restore()


def unpaired(projection: Linear, heads: int, dim: int, rotated: int) -> Linear:
    """For a model that rotates adjacent outputs together in so many heads. The kernels pair i with i + half."""
    return reorder_heads(projection, heads, unpaired_order(dim, rotated))


def unpaired_order(dim: int, rotated: int) -> list[int]:
    return [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, dim)]


def reorder_heads(projection: Linear, heads: int, head: list[int]) -> Linear:
    """Reordering Q and K alike leaves their products as they were. No head may lie across two parts of the weight."""
    weight = projection.weight
    assert isinstance(weight, LazyWeight)
    order, dim = torch.arange(weight.shape[0]), len(head)
    order[: heads * dim] = order[: heads * dim].view(heads, dim)[:, head].flatten()
    parts = [rows - rows.min() for rows in order.split([len(origin.rows) for origin in weight.origins])]
    return Linear(weight.reordered(*parts), None if projection.bias is None else projection.bias[order])


def _default(s: Settings) -> Scaled:
    return 1.0 / s["rope_theta"] ** s["exponents"], 1.0


def _linear(s: Settings) -> Scaled:
    return _default(s)[0] / s["factor"], 1.0


def _dynamic(s: Settings) -> Scaled:
    dims = 2 * len(s["exponents"])
    stretch = 1 + s["factor"] * max(s["length"] / s["trained"] - 1, 0)
    return _default(s | {"rope_theta": s["rope_theta"] * stretch ** (dims / (dims - 2))})


def _llama3(s: Settings) -> Scaled:
    plain = _default(s)[0]
    turns = plain * s["original_max_position_embeddings"] / (2 * math.pi)
    kept = ((turns - s["low_freq_factor"]) / (s["high_freq_factor"] - s["low_freq_factor"])).clamp(0, 1)
    return torch.lerp(plain / s["factor"], plain, kept), 1.0


def _yarn(s: Settings) -> Scaled:
    plain, original = _default(s)[0], s["original_max_position_embeddings"]
    factor = s.get("factor", s["trained"] / original)
    # The pairs between those that turn beta_fast and beta_slow times over the original length are blended.
    low, high = (
        len(plain) * math.log(original / (2 * math.pi * turns), s["rope_theta"])
        for turns in (s.get("beta_fast", 32), s.get("beta_slow", 1))
    )
    if s.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    stretched = ((torch.arange(len(plain)) - low) / (high - low or 0.001)).clamp(0, 1)
    growth = 0.1 * math.log(max(factor, 1))
    paired = s.get("mscale") and s.get("mscale_all_dim")
    gain = (1 + growth * s["mscale"]) / (1 + growth * s["mscale_all_dim"]) if paired else 1 + growth
    return torch.lerp(plain, plain / factor, stretched), s.get("attention_factor", gain)


def _longrope(s: Settings) -> Scaled:
    original = s["original_max_position_embeddings"]
    stretch = torch.tensor(s["long_factor"] if s["length"] > original else s["short_factor"], dtype=torch.float32)
    gain = math.sqrt(1 + math.log(max(s.get("factor", s["trained"] / original), 1), original))
    return 1.0 / (stretch * s["rope_theta"] ** s["exponents"]), s.get("attention_factor", gain)


_SCALINGS: dict[str, Callable[[Settings], Scaled]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
