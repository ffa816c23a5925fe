"""The ranks of one replica on threads of this process, which is far quicker than starting processes."""

import contextlib
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import torch

from halimede import LLM
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.parallel.state import ParallelState
from halimede.runner.runner import ModelRunner

PATIENCE = 600  # seconds; a rank may be compiling kernels


class Meeting:
    """Every member gives a value, and all get the list."""

    def __init__(self, size):
        self.barrier, self.values = threading.Barrier(size, timeout=PATIENCE), [None] * size

    def __call__(self, member, value):
        self.values[member] = value
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values


class ThreadCommunicator:
    summing = None

    def __init__(self, parallel, everyone, stage, pipes):
        self.parallel, self.everyone, self.stage, self.pipes = parallel, everyone, stage, pipes
        self.rank = parallel.pp_rank * parallel.tp_size + parallel.tp_rank

    def all_reduce(self, rows):
        rows.copy_(sum(self.stage(self.parallel.tp_rank, rows.clone())))

    def gather(self, part, whole):
        parts = self.stage(self.parallel.tp_rank, part.clone())
        if whole is not None:
            whole.copy_(torch.cat(parts, dim=1))

    def send(self, rows):
        self.pipes[self.rank + self.parallel.tp_size].put(rows.clone())

    def receive(self, rows):
        rows.copy_(self.pipes[self.rank].get(timeout=PATIENCE))

    def exchange(self, own):
        return self.everyone(self.rank, own)

    def minimum(self, value):
        return min(self.everyone(self.rank, value))


class Ranks:
    """Stands in for the runner that samples, and gives every plan to all of them."""

    def __init__(self, config, tp, pp, executor):
        self.turn = threading.Lock()  # jobs come from other threads too, and each rank needs one of the pool's
        checkpoint, pipes = open_checkpoint(config), [queue.SimpleQueue() for _ in range(tp * pp)]
        self.meetings = everyone, *stages = [Meeting(tp * pp)] + [Meeting(tp) for _ in range(pp)]
        places = [ParallelState(rank, tp, stage, pp) for stage in range(pp) for rank in range(tp)]
        self.threads = ThreadPoolExecutor(tp * pp)
        self.runners = self.each(
            lambda parallel: executor(
                config, checkpoint, parallel, ThreadCommunicator(parallel, everyone, stages[parallel.pp_rank], pipes)
            ),
            places,
        )
        self.sampler, self.encoders = self.runners[-tp], [r for r in self.runners[::tp] if r.model.features]
        self.capabilities = replace(self.sampler.capabilities, image_tokens=self.runners[0].capabilities.image_tokens)

    def __getattr__(self, name):
        return getattr(self.sampler, name)

    def each(self, function, items):
        def guarded(item):
            try:
                return function(item)
            except threading.BrokenBarrierError:
                return None  # another rank has the cause
            except BaseException:
                for meeting in self.meetings:
                    meeting.barrier.abort()
                raise

        with self.turn:
            results = self.threads.map(guarded, items)
        return list(results)

    def submit(self, plan, masks=None):
        self.each(lambda runner: runner.submit(plan, masks), self.runners)

    def propose(self, plan, masks):
        return self.each(lambda runner: runner.propose(plan, masks), self.runners)[self.runners.index(self.sampler)]

    def begin(self, job, done):
        answers = [Future() for _ in self.runners]
        pairs = list(zip(self.runners, answers, strict=True))
        self.each(lambda pair: pair[0].begin(job, lambda *outcome: pair[1].set_result(outcome)), pairs)

        def gather():
            errors, results = zip(*(answer.result() for answer in answers), strict=True)
            done(next(filter(None, errors), None), [result for own in results for result in own])

        threading.Thread(target=gather, daemon=True).start()

    def encode(self, key, image, done):
        """Only the first stage's answer is awaited: a later one's step waits for its own."""
        for runner in self.encoders[::-1]:
            runner.encode(key, image, done if runner is self.encoders[0] else lambda error: None)

    def forget(self, keys):
        for runner in self.encoders:
            runner.forget(keys)

    def collect(self):
        return [runner.collect() for runner in self.runners][self.runners.index(self.sampler)]

    def close(self):
        self.threads.shutdown()
        for runner in self.runners:
            runner.close()


def open_ranks(model, tp=1, pp=1, executor=ModelRunner, **settings):
    settings = {"kv_cache_dtype": "float32", "num_blocks": 64, "threads": 1} | settings
    return contextlib.closing(Ranks(EngineConfig(model=str(model), **settings), tp, pp, executor))


def llm_on_threads(model, tp=1, pp=1, **settings):
    """An LLM whose ranks are threads."""
    settings = {"kv_cache_dtype": "float32", "num_blocks": 64, "threads": 1} | settings
    if tp * pp == 1:
        return LLM(model, **settings)
    with mock.patch("halimede.runner.runner.ModelRunner", lambda config, *_, **__: Ranks(config, tp, pp, ModelRunner)):
        return LLM(model, **settings)
