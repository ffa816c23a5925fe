import random

import pytest
import tokenizers

from halimede.config.engine import EngineConfig
from halimede.config.hub import find_model
from halimede.processing.detokenizer import Detokenizer
from halimede.processing.tokenizer import Tokenizer, load_tokenizer
from halimede.protocol.params import SamplingParams


class Pieces:
    """A tokenizer whose tokens are the given strings."""

    special_ids, spaces_tokens = frozenset(), False

    def __init__(self, pieces):
        self.token_bytes = lambda token: pieces[token].encode()


def run(pieces, **params):
    detokenizer, deltas = Detokenizer(Pieces(pieces), SamplingParams(**params)), []
    for token in range(len(pieces)):
        deltas.append(detokenizer.add(token))
        if detokenizer.stopped_by:
            break
    return [*deltas, detokenizer.flush()], detokenizer.stopped_by


@pytest.mark.parametrize("name", ["byte_level", "sentencepiece"])
def test_characters_that_span_tokens_arrive_whole_and_leading_spaces_stay(request, name):
    tokenizer = request.getfixturevalue(name)
    prompt, rest = "hello", " the  猫 sat 👩‍👩‍👧 é\n a wall"
    ids = tokenizer.encode(prompt + rest)[len(tokenizer.encode(prompt)) :]
    detokenizer = Detokenizer(tokenizer, SamplingParams())
    deltas = [detokenizer.add(token) for token in ids]
    assert "" in deltas and "".join(deltas) == rest and detokenizer.flush() == ""


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_give_the_text_of_the_library(smollm2, skip):
    tokenizer, rng = load_tokenizer(find_model(EngineConfig(model=smollm2))), random.Random(0)
    for _ in range(300):
        ids = [rng.randrange(rng.choice([260, tokenizer.size + 50])) for _ in range(rng.randrange(30))]
        detokenizer = Detokenizer(tokenizer, SamplingParams(skip_special_tokens=skip))
        assert "".join(map(detokenizer.add, ids)) + detokenizer.flush() == tokenizer.decode(ids, skip)


def test_a_stop_string_in_three_pieces():
    assert run(["ok <", "/en", "d>x", "more"], stop="</end>") == (["ok ", "", "", ""], "</end>")
    assert run(["ok <", "/en"], stop="</end>") == (["ok ", "", "</en"], None)
    assert "".join(run(["ok <", "/en", "d>x"], stop="</end>", include_stop_str_in_output=True)[0]) == "ok </end>"


def test_stop_strings_wait_for_min_tokens():
    assert run(["a.", "b.", "c."], stop=".", min_tokens=1) == (["a.", "b", ""], ".")


def test_the_text_ends_where_a_plain_search_says():
    rng = random.Random(1)

    def word():
        return "".join(rng.choices("ab", k=rng.randint(1, 4)))

    for _ in range(2000):
        pieces, stops = [word() for _ in range(5)], [word() + word() for _ in range(2)]
        texts = ["".join(pieces[:count]) for count in range(1, 6)]
        text = next((text for text in texts if any(stop in text for stop in stops)), texts[-1])
        end = min((text.find(stop) for stop in stops if stop in text), default=None)
        assert "".join(run(pieces, stop=stops)[0]) == text[:end]


@pytest.mark.parametrize(("spaces", "text"), [(True, " a <x> <y> a"), (False, " a <x><y> a")])
def test_spaces_between_special_tokens(spaces, text):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    backend.add_special_tokens(["<x>", "<y>"])
    params = SamplingParams(skip_special_tokens=False, spaces_between_special_tokens=spaces)
    assert "".join(map(Detokenizer(Tokenizer(backend), params).add, [0, 1, 2, 0])) == text


def test_no_stop_trim_keeps_the_stop_string():
    assert Detokenizer(Pieces(["a.b"]), SamplingParams(stop=".", no_stop_trim=True)).add(0) == "a."
