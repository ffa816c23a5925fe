"""The real engine over a model that says what the test tells it to."""

import json
import threading

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.engine.engine import Engine
from halimede.protocol.request import PositionLogprobs
from halimede.protocol.step import Capabilities
from tests.checkpoints import write_tokenizer
from tests.engine.fakes import Slotted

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


class Scripted(Slotted):
    """Every output is `script`, then the end token. A step waits at output position `pause_at` for `resume`."""

    capabilities = Capabilities(num_blocks=4096)

    def __init__(self):
        super().__init__()
        self.script, self.draws, self.masks = [], [], []
        self.pause_at, self.paused, self.resume = None, threading.Event(), threading.Event()

    def submit(self, plan, masks):
        self.apply(plan)
        self._plan = plan
        if plan.masked:
            self.masks += map(bytes, masks())

    def collect(self):
        return self.result([row for chunk in self._plan.chunks.T.tolist() for row in self._rows(*chunk)])

    def close(self):
        pass

    def _rows(self, slot, start, count, drafts, scored, samples, masked):
        own, token, logprobs = self.slots[slot], 0, None
        targets = [own.tokens[position] for position in range(start + 1, start + 1 + scored)]
        if samples:
            self.draws.append(own.sampling)
            position, top = start + count - own.sampling.prompt_length, own.sampling.params.logprobs
            if position == self.pause_at:
                self.paused.set()
                assert self.resume.wait(60)
            token = self.script[position] if position < len(self.script) else END
            if token == FAIL:
                token = "the logits overflowed float16"
            elif top is not None:
                logprobs = PositionLogprobs(token, -1.0, 2, [(5, -0.5), (6, float("-inf"))][:top])
        return [*((target, PositionLogprobs(target, -2.0, 3, [])) for target in targets), (token, logprobs)]


def scripted_engine(folder, **settings):
    """An engine, and its model."""
    config, model = EngineConfig(model=str(folder), **settings), Scripted()
    return Engine(config, open_checkpoint(config), lambda *_: model), model
