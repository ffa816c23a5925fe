"""The real engine over a model that says what the test tells it to."""

import json
import threading
from collections import deque

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.engine.engine import Engine
from halimede.protocol.request import PositionLogprobs
from halimede.protocol.step import Capabilities, ChunkResult, Footprint
from tests.checkpoints import write_tokenizer

END = 2
FAIL = "fail"  # in a script: the request fails here


def write_folder(path, generation=None, **config):
    """A checkpoint's small files, with no weights."""
    values = {"model_type": "llama", "vocab_size": 1003, "max_position_embeddings": 1024, "eos_token_id": END}
    (path / "config.json").write_text(json.dumps(values | config))
    if generation:
        (path / "generation_config.json").write_text(json.dumps(generation))
    write_tokenizer(path)
    return path


class Scripted:
    """Every output is `script`, then the end token. A step waits at output position `pause_at` for `resume`."""

    capabilities = Capabilities(num_blocks=4096)
    footprint = Footprint()

    def __init__(self):
        self.script, self.draws = [], []
        self.pause_at, self.paused, self.resume = None, threading.Event(), threading.Event()
        self._plans = deque()

    def submit(self, plan):
        self._plans.append([(c.start + len(c.tokens), c.sampling, list(c.targets)) for c in plan.chunks])

    def collect(self):
        return [self._result(*chunk) for chunk in self._plans.popleft()]

    def close(self):
        pass

    def _result(self, end, sampling, targets):
        result = ChunkResult(targets=[PositionLogprobs(token, -2.0, 3, []) for token in targets])
        if sampling:
            self.draws.append(sampling)
            position = end - sampling.prompt_length
            if position == self.pause_at:
                self.paused.set()
                assert self.resume.wait(60)
            token = self.script[position] if position < len(self.script) else END
            if token == FAIL:
                return ChunkResult(error="the logits overflowed float16")
            result.tokens = [token]
            if sampling.params.logprobs is not None:
                result.logprobs = [
                    PositionLogprobs(token, -1.0, 2, [(5, -0.5), (6, float("-inf"))][: sampling.params.logprobs])
                ]
        return result


def scripted_engine(folder, **settings):
    """An engine, and its model."""
    config, model = EngineConfig(model=str(folder), **settings), Scripted()
    return Engine(config, open_checkpoint(config), lambda *_: model), model
