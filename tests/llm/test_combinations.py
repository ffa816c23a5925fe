"""Features together: each request equals its solo run, or the start is refused by name."""

import random
from collections import Counter

import pytest

from halimede import LoadError
from tests.llm.combinations import draw, file_maker, run
from tests.models.ranks import llm_on_threads


@pytest.fixture(scope="module")
def files(family, tmp_path_factory):
    return file_maker(family, tmp_path_factory)


@pytest.mark.parametrize(("seed", "count"), [(0, 14), pytest.param(1, 120, marks=pytest.mark.long)])
def test_any_combination_gives_each_request_its_solo_bits(files, seed, count):
    happened = Counter()
    for index, drawn in enumerate(draw(seed, count)):
        print(index, drawn)
        happened += run(drawn, files(drawn["model"]), files("llama"), random.Random(index))
    assert happened.keys() == {"refusals", "preemptions", "cached_tokens", "accepted_tokens", "stored_pages"}, happened


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_impl": "transformers", "enable_lora": True}, "LoRA: needs a native family"),
        ({"model_impl": "transformers", "convert": "embed"}, "pooling: needs a native family"),
        ({"convert": "embed", "num_draft_tokens": 3}, "speculation: is for a model that generates"),
    ],
    ids=range(3),
)
def test_what_does_not_combine_is_refused_at_start(tiny_model, settings, cause):
    with pytest.raises(LoadError, match=cause):
        llm_on_threads(tiny_model, **settings)
