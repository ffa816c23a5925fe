"""Finds a sequence's recurrent state in the cache. `DeltaShape.pieces` gives its layout."""

# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit
def piece(cache, table, places, block_stride, index, page, PAGES: tl.constexpr):
    block = tl.load(table + tl.load(places + 2 * index) * PAGES + page).to(tl.int64)
    return cache + block * block_stride + tl.load(places + 2 * index + 1)


@triton.jit
def seen(cache, table, places, block_stride, start, PAGES: tl.constexpr, SPAN: tl.constexpr, REPLAY: tl.constexpr):
    """The tokens that the stored state has seen."""
    header = tl.load(piece(cache, table, places, block_stride, 0, tl.maximum(start - 1, 0) // SPAN, PAGES))
    return tl.minimum(tl.maximum(header.to(tl.int32, bitcast=True), tl.maximum(start - REPLAY, 0)), start)
