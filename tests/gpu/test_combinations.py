"""Features together on the gpu kernels: under `batch_invariant`, each request equals its solo run."""

import random

import pytest

from tests.gpu.toy import rows_alike
from tests.llm.combinations import CHOICES, STORED, draw, file_maker, run

pytestmark = [pytest.mark.gpu, pytest.mark.long]
ONE_CARD = CHOICES | {"quantization": [None, "int8", "fp8"], "draft": [None, "ngram", "model"], "tp": [1], "pp": [1]}
ONE_CARD["model"] = [kind for kind in CHOICES["model"] if kind not in STORED]


def run_alike(*arguments):
    with rows_alike():
        return run(*arguments)


@pytest.fixture(scope="module")
def files(family, tmp_path_factory):
    return file_maker(family, tmp_path_factory)


@pytest.mark.parametrize("drawn", draw(0, 8, ONE_CARD), ids=lambda drawn: drawn["model"])
def test_a_combination_gives_each_request_its_solo_bits(device, files, drawn):
    settings = device.settings | {"batch_invariant": True, "max_num_seqs": 8}
    sizes = (8, 40) if device.real else (2, 3)
    happened = device.run(run_alike, drawn, files(drawn["model"]), files("llama"), random.Random(0), settings, *sizes)
    assert "refusals" not in happened
