"""A text far past its limit is refused or cut for little work, and a cut one keeps exactly the right tokens."""

import random

import pytest

from halimede import LLM, InvalidRequest, SamplingParams
from halimede.benchmarks.texts import PASSAGES
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.llm import frontend
from halimede.processing.input_processor import InputProcessor
from halimede.protocol import schema
from tests.llm.scripted import write_folder
from tests.pooling.models import make_pooling_model

DOTS = "." * 3_900_000
_WORDS = " ".join(PASSAGES).split()
PROSE = " ".join(random.Random(0).choices([*_WORDS, "12345", "\n\n"], k=60_000))


class Counting:
    """Around a tokenizer's backend."""

    def __init__(self, backend):
        self._backend, self.characters = backend, 0

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def encode_batch_fast(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self._backend.encode_batch_fast(texts, **options)


def counted(inputs):
    inputs.tokenizer.backend = counting = Counting(inputs.tokenizer.backend)
    return counting


def inputs_of(folder, **settings):
    config = EngineConfig(model=str(write_folder(folder)), **settings)
    return InputProcessor(config, open_checkpoint(config))


@pytest.mark.parametrize(
    ("settings", "sampling", "kept"),
    [
        ({}, {"truncate_prompt_tokens": 100}, slice(-100, None)),
        ({"truncation": "cut_start"}, {}, slice(-1023, None)),
        ({"truncation": "cut_end"}, {}, slice(1023)),
    ],
)
def test_a_prompt_is_cut_before_it_is_tokenized(tmp_path, settings, sampling, kept):
    inputs = inputs_of(tmp_path, **settings)
    whole, work = inputs.tokenizer.encode(PROSE), counted(inputs)
    (choice,) = inputs.process(schema.GenerateRequest(prompts=[PROSE], sampling=SamplingParams(**sampling)))
    assert choice.prompt[kept] == whole[kept] and work.characters < len(PROSE) / 5


def test_tokenize_has_a_limit_of_its_own(tmp_path):
    inputs = inputs_of(tmp_path, max_tokenize_tokens=5000)
    assert len(inputs.prompts(schema.TokenizeRequest(prompts=["." * 5000]))[0][1].token_ids) == 5000
    work = counted(inputs)
    for text in ("." * 5001, DOTS):
        with pytest.raises(InvalidRequest, match="5000 tokens of max_tokenize_tokens"):
            inputs.prompts(schema.TokenizeRequest(prompts=[text]))
    assert work.characters < 50_000


@pytest.mark.parametrize("head", ["AutoModel", "AutoModelForSequenceClassification"])
def test_pooling_refuses_and_cuts_for_little_work(tmp_path, head):
    make_pooling_model(tmp_path, head=head, num_labels=1)
    with LLM(tmp_path, kernels="reference") as llm:
        work = counted(llm.frontend.inputs)
        for query, document in (("a", DOTS), (DOTS, "a")):
            with pytest.raises(InvalidRequest, match="too long"):
                llm.score(query, document)
        task = "embed" if head == "AutoModel" else "classify"
        stream = llm.frontend.open_here(schema.PoolRequest(task=task, prompts=["." * 1900] * 2000), lambda: None)
        assert stream.error.overflows
        for side, short in (("right", PROSE[:9000]), ("left", PROSE[-9000:])):
            cut = llm.score("a", [PROSE, short], truncate_prompt_tokens=-1, truncation_side=side)
            assert cut[0].prompt_token_ids == cut[1].prompt_token_ids
        assert work.characters < 250_000


def test_long_texts_have_threads_of_their_own():
    long = [
        schema.PoolRequest(prompts=["a"], queries=[DOTS], task="score"),
        schema.GenerateRequest(messages=[{"role": "user", "content": [{"type": "text", "text": DOTS}]}]),
        schema.DetokenizeRequest(token_ids=[1] * 100_000),
    ]
    assert frontend._pool_for(schema.GenerateRequest(prompts=["hi"])) not in map(frontend._pool_for, long)
