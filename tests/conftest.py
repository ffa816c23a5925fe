import functools
import gc
import os

import pytest

from tests.checkpoints import make_checkpoint
from tests.elsewhere import Device, hide_accelerators
from tests.models.families import PROMPTS, build_case

# Tests run more processes than there are cores, and a spinning OpenMP pool then slows them all many times over.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
hide_accelerators()
gc.set_threshold(50_000)  # imports and compilers make millions of objects that stay


def pytest_addoption(parser):
    parser.addoption("--device", default="auto", help="for the tests that are marked gpu; cpu is Triton's interpreter")


@pytest.fixture(scope="session")
def device(request):
    return Device.find(request.config.getoption("device"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Llama: 5 layers, 4 heads, 2 KV heads, 1,003 tokens, 1,024 positions; token 2 ends."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"), dtype="bfloat16")


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    """`halimede serve` with its defaults, for any test that leaves it running."""
    from tests.servers import halimede_serve  # a machine that runs only the gpu tests has no Triton client

    with halimede_serve(tiny_model) as server:
        yield server


@pytest.fixture(scope="session")
def smollm2():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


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
