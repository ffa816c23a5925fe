"""Every native family on the gpu kernels, against transformers."""

from functools import partial

import pytest

from tests.models.families import CASES, distance

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.long] * (kind != "gpt2")) for kind in CASES])
def test_family_matches_its_reference(device, case, kind):
    path, expected = case(kind)
    tokens = None if device.real else 30  # past the window
    assert device.run(partial(distance, tokens=tokens, dtype="float32", **device.settings), path, expected) < 1e-3
