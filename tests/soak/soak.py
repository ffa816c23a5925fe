"""A seeded mix of good, bad and abandoned requests on a sharded server, with overload and killed workers."""

import math
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import psutil
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from halimede.serving.client import Client
from tests.servers import halimede_serve, wait_until
from tests.soak.callers import Callers
from tests.soak.holdings import grown, holdings

# The cache holds about five long requests and the queue is short, so preemption and refusal are everyday events.
FLAGS = ["-tp=2", "--served-model-name=soak", "--max-model-len=512", "--block-size=16", "--num-blocks=96"]
FLAGS += ["--max-num-seqs=16", "--max-queue-size=48", "--max-num-batched-tokens=128", "--scheduling-policy=priority"]
CASES, USERS, BURST, GATEWAY_BURST = 32, 12, 2000, 100
HABITS = {"plain": 55, "unstreamed": 10, "stall": 5, "leave": 15, "hurried": 3, "bad": 12}
SPOILS = [
    lambda prompt, options: ([*prompt, 10**6], options),
    lambda prompt, options: ([-1], options),
    lambda prompt, options: ([5] * 600, options),
    lambda prompt, options: (prompt, options | {"top_p": 2}),
    lambda prompt, options: (prompt, options | {"temperature": "warm"}),
    lambda prompt, options: (prompt, options | {"no_such_field": 1}),
]


def make_cases(rng):
    def tokens(count):
        return [rng.randrange(3, 1000) for _ in range(count)]

    prefixes, cases = [[], tokens(40), tokens(130)], []
    for index in range(CASES):
        sampled = {"temperature": 0.9, "seed": index, "top_p": 0.9, "repetition_penalty": 1.1}
        options = {"max_tokens": rng.randint(1, 64), "ignore_eos": True} | rng.choice([{"temperature": 0}, sampled])
        cases.append((rng.choice(prefixes) + tokens(rng.choice([1, 7, 16, 33, 200])), options))
    return cases


class Troubles:
    """Users, kills and overload on some server. A subclass has the `cases`, their `solos`, and ways to send them."""

    def __init__(self, seed):
        self.rng, self._lock = random.Random(seed), threading.Lock()
        self.outcomes, self.faults, self.outages = Counter(), [], []

    def report(self, warm_up_seconds, seconds):
        """What happened, and what the server held after the warm-up and at the end. `faults` should be empty."""
        self.run(warm_up_seconds)
        before = self.holdings()
        self.run(seconds)
        with suppress(AssertionError):  # gRPC ends some idle threads, after 20 s
            wait_until(lambda: not grown(before, self.holdings()), 30)
        after = self.holdings()
        self.faults += [f"{name} did not come back: {a}, then {b}" for name, (a, b) in grown(before, after).items()]
        found = {"before": before, "after": after, "kills": len(self.outages)}
        return found | {"outcomes": self.outcomes, "engine": self.stats(), "faults": self.faults}

    def run(self, seconds):
        """The same troubles come in every round of about two minutes, and its second half is free of kills."""
        rounds, stop = max(round(seconds / 120), 1), threading.Event()
        with ThreadPoolExecutor(USERS) as pool:
            users = [pool.submit(self._user, random.Random(self.rng.random()), stop) for _ in range(USERS)]
            try:
                for _ in range(rounds):
                    end = time.monotonic() + seconds / rounds
                    time.sleep(seconds / rounds * self.rng.uniform(0.05, 0.2))
                    self._kill()
                    self._overload()
                    time.sleep(max(end - time.monotonic(), seconds / rounds / 5))
            finally:
                stop.set()
            for user in users:
                user.result()

    def _user(self, rng, stop):
        while not stop.is_set():
            index, began = rng.randrange(CASES), time.monotonic()
            answer, expected = self._request(rng, index)
            self._judge(answer, index, expected, began)
            stop.wait(0.02 if answer.endings == ["success"] else 0.2)

    def solos_of(self, index):
        """The answers that are right."""
        return [self.solos[index]]

    def _judge(self, answer, index, expected, began):
        solos, ending = self.solos_of(index), " and ".join(answer.endings) or "no end"
        if any(start <= time.monotonic() and began <= end for start, end in self.outages):
            expected = {*expected, "unavailable"}
        with self._lock:
            self.outcomes[ending] += 1
            if ending not in expected:
                self.faults.append(f"case {index}: {ending}: {answer.detail}")
            elif answer.tokens not in [solo if ending == "success" else solo[: len(answer.tokens)] for solo in solos]:
                self.faults.append(f"case {index}: tokens {answer.tokens}, but alone {solos}")


class Soak(Troubles):
    def __init__(self, server, seed):
        super().__init__(seed)
        self.server, self.callers = server, Callers(server, "soak")
        self.client = Client(server.grpc)  # one for the whole run, or a closing connection would count as a held file
        self.cases = make_cases(self.rng)
        solos = [self.callers.triton(p, o | {"cache_salt": f"solo {i}"}) for i, (p, o) in enumerate(self.cases)]
        assert all(solo.endings == ["success"] for solo in solos), solos
        self.solos = [solo.tokens for solo in solos]

    def warm_grpc_pools(self):
        """gRPC adds a thread to its pools whenever all of theirs are busy at once, and keeps it.

        So they are first made busier than the run will: by connections that open together, and deadlines that pass
        together. These streams carry no request, so no response can race with their end.
        """

        def expire(_):
            quiet = threading.Event()
            with grpc.insecure_channel(self.server.grpc, [("grpc.use_local_subchannel_pool", 1)]) as channel:
                infer = GRPCInferenceServiceStub(channel).ModelStreamInfer
                for stream in [infer(iter(quiet.wait, True), 0.5 + at / 500) for at in range(40)]:
                    stream.exception()
                quiet.set()

        with ThreadPoolExecutor(17) as pool:
            for _ in range(3):
                burst = pool.submit(self._overload)
                list(pool.map(expire, range(16)))
                burst.result()

    def stats(self):
        return self.client.describe()["stats"]

    def holdings(self):
        """What the server's processes hold, once it has no request left."""
        wait_until(lambda: not any(map(self.stats().get, ("waiting", "running", "blocks_used"))), what="an idle engine")
        return holdings([psutil.Process(self.server.process.pid), *self.server.descendants()])

    def _request(self, rng, index):
        """The answer, and the endings that it may have."""
        (habit,), (prompt, options) = rng.choices(list(HABITS), HABITS.values()), self.cases[index]
        options = options | {"cache_salt": rng.choice("aaab"), "priority": rng.choice([0, 0, 0, 1, -1])}
        send, expected = rng.choice([self.callers.triton, self.callers.gateway]), {"success", "overloaded"}
        if habit == "bad":
            return send(*rng.choice(SPOILS)(prompt, options)), {"invalid_argument"}
        if habit == "hurried":
            return self.callers.triton(prompt, options | {"timeout": 0.05}), {*expected, "deadline_exceeded"}
        if habit == "unstreamed":
            return self.callers.gateway(prompt, options, stream=False), expected
        stall = rng.uniform(1, 4) * (habit == "stall")
        return send(prompt, options, leave=habit == "leave", stall=stall), {*expected, "left"}

    def _kill(self):
        restarts, outage = self.stats()["restarts"], [time.monotonic(), math.inf]
        self.outages.append(outage)
        self.rng.choice([p for p in self.server.descendants() if "halimede.workers.rank" in p.cmdline()]).kill()
        wait_until(lambda: self.stats()["restarts"] > restarts and self.server.ready(), 300, "the restart")
        outage[1] = time.monotonic()

    def _overload(self):
        began, picks = time.monotonic(), self.rng.choices(range(CASES), k=BURST + GATEWAY_BURST)
        with ThreadPoolExecutor(GATEWAY_BURST) as pool:
            late = pool.map(lambda index: self.callers.gateway(*self.cases[index]), picks[BURST:])
            answers = [*self.callers.triton_many([self.cases[index] for index in picks[:BURST]]), *late]
        for index, answer in zip(picks, answers, strict=True):
            self._judge(answer, index, {"success", "overloaded"}, began)


def soak(model, warm_up_seconds, seconds, seed=0):
    with halimede_serve(model, *FLAGS) as server:
        run = Soak(server, seed)
        with run.client, run.callers.channel:
            run.warm_grpc_pools()
            return run.report(warm_up_seconds, seconds)
