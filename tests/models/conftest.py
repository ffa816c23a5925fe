import functools

import pytest

from tests.models.families import PROMPTS, build_case


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A family's checkpoint, and its oracle."""

    @functools.cache
    def build(kind):
        return (path := tmp_path_factory.mktemp(kind)), build_case(path, kind)

    return build


@pytest.fixture(scope="session")
def case(family):
    """A family's checkpoint, and the logits expected for PROMPTS."""
    return functools.cache(lambda kind: (family(kind)[0], list(map(family(kind)[1], PROMPTS))))
