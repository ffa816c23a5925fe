"""What the fuzz tests share. They repeat exactly; FUZZ=20 runs twenty times the examples, and new ones each time."""

import copy
import os
import re

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

TIMES = int(os.environ.get("FUZZ", "1"))

EDGES = [
    *(None, True, False, 0, 1, -1, 2, 1003, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400),
    *(0.5, 1e-320, 1e-45, 1e39, 1e308, -0.0, float("inf"), float("nan")),
    *("", " ", "1", "-1", "1e999", "nan", "true", "4k", "9" * 400 + "k", "9" * 5000, "²", "٣", "\0", "\ud800", "é中"),
    *("~nobody-here/x", "x" * 5000, "{", "{}", "[" * 5000, "{{ x", "(", "0,1;", "auto"),
    *([], [[]], [None], [""], [0], [-1], [2**64], {}, {"": None}, {"type": []}),
]
_scalars = st.sampled_from(EDGES) | st.integers(-3, 40) | st.floats() | st.text(max_size=6)
values = st.one_of(
    st.sampled_from(EDGES),
    st.recursive(
        _scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
        max_leaves=4,
    ),
)


def fuzz(examples):
    return settings(
        max_examples=examples * TIMES,
        derandomize=TIMES == 1,
        database=None,
        phases=[Phase.explicit, Phase.generate],  # a mutant is small already, and shrinking one takes minutes
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def places(node, path=()):
    """The path to every value inside a document."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield (*path, key)
        yield from places(node[key], (*path, key))


def changed(document, path, value):
    """A copy with `value` at `path`, or with nothing there if `value` is `...`."""
    node = document = copy.deepcopy(document)
    for key in path[:-1]:
        node = node[key]
    if value is not ...:
        node[path[-1]] = copy.deepcopy(value)
    elif isinstance(node, list) or path[-1] in node:
        del node[path[-1]]
    return document


@st.composite
def mutants(draw, documents, more_keys=()):
    """One of these valid documents with a value or two replaced, dropped or added: so most get past the first check."""
    document = draw(st.sampled_from(documents))
    for _ in range(draw(st.integers(1, 2))):
        if paths := [*places(document), *((key,) for key in more_keys)]:
            document = changed(document, draw(st.sampled_from(paths)), draw(values | st.just(...)))
    return document


@st.composite
def damaged(draw, data):
    """A file's bytes with a stretch of them replaced."""
    start = draw(st.integers(0, len(data)))
    patches = st.binary(max_size=4) | st.sampled_from([b"[" * 5000, b"\xff\xfe", b"&a ", b"*a", b"!!", b'"', b"\n"])
    return data[:start] + draw(patches) + data[start + draw(st.integers(0, 8) | st.just(len(data))) :]


@st.composite
def shuffled(draw, text):
    """A text's words and marks, with a few stretches of them replaced by others of them, or by edge values."""
    pieces = re.findall(r"<[^<>]*>|\w+|\W", text)
    patches = st.lists(st.sampled_from(pieces) | st.sampled_from([str(edge) for edge in EDGES]), max_size=3)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(pieces)))
        pieces = [*pieces[:start], *draw(patches), *pieces[start + draw(st.integers(0, 3)) :]]
    return pieces
