"""A model without tensors that has a real KV cache: a wrong, stale or missing entry changes the tokens."""

import math
import queue
import random
import threading
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.engine.admission import make_sequence
from halimede.engine.assembly import make_scheduler
from halimede.engine.engine import Engine
from halimede.engine.loop import StepLoop
from halimede.engine.queue import RequestQueue
from halimede.protocol.cache import first_columns
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import EngineRequest, EngineStats, Outbox, PositionLogprobs
from halimede.protocol.step import COUNT, Capabilities, DraftShape, DraftTokens, Footprint, StepResult

BLOCK, VOCAB, EOS, POISON = 16, 100, 99, 98
CHECKPOINT = Checkpoint(Path("fake"), {}, {}, VOCAB, 512, frozenset({EOS}))
PATIENCE = 30


def needs_history(params):
    return params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty


def batch_media(chunks):
    """What a processor would give. It is how the fake model sees a request's images."""
    return {"images": [], "by_chunk": [chunk.media for chunk in chunks]}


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


class Slotted:
    """An executor that keeps its slots as a runner does. `rows` gives each chunk's tokens, logprobs and error."""

    footprint = Footprint()

    def __init__(self):
        self.slots, self._results = {}, deque()

    def apply(self, plan):
        for slot in plan.released:
            del self.slots[slot]
        for slot, sampling in plan.new:
            assert slot not in self.slots
            self.slots[slot] = SimpleNamespace(sampling=sampling, tokens={}, blocks={})
        for name in ("tokens", "blocks"):
            for slot, place, value in getattr(plan, name).T.tolist():
                getattr(self.slots[slot], name)[place] = value

    def result(self, rows):
        """From each row's token or error, and its logprobs."""
        tokens = np.array([-1 if isinstance(token, str) else token for token, _ in rows], np.int32)
        logprobs = {row: scored for row, (_, scored) in enumerate(rows) if scored}
        errors = {row: token for row, (token, _) in enumerate(rows) if isinstance(token, str)}
        return StepResult(tokens, logprobs, errors, len(self.slots))


class FakeExecutor(Slotted):
    """Its clock runs by the rows of each step. Its draft model, if it has one, is right `skill` times in a hundred."""

    def __init__(self, num_blocks=64, skill=75, row_cost=None, pass_cost=0.1, draft_length=0, **can):
        can["draft"] = DraftShape(draft_length) if draft_length else None
        super().__init__()
        self.skill, self.pass_cost, self.now, self.draft_cache, self.draft_rows = skill, pass_cost, 0.0, {}, 0
        self.cost = row_cost or (lambda rows: math.hypot(1, rows / (2 * self.capabilities.free_rows)))
        self.capabilities = Capabilities(num_blocks, **can)
        self.cache, self.host = {}, {}
        self.rows, self.swapped_in, self.pending, self.most_in_flight = 0, 0, 0, 0
        self.before_collect = lambda: None
        self.closed, self._masked, self._drawn = False, None, deque()

    def submit(self, plan, masks=None):
        can = self.capabilities
        assert len(self._results) < can.depth and not self._masked
        self.apply(plan)
        assert len({slot for _, slot in plan.swap_out}) == len(plan.swap_out)
        for block, slot in plan.swap_out:
            assert 0 <= slot < can.host_blocks
            self.host[slot] = list(self.cache[block])
        for slot, block in plan.swap_in:
            self.cache[block] = list(self.host[slot])
        self.swapped_in += len(plan.swap_in)
        assert len(set(plan.chunks[0])) == len(plan)
        self._masked, self.now = plan, self.now + self.cost(plan.chunks[COUNT].sum())
        masks, rows, self._masked = deque(map(bytes, masks() if plan.masked else ())), [], None
        self._drawn.append(set())
        for index, chunk in enumerate(plan.chunks.T.tolist()):
            rows += self._run(*chunk, plan.media["by_chunk"][index] if plan.media else (), masks)
        assert not masks
        self._results.append(self.result(rows))
        self.most_in_flight = max(self.most_in_flight, len(self._results))

    def collect(self):
        if len(self._results[0].tokens):
            self.before_collect()
        self._drawn.popleft()
        return self._results.popleft()

    def propose(self, plan, masks):
        assert not (self._masked or plan.swap_in or plan.swap_out)
        self.apply(plan)
        found, masks = DraftTokens([], []), deque(map(bytes, () if masks is None else masks))
        self.now += self.pass_cost * self.cost(plan.chunks[COUNT].sum())
        for slot, start, count, _, _, _, masked in plan.chunks.T.tolist():
            own, context = self.slots[slot], []
            assert start + count <= self.capabilities.draft.length
            for position in range(start + count):
                context.append(entry(context, own.tokens[position], position, ()))
                place = own.blocks[position // BLOCK], position % BLOCK
                assert position >= start or self.draft_cache[place] == context[-1]
                self.draft_cache[place] = context[-1]
            self.draft_rows += count
            params, mask = own.sampling.params, masks.popleft() if masked else None
            history = [token for _, token in context] if needs_history(params) else ()
            token = pick(context, params, own.sampling.seed, history, (), mask if mask and any(mask) else None)
            found.tokens.append(token if context[-1][0] % 1009 % 100 < self.skill else (token + 1) % 90)
            found.confidences.append(0.5)
        assert not masks
        return found

    def close(self):
        self.closed = True

    def _run(self, slot, start, count, drafts, scored, samples, masked, media, masks):
        can, own = self.capabilities, self.slots[slot]
        sampling, blocks, params = own.sampling, own.blocks, own.sampling.params
        assert all(0 <= block < can.num_blocks for block in blocks.values())
        assert can.speculation or not drafts
        assert can.chunking or start % BLOCK == 0 or count == 1 + drafts
        self.pending += any((slot, start) in drawn for drawn in self._drawn)
        self.rows += count
        context = [self.cache[blocks[position // BLOCK]][position % BLOCK] for position in range(start)]
        for position in range(start, start + count):
            context.append(entry(context, own.tokens[position], position, media))
            self.cache.setdefault(blocks[position // BLOCK], [None] * BLOCK)[position % BLOCK] = context[-1]
        self._run_bounded(blocks, context, start, drafts)

        rows = [
            (own.tokens[end], score(context[:end], own.tokens[end])) for end in range(start + 1, start + 1 + scored)
        ]
        history = [own.tokens[position] for position in range(start + count)]
        for end in range(len(context) - drafts, len(context) + 1):
            banned = sampling.banned if end - sampling.prompt_length < params.min_tokens else ()
            mask = masks.popleft() if masked else None
            seen = history[:end] if needs_history(params) else ()
            token = pick(context[:end], params, sampling.seed, seen, banned, mask if mask and any(mask) else None)
            rows.append((token, score(context[:end], token) if params.logprobs is not None else None))
            if samples and can.pending_tokens:
                own.tokens[end] = token
                self._drawn[-1].add((slot, end))
        return [("the logits overflowed float16", None)] * len(rows) if POISON in history[start:] else rows

    def _run_bounded(self, blocks, context, start, drafts):
        """Each row of the other groups must hold what the first does, as far back as the group reaches."""
        groups = self.capabilities.groups
        for group, first in list(zip(groups, first_columns(groups), strict=False))[1:]:
            assert not drafts or group.can_undo(start, len(context))
            for row in range(group.width):
                for position in range(max(start - group.reach, 0), len(context)):
                    page = self.cache.setdefault(
                        blocks[first + row * group.pages + position // group.span], [None] * BLOCK
                    )
                    if group.recurrent:  # a state, and what may still be undone
                        if position < start:
                            assert (row, context[position]) in page[0]
                        else:
                            page[0] = [
                                (row, each)
                                for each in context[start - 1 if drafts else position :][: drafts + 1 + bool(drafts)]
                            ]
                    elif position < start:
                        assert page[position % BLOCK] == (row, context[position])
                    else:
                        page[position % BLOCK] = row, context[position]


class Stream:
    """Keeps what a request's outbox is given."""

    def __init__(self, request=None):
        self.request, self.outputs, self.id = request, [], None
        self.began, self.ended = threading.Event(), threading.Event()
        self.outbox = Outbox(self._read)

    def _read(self, _):
        for output in self.outbox.take():
            self(output)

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
    return EngineRequest(list(prompt), params, priority, timeout, cache_salt, constraint, media, batch_media)


def prompt(length, salt=0):
    return random.Random(salt).choices(range(90), k=length)


def submit(engine, request):
    stream = Stream(request)
    stream.id = engine.submit(request, stream.outbox)
    return stream


class Bench:
    """A scheduler that the test steps by hand, with no threads."""

    def __init__(self, executor=None, checkpoint=CHECKPOINT, **settings):
        self.executor, self.checkpoint = executor or FakeExecutor(), checkpoint
        self.config = EngineConfig(model="fake", **settings)
        self.queue, self.totals = RequestQueue(self.config.max_queue_size), EngineStats()
        clock = (lambda: self.executor.now) if hasattr(self.executor, "now") else time.perf_counter
        self.scheduler = make_scheduler(self.config, self.executor, self.queue, self.totals, clock)
        self.queue.enlist(self.scheduler)
        self.steps, self._schedule, self.scheduler.schedule = [], self.scheduler.schedule, self._noted
        self.pool, self._loop, self._count = self.scheduler.pool, StepLoop(self.scheduler, self.executor), 0

    def _noted(self):
        step = self._schedule()
        if step and len(step.plan):
            self.steps.append({seq.id: count for seq, count in zip(step.seqs, step.plan.chunks[COUNT], strict=True)})
        return step

    def submit(self, request, outbox):
        self._count += 1
        capacity = self.pool.capacity
        self.queue.put(make_sequence(self._count, request, outbox, self.config, self.checkpoint, capacity))
        return self._count

    def cancel(self, request_id):
        if seq := self.queue.open.get(request_id):
            seq.abort = RequestError(ErrorKind.CANCELLED, "cancelled")

    def step(self, count=1):
        for _ in range(count):
            self._loop.turn()

    def run(self, *requests):
        """Run these and all earlier requests to their end, and check that nothing is left behind."""
        streams = [submit(self, request) for request in requests]
        for _ in range(100_000):
            if not self._loop.turn() and not self.queue.open:
                break
        assert_clean(self.scheduler, self.queue)
        assert self.scheduler.slots.open == 0
        return streams


def assert_clean(scheduler, seqs):
    pool, host = scheduler.pool, scheduler.pool.host
    assert not (seqs.open or len(seqs) or scheduler.running or scheduler.waiting)
    assert not any(
        getattr(each, name, None) for each in scheduler._drafter.proposers for name in ("_matchers", "_followers")
    )
    assert not any(pool._users.values()) and pool.used == 0
    slots = scheduler.slots  # `update` has held `open` against the runner's own count at every step
    assert sorted(slots._free) == list(range(len(slots.seqs))) and slots.open == len(slots.released)
    assert not slots._ends[:-2].any() and not any(slots.seqs)
    assert sorted(sum(pool._blocks.values(), pool._free)) == list(range(pool.size - pool.untouched))
    assert set(pool._evictable) == set(pool._blocks) == set(pool._keys) == set(pool._by_key.values())
    assert sorted(sum(host._held.values(), host._free)) == list(range(host._touched))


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
