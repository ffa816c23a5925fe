"""Tries the host's matrix unit before any product goes to it."""

import timeit
from functools import cache

import torch
from loguru import logger

from halimede.kernels.cpu.attention.products import product
from halimede.kernels.cpu.linear.quantized import strip_sums, to_records
from halimede.kernels.cpu.linear.quantized_layout import TILE_ROWS, PanelLayout, fill
from halimede.kernels.cpu.runtime import amx
from halimede.kernels.cpu.runtime.compiler import Formatted
from halimede.kernels.cpu.runtime.pool import NO_INTEGERS, single_task
from halimede.kernels.cpu.runtime.simd import LANES, Ptr, as_bfloat16
from halimede.kernels.cpu.runtime.target import AMX, MATRIX_UNIT
from halimede.kernels.weights.formats import GROUP, Format
from halimede.kernels.weights.samples import random_codes

NEVER = 1 << 30
_TRIED_ROWS = 72, 24, 16, 8
_ROWS, _PANELS, _DEPTH = 45, 3, 100


@cache
def matrix_unit_fault() -> str | None:
    """Why it cannot be used, if it cannot."""
    if MATRIX_UNIT == "none":
        return "this processor has neither AMX nor AMD's AVX-512 BF16"
    if AMX and not amx.permitted():
        fault = "the system refused this process the AMX tiles"
    elif not (error := _error()) < 1e-5:
        fault = f"the products of {MATRIX_UNIT} are wrong here, by {error:.3g}"
    else:
        return None
    logger.warning("The matrix unit is not used: {}", fault)
    return fault


def _error() -> float:
    generator = torch.Generator().manual_seed(0)
    left = torch.randn(_ROWS, _DEPTH, generator=generator).bfloat16().float()
    right = torch.randn(_PANELS + 1, _DEPTH, LANES, generator=generator).bfloat16()
    out, places = torch.zeros(_ROWS, _PANELS * LANES), torch.arange(_PANELS) * _DEPTH * LANES
    single_task(_multiply, out=out, left=left, right=right, places=places)()
    wanted = (left[:, None, :, None] * right[:_PANELS]).sum(dim=2).flatten(1)
    return float((out - wanted).abs().max() / wanted.abs().max())


def _multiply(_: int, __: int, ___: int, scratch: Ptr, out: Ptr, left: Ptr, right: Ptr, places: Ptr) -> None:
    room = as_bfloat16(scratch)
    product(room, out, _PANELS * LANES, left, _DEPTH, _ROWS, right, places, places, _PANELS, _DEPTH, _DEPTH, 0)


@cache
def rows_for_tiles(form: Format, block: int) -> int:
    """From how many rows on AMX multiplies this format faster than the vectors do. It must give their bits."""
    layout, most = PanelLayout(form), _TRIED_ROWS[0]
    if not AMX or layout.fp8 or matrix_unit_fault():
        return NEVER
    depth, generator = -(-2048 // block) * block, torch.Generator().manual_seed(0)
    panels = torch.empty(2, layout.panel_bytes(depth, block), dtype=torch.uint8)
    fill(panels, random_codes(form, block, 2 * LANES, depth, depth, generator))
    records = torch.zeros(most + 2 * TILE_ROWS, depth // GROUP * layout.record, dtype=torch.int8)
    single_task(
        to_records, most, out=records, groups=depth // GROUP, record=layout.record, width=depth, zero=layout.zero,
        x=torch.randn(most, depth, generator=generator), order=NO_INTEGERS, ordered=False, halves=layout.halves,
    )()  # fmt: skip

    def timed(rows: int, sums: torch.Tensor, tiles: bool) -> float:
        run = single_task(
            _sum_strip, rows, sums=sums, x=records, record=layout.record, tiles=tiles, panels=Formatted(panels, form),
            panel_bytes=panels.shape[1], blocks=depth // block, groups=block // GROUP,
        )  # fmt: skip
        return min(timeit.repeat(run, number=1, repeat=20))

    fewest, (ours, usual) = NEVER, torch.zeros(2, len(records), 2 * LANES)
    for rows in _TRIED_ROWS:
        faster = timed(rows, ours, tiles=True) < timed(rows, usual, tiles=False)
        if not torch.equal(ours[:rows], usual[:rows]):
            logger.warning("AMX is not used for {}-bit weights: its sums are wrong here", form.bits)
            return NEVER
        if not (faster or MATRIX_UNIT == "amx-model"):
            break
        fewest = rows
    return fewest


def _sum_strip(
    start: int, stop: int, _: int, __: Ptr, sums: Ptr, x: Ptr, record: int, tiles: int, panels: Ptr, panel_bytes: int,
    blocks: int, groups: int,
) -> None:  # fmt: skip
    strip_sums(start, stop, sums, x, record, tiles > 0, panels, panel_bytes, blocks, groups)
