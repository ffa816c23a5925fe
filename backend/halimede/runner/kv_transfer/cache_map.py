"""Names the pieces of a rank's KV blocks, so that they can be filled from a server with other ranks and stages."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from halimede.kernels.cache import CacheLayout, Runs
from halimede.kernels.layers import Attention, DeltaRule
from halimede.models.decoder import Decoder
from halimede.models.sharding import head_shares


class CachePiece(NamedTuple):
    name: str  # the same on any rank that holds the same values
    table_row: int
    runs: Runs
    ring_row: int = -1  # its place in a recurrent layer's ring of recent tokens
    optional: bool = False  # only a draft reads it, so without it only the first guesses are worse


class CacheMap(NamedTuple):
    """Of one rank."""

    block_bytes: int
    ring: int
    pieces: list[list[CachePiece]]  # by group

    def key(self, piece: CachePiece, end: int) -> tuple[str, int]:
        """A ring's length depends on the server's drafts, so a row goes by how far before `end` its token lies."""
        return piece.name, -1 if piece.ring_row < 0 else (end - 1 - piece.ring_row) % self.ring


class Move(NamedTuple):
    """What a page takes from one block of another rank's page. The arrays count in units of `unit` bytes."""

    rank: int
    table_row: int
    start: int  # the bytes of that block to read
    size: int
    unit: int
    sources: np.ndarray  # within those
    table_rows: np.ndarray  # of the page here
    targets: np.ndarray  # within that row's block


def map_cache(decoder: Decoder) -> CacheMap:
    layout, ring = decoder.kernels.layout, 1
    pieces: list[list[CachePiece]] = [[] for _ in layout.groups]
    for layer, block in zip(decoder.layers, decoder.blocks, strict=True):
        core, config = block.attention.core, decoder.config
        if isinstance(core, Attention):
            heads = head_shares(decoder.parallel, config.num_attention_heads, config.kv_shape(layer)[0])[1]
            pieces[core.place.group] += _attention_pieces(f"layer {layer}", layout, core, heads)
        else:
            whole, replay = decoder.config.delta_shape, layout.groups[-1].replay
            values = head_shares(decoder.parallel, whole.value_heads, whole.key_heads)[0]
            pieces[-1] += _state_pieces(layer, core, values.start, replay)
            ring = core.shape.ring(replay)
    for name, latent in decoder.side_caches.items():
        pieces[latent.place.group] += _attention_pieces(name, layout, latent, range(1))
    pieces[0] += [CachePiece(name, 0, runs, optional=True) for name, runs in layout.extras.items()]
    return CacheMap(layout.block_bytes, ring, pieces)


def _attention_pieces(name: str, layout: CacheLayout, core: Attention, heads: range) -> list[CachePiece]:
    return [
        CachePiece(f"{name}, KV head {head}.{part}", core.place.row, runs)
        for own, head in enumerate(heads)
        for part, runs in enumerate(layout.head_runs(core, own))
    ]


def _state_pieces(layer: int, core: DeltaRule, first_value: int, replay: int) -> list[CachePiece]:
    shape, pieces = core.shape, []
    sizes, ring = shape.pieces(replay), shape.ring(replay)
    for own, places in enumerate(core.places.tolist()):
        first = first_value + own * shape.group
        name = f"layer {layer}, value heads {first} to {first + shape.group - 1}"
        for index, ((table_row, offset), size) in enumerate(zip(places, sizes, strict=True)):
            part, row = ("ring", index - 1) if 0 < index <= ring else (max(index - ring, 0), -1)
            pieces.append(CachePiece(f"{name}: {part}", table_row, Runs(4 * offset, 4 * size), row))
    return pieces


def plan_moves(ours: CacheMap, theirs: list[CacheMap], group: int, end: int, replay: int, turn: int) -> list[Move]:
    """How to fill a page of this group that ends at `end`. Where several ranks have a piece, `turn` chooses.

    Raises LookupError if none has.
    """
    holders: dict[tuple[str, int], list[tuple[int, CachePiece]]] = defaultdict(list)
    for rank, other in enumerate(theirs):
        for piece in other.pieces[group]:
            holders[other.key(piece, end)].append((rank, piece))
    pairs: dict[tuple[int, int], list[tuple[CachePiece, CachePiece]]] = defaultdict(list)
    for piece in ours.pieces[group]:
        found = holders.get(key := ours.key(piece, end))
        if key[1] >= ours.ring - replay or (piece.optional and not found):  # those rows are for drafts
            continue
        rank, source = found[turn % len(found)] if found else (0, None)
        if source is None or (source.runs.size, source.runs.repeats) != (piece.runs.size, piece.runs.repeats):
            raise LookupError(f"none of its ranks holds {piece.name} as this server does")
        pairs[rank, source.table_row].append((source, piece))
    return [_move(*where, own, ours.block_bytes) for where, own in pairs.items()]


def _move(rank: int, table_row: int, pairs: list[tuple[CachePiece, CachePiece]], block_bytes: int) -> Move:
    sources, targets = ([piece.runs for piece in side] for side in zip(*pairs, strict=True))
    start = min(runs.offset for runs in sources)
    size = max(runs.offset + (runs.repeats - 1) * runs.stride + runs.size for runs in sources) - start
    sources = [runs._replace(offset=runs.offset - start) for runs in sources]
    unit = math.gcd(block_bytes, *(math.gcd(runs.offset, runs.size, runs.stride) for runs in sources + targets))
    table_rows = np.repeat(
        [piece.table_row for _, piece in pairs], [runs.repeats * runs.size // unit for runs in targets]
    )
    return Move(rank, table_row, start, size, unit, _units(sources, unit), table_rows, _units(targets, unit))


def _units(pieces: list[Runs], unit: int) -> np.ndarray:
    return np.concatenate(
        [
            np.add.outer((runs.offset + runs.stride * np.arange(runs.repeats)) // unit, np.arange(runs.size // unit))
            for runs in pieces
        ],
        axis=None,
    )
