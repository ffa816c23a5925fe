"""A model without tensors that has a real KV cache: a wrong, stale or missing entry changes the tokens."""

import queue
import random
import threading
from collections import deque
from pathlib import Path

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.engine.admission import make_sequence
from halimede.engine.engine import Engine
from halimede.engine.queue import RequestQueue
from halimede.engine.scheduler import Scheduler
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import EngineRequest, EngineStats, PositionLogprobs
from halimede.protocol.step import PENDING, Capabilities, ChunkResult, Footprint, needs_history

BLOCK, VOCAB, EOS, POISON = 16, 100, 99, 98
CHECKPOINT = Checkpoint(Path("fake"), {}, {}, VOCAB, 512, frozenset({EOS}))
PATIENCE = 30


def entry(before, token, position, media):
    """A cache entry depends on every entry before it, as in a transformer."""
    image = [(*item.digest, position - item.start) for item in media if item.start <= position < item.end]
    return hash((tuple(state for state, _ in before), token, *image)), token


def pick(context, params, seed, history, banned, mask):
    """The next token. At temperature 0 the model mostly repeats what followed its last token before."""
    state, tokens = context[-1][0], [token for _, token in context]
    token = hash((state, seed if params.temperature else 0, tuple(history))) % 90
    if not params.temperature and state % 8 and tokens[-1] in tokens[:-1]:
        token = tokens[tokens.index(tokens[-1]) + 1]
    token = max(params.logit_bias or [token])
    while token in banned or (mask and not mask[token // 8] >> token % 8 & 1):
        token = (token + 1) % VOCAB
    return token


def score(context, token):
    return PositionLogprobs(token, -float(context[-1][0] % 1000), 1, [])


def alone(request):
    """The tokens, logprobs and prompt logprobs of a request, worked out with no engine and no blocks."""
    params, tokens, context, scores = request.params, list(request.prompt), [], []
    ends = set(params.stop_token_ids) | (set() if params.ignore_eos else {EOS})
    for position, token in enumerate(tokens):
        scores += [score(context, token)] if context else []
        context.append(entry(context, token, position, request.media))
    output, logprobs = [], []
    while len(output) < params.max_tokens and not ends.intersection(output):
        history = tokens + output if needs_history(params) else ()
        output.append(
            pick(context, params, params.seed, history, ends if len(output) < params.min_tokens else (), None)
        )
        logprobs.append(score(context, output[-1]))
        context.append(entry(context, output[-1], len(context), request.media))
    return output, logprobs if params.logprobs is not None else [], scores if params.prompt_logprobs is not None else []


class FakeExecutor:
    footprint = Footprint()

    def __init__(self, num_blocks=64, **can):
        self.capabilities = Capabilities(num_blocks, **can)
        self.cache, self.host, self.drawn = {}, {}, {}
        self.steps, self.rows, self.swapped_in, self.pending, self.most_in_flight = [], 0, 0, 0, 0
        self.before_collect = lambda: None
        self.closed = False
        self._results = deque()

    def submit(self, plan):
        can = self.capabilities
        assert plan.chunks and len(self._results) < can.depth
        assert len({slot for _, slot in plan.swap_out}) == len(plan.swap_out)
        for block, slot in plan.swap_out:
            assert 0 <= slot < can.host_blocks
            self.host[slot] = list(self.cache[block])
        for slot, block in plan.swap_in:
            self.cache[block] = list(self.host[slot])
        self.swapped_in += len(plan.swap_in)
        self.steps.append({chunk.request_id: len(chunk.tokens) for chunk in plan.chunks})
        assert len(self.steps[-1]) == len(plan.chunks)
        results = [self._run(chunk) for chunk in plan.chunks]
        self.drawn = {chunk.request_id: result.tokens for chunk, result in zip(plan.chunks, results, strict=True)}
        self._results.append(results)
        self.most_in_flight = max(self.most_in_flight, len(self._results))

    def collect(self):
        self.before_collect()
        return self._results.popleft()

    def close(self):
        self.closed = True

    def _run(self, chunk):
        can, tokens, sampling = self.capabilities, list(chunk.tokens), chunk.sampling
        assert all(0 <= block < can.num_blocks for block in chunk.blocks)
        assert can.speculation or not chunk.drafts
        assert can.chunking or chunk.start % BLOCK == 0 or len(tokens) == 1 + chunk.drafts
        if tokens == [PENDING]:
            assert can.pending_tokens and not sampling.history and sampling.mask is None
            tokens = list(self.drawn[chunk.request_id])
            self.pending += 1
            assert len(tokens) == 1
        self.rows += len(tokens)
        context = [self.cache[chunk.blocks[position // BLOCK]][position % BLOCK] for position in range(chunk.start)]
        for position, token in enumerate(tokens, chunk.start):
            context.append(entry(context, token, position, chunk.media))
            self.cache.setdefault(chunk.blocks[position // BLOCK], [None] * BLOCK)[position % BLOCK] = context[-1]
        if POISON in tokens:
            return ChunkResult(error="the logits overflowed float16")

        result = ChunkResult(logprobs=[] if sampling and sampling.params.logprobs is not None else None)
        result.targets = [score(context[: chunk.start + 1 + i], token) for i, token in enumerate(chunk.targets)]
        for end in range(len(context) - chunk.drafts, len(context) + 1) if sampling else ():
            banned = sampling.banned if end - sampling.prompt_length < sampling.params.min_tokens else ()
            token = pick(context[:end], sampling.params, sampling.seed, sampling.history[:end], banned, sampling.mask)
            result.tokens.append(token)
            if result.logprobs is not None:
                result.logprobs.append(score(context[:end], token))
            if end < len(context) and token != context[end][1]:
                break
        return result


class Stream:
    """A sink that keeps what it is given."""

    def __init__(self, request=None):
        self.request, self.outputs, self.id = request, [], None
        self.began, self.ended = threading.Event(), threading.Event()

    def __call__(self, output):
        self.outputs.append(output)
        self.began.set()
        if output.final:
            self.ended.set()

    def wait(self, seconds=PATIENCE):
        assert self.ended.wait(seconds)
        assert [output.final for output in self.outputs] == [False] * (len(self.outputs) - 1) + [True]
        return self

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.tokens]

    @property
    def result(self):
        """In the shape of `alone`."""
        assert self.wait().error is None
        logprobs = [scored for output in self.outputs for scored in output.logprobs or ()]
        assert not any(output.prompt_logprobs for output in self.outputs[1:])
        return self.tokens, logprobs, self.outputs[0].prompt_logprobs or []

    @property
    def error(self):
        return self.wait().outputs[-1].error


def request(prompt, max_tokens=8, priority=0, timeout=None, cache_salt=None, constraint=None, media=(), **params):
    params = SamplingParams(**{"seed": 1, "max_tokens": max_tokens, **params})
    return EngineRequest(list(prompt), params, priority, timeout, cache_salt, constraint, media)


def prompt(length, salt=0):
    return random.Random(salt).choices(range(90), k=length)


def submit(engine, request):
    stream = Stream(request)
    stream.id = engine.submit(request, stream)
    return stream


class Bench:
    """A scheduler that the test steps by hand, with no threads."""

    def __init__(self, executor=None, checkpoint=CHECKPOINT, **settings):
        self.executor, self.checkpoint = executor or FakeExecutor(), checkpoint
        self.config = EngineConfig(model="fake", **settings)
        self.queue, self.totals = RequestQueue(self.config.max_queue_size), EngineStats()
        self.scheduler = Scheduler(self.config, self.executor, self.queue, self.totals)
        self.queue.enlist(self.scheduler)
        self.pool, self._flying, self._count = self.scheduler.pool, deque(), 0

    def submit(self, request, sink):
        self._count += 1
        capacity = self.pool.size * self.pool.block_size
        self.queue.put(make_sequence(self._count, request, sink, self.config, self.checkpoint, capacity))
        return self._count

    def cancel(self, request_id):
        if seq := self.queue.open.get(request_id):
            seq.abort = RequestError(ErrorKind.CANCELLED, "cancelled")

    def step(self, count=1):
        for _ in range(count):
            while len(self._flying) < self.executor.capabilities.depth and (step := self.scheduler.schedule()):
                self.executor.submit(step.plan)
                self._flying.append(step)
            if self._flying:
                self.scheduler.update(self._flying.popleft(), self.executor.collect())

    def run(self, *requests):
        """Run these and all earlier requests to their end, and check that nothing is left behind."""
        streams = [submit(self, request) for request in requests]
        for _ in range(100_000):
            if not self.queue.open and not self._flying:
                break
            self.step()
        assert_clean(self.scheduler, self.queue)
        return streams


def assert_clean(scheduler, seqs):
    pool, host = scheduler.pool, scheduler.pool.host
    assert not (seqs.open or len(seqs) or scheduler.running or scheduler.waiting or scheduler._drafter._proposers)
    assert not any(pool._users)
    assert sorted([*pool._free, *pool._evictable]) == list(range(len(pool._users)))
    assert set(pool._evictable) == set(pool._by_block) == {hit.block for hit in pool._by_key.values()}
    assert sorted([*host._free, *(slot for _, slot in host._held.values())]) == list(range(host._touched))


class Gate:
    """Holds an executor's steps back until the test lets them pass."""

    def __init__(self, executor):
        self.reached, self._passes = threading.Event(), queue.SimpleQueue()
        self._executor, executor.before_collect = executor, self._hold

    def _hold(self):
        self.reached.set()
        if error := self._passes.get(timeout=PATIENCE):
            raise error

    def open(self, error=None):
        self._executor.before_collect = lambda: None
        self._passes.put(error)


def fake_engine(*executors, **settings):
    """An engine whose replicas take the given executors in turn, as they start and restart."""
    left = deque(executors or [FakeExecutor()])

    def start(index, fuse):
        executor = left.popleft()
        if isinstance(executor, Exception):
            raise executor
        executor.fuse = fuse
        return executor

    return Engine(EngineConfig(model="fake", **settings), CHECKPOINT, start)


def wait_until(condition, seconds=PATIENCE):
    pause = threading.Event()
    for _ in range(int(seconds / 0.005)):
        if condition():
            return
        pause.wait(0.005)
    raise AssertionError("the condition never held")
