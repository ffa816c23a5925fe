"""The soak of a fleet: 4-bit servers with a draft and adapters behind vllm-router, through all the HTTP APIs."""

import json
import math
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from halimede.benchmarks.lora import write_adapter
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.measure.prompts import random_text
from halimede.serving.client import Client
from tests.servers import halimede_serve, vllm_router, wait_until
from tests.soak.callers import PATIENCE, STATUS, Answer
from tests.soak.holdings import holdings
from tests.soak.soak import CASES, Troubles

ADAPTERS, BURST = ["a", "b", "c"], 100
FLAGS = ["--served-model-name=soak", "--quantization=int4", "--max-model-len=256", "--threads=1", "--max-loras=2"]
CROWDED = ["--block-size=16", "--num-blocks=32", "--max-num-seqs=8", "--max-queue-size=12"]
HABITS = {"plain": 50, "unstreamed": 25, "leave": 15, "bad": 10}
ROUTES = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
LAST_EVENTS = ("response.completed", "response.incomplete", "message_stop")


def make_cases(rng, adapters=()):
    openings, cases = ["", random_text(30, rng), random_text(70, rng)], []
    for index in range(CASES):
        route, text = ROUTES[index % 4], f"{rng.choice(openings)} Say it again: {random_text(rng.randint(1, 9), rng)}"
        body = {"model": rng.choice(["soak", *adapters]), "ignore_eos": True}
        body |= rng.choice([{"temperature": 0}, {"temperature": 0.8, "seed": index}])
        body["max_output_tokens" if "responses" in route else "max_tokens"] = rng.randint(1, 32)
        prompts = {ROUTES[0]: {"prompt": text}, ROUTES[2]: {"input": text}}
        cases.append((route, body | prompts.get(route, {"messages": [{"role": "user", "content": text}]})))
    return cases


def text_of(event):
    """Of a whole reply or of a stream's event, in any of the APIs."""
    kind = event.get("type")
    if kind in ("response.output_text.delta", "content_block_delta"):
        return event["delta"] if kind.startswith("response") else event["delta"]["text"]
    parts = [choice.get("delta") or choice.get("message") or choice for choice in event.get("choices", ())]
    parts += [part for item in event.get("output", [event] * (kind == "message")) for part in item["content"]]
    return "".join(part.get("text") or part.get("content") or "" for part in parts)


def send(port, route, body, stream=True, leave=False, key=None):
    """The answer's `tokens` are its characters."""
    answer, announced = Answer(), None
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as link:
        try:
            link.request("POST", route, json.dumps(body | {"stream": stream}), headers)
            if (response := link.getresponse()).status != 200:
                answer.fail(STATUS.get(response.status, f"HTTP {response.status}"), response.read().decode())
                return answer
            lines = (line[6:] for line in response if line.startswith(b"data: {")) if stream else [response.read()]
            for event in map(json.loads, lines):
                if route == "/v1/responses" and event.get("type") == "error" and not announced:
                    announced = event["error"]  # as at OpenAI, it gives the cause and response.failed ends the stream
                    continue
                if error := event.get("error") or event.get("response", {}).get("error"):
                    error = announced if announced and event.get("type") == "response.failed" else error
                    down = "unavailable" in json.dumps(error) or error.get("type") == "overloaded_error"
                    answer.fail("unavailable" if down else "error", json.dumps(error))
                    continue
                answer.extend(list(text_of(event)))
                reasons = [choice["finish_reason"] for choice in event.get("choices", ())]
                if not stream or any(reasons) or event.get("type") in LAST_EVENTS:
                    answer.endings.append("success")
                elif leave and answer.tokens and not answer.endings:
                    answer.endings.append("left")
                    break
        except TimeoutError:
            pass
        except (OSError, HTTPException) as error:
            answer.fail("connection lost", repr(error))
    return answer


class Fleet(Troubles):
    """Only the second server's engine is killed, so that the first's has the whole run in which to leak."""

    def __init__(self, stack, model, draft, seed):
        super().__init__(seed)
        folder, base = stack.enter_context(tempfile.TemporaryDirectory()), open_checkpoint(EngineConfig(model=model))
        named = [f"{name}={write_adapter(Path(folder, name), base.path).lora_path}" for name in ADAPTERS]
        flags, self.cases = [*FLAGS, "--lora-modules", *named], make_cases(self.rng, ADAPTERS)
        with halimede_serve(model, *flags, "--no-triton", "--no-enable-prefix-caching") as plain:
            solos = [send(plain.port, *case, stream=False) for case in self.cases]
        assert all(solo.endings == ["success"] for solo in solos) and any(solo.tokens for solo in solos), solos
        self.solos = [solo.tokens for solo in solos]
        self.servers = [
            stack.enter_context(halimede_serve(model, *flags, *CROWDED, f"--draft-model={draft}")) for _ in range(2)
        ]
        urls = [server.url for server in self.servers]
        self.router = stack.enter_context(vllm_router("--worker-urls", *urls))

    def send(self, route, body, stream=True, leave=False):
        return send(self.router.port, route, body, stream, leave)

    def stats(self, index=0):
        with Client(self.servers[index].grpc) as client:
            return client.describe()["stats"]

    def holdings(self):
        busy = ("waiting", "running", "blocks_used")
        wait_until(lambda: not any(self.stats(at)[name] for at in (0, 1) for name in busy), what="idle engines")
        time.sleep(8)  # for the router to close its idle connections
        held = holdings([*(psutil.Process(each.process.pid) for each in self.servers), *self.servers[0].descendants()])
        for server in self.servers:  # but not the one on which the router keeps asking for the load
            links = (gateway := psutil.Process(server.process.pid)).net_connections()
            polled = any(link.status == "ESTABLISHED" and link.laddr.port == server.port for link in links)
            held.subtract({"files": polled, f"{gateway.name()}: file socket": polled})
        return held

    def _request(self, rng, index):
        (habit,), (route, body) = rng.choices(list(HABITS), HABITS.values()), self.cases[index]
        if habit == "bad":
            spoilt = body | rng.choice([{"top_p": 2}, {"stop_token_ids": [10**8]}, {"logit_bias": {"5": 1000}}])
            return self.send(route, spoilt), {"invalid_argument", "overloaded"}
        answer = self.send(route, body, habit != "unstreamed", habit == "leave")
        return answer, {"success", "overloaded", "left"}

    def _kill(self):
        doomed, outage = self.servers[1], [time.monotonic(), math.inf]
        self.outages.append(outage)
        (stub := doomed.stub()).kill()
        wait_until(lambda: doomed.stub() not in (None, stub) and doomed.ready(), 300, "the restart")
        outage[1] = time.monotonic()

    def _overload(self):
        began, picks = time.monotonic(), self.rng.choices(range(CASES), k=BURST)
        with ThreadPoolExecutor(BURST) as pool:
            answers = list(pool.map(lambda index: self.send(*self.cases[index]), picks))
        for index, answer in zip(picks, answers, strict=True):
            self._judge(answer, index, {"success", "overloaded"}, began)


def soak_fleet(model, draft, warm_up_seconds, seconds, seed=0):
    with ExitStack() as stack:
        return Fleet(stack, str(model), draft, random.Random(seed).random()).report(warm_up_seconds, seconds)
