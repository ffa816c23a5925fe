"""Each operation has several candidates. A `KernelChoice` says which serves each shape and each range of rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from halimede.kernels.gpu.card import CardProperties
from halimede.kernels.layers import Activation, DeltaShape
from halimede.kernels.weights.formats import Format


class Size(NamedTuple):
    """A range of rows, by its upper end. The last of a kind has none."""

    rows: int
    prompt: bool = False  # some sequence has several of them

    def __str__(self) -> str:
        return f"{self.rows} in prompts" if self.prompt else str(self.rows)


class KernelCase(Struct, frozen=True, tag=True):
    """One operation at one shape. It holds all that the tuner needs to make inputs for it."""

    operation: str  # the name of the method or backend that offers the candidates
    dtype: str
    invariant: bool

    @property
    def sizes(self) -> Sequence[Size]:
        raise NotImplementedError

    def size_of(self, rows: int, prompt: bool = False) -> Size:
        alike = [size for size in self.sizes if size.prompt == prompt]
        return next((size for size in alike if rows <= size.rows), alike[-1])

    def __str__(self) -> str:
        """Its key in a saved choice."""
        values = {name: getattr(self, name) for name in self.__struct_fields__[1:]}
        words = [name if value is True else f"{name}={_plain(value)}" for name, value in values.items() if value]
        return " ".join([self.operation, *words])


class ProductCase(KernelCase, frozen=True):
    outputs: int
    inputs: int
    format: Format | None = None
    depth: int = 0
    block: int = 0
    biased: bool = False
    activation: Activation | None = None
    gated: bool = False
    experts: int = 0
    top_k: int = 0  # a token has a row for so many of them
    shared_input: bool = False  # those rows read one row of the input
    prequantized: bool = False  # the kernel before can give the input as FP8

    @property
    def sizes(self) -> Sequence[Size]:
        return _PRODUCT_SIZES


class AttentionCase(KernelCase, frozen=True):
    heads: int
    kv_heads: int
    head_dim: int
    cache: str
    block_size: int
    longest: int  # context
    latent: int = 0
    window: int = 0
    sinks: bool = False
    ahead: bool = False
    chunked: bool = False
    reach: int = 0  # of its bias by distance

    @property
    def sizes(self) -> Sequence[Size]:
        return _ATTENTION_SIZES


class DeltaCase(KernelCase, frozen=True):
    shape: DeltaShape
    span: int
    mamba: bool = False

    @property
    def sizes(self) -> Sequence[Size]:
        return Size(32), Size(1024, prompt=True)


AnyCase = ProductCase | AttentionCase | DeltaCase
_PRODUCT_SIZES = [Size(rows) for rows in (16, 32, 64, 128, 256, 1024, 4096)]
_ATTENTION_SIZES = [Size(4), Size(32), Size(256), Size(128, prompt=True), Size(4096, prompt=True)]
ROW_LIMITS = sorted({size.rows for size in _PRODUCT_SIZES + _ATTENTION_SIZES})


class Candidate(NamedTuple):
    name: str
    run: Callable[..., Any]


class Operation(Protocol):
    name: Any

    def candidates(self, case: Any, card: CardProperties, size: Size) -> list[Candidate]:
        """The likeliest first. The last runs anywhere, and is the same at every size, so it has one order of sums."""


class KernelChoice(Struct):
    """By case and size, the name of a candidate. Any other gets the first, or with `portable` the last."""

    names: dict[str, dict[str, str]] = {}
    portable: bool = False


def _plain(value: object) -> object:
    return "/".join(map(str, value)) if isinstance(value, tuple) else value
