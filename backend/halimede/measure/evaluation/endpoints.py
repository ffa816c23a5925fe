"""A model to ask, wherever it runs: in this process, behind Triton, or behind an OpenAI-compatible server."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple, TypeVar

from halimede.config.engine import EngineConfig
from halimede.measure.targets.openai import OpenAITarget, is_http
from halimede.protocol import form
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError
from halimede.protocol.params import MAX_LOGPROBS, SamplingParams

T = TypeVar("T")
R = TypeVar("R")
Prompt = str | list[int]

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, and for a value that is not a number
# Every request sets these, because a server's or a checkpoint's defaults would change the answers.
GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1.0}
_EXTENSIONS = ("repetition_penalty", "cache_salt")  # vLLM's; a server that refuses one has no such default either


class Score(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position


@dataclass
class Completion:
    text: str
    length: int  # in tokens
    scores: list[Score] = field(default_factory=list)  # one a token, if `logprobs` was asked for


class Endpoint(ABC):
    """Many threads use one at once. Every failure is a RequestError."""

    model: str
    max_model_len: int | None = None
    description: form.Description | None = None
    batches = True

    @abstractmethod
    def tokenize(self, text: str, chat: bool = False) -> list[int]:
        """With `chat`, the text is a user's message."""

    @abstractmethod
    def generate(self, prompt: Prompt, chat: bool = False, **sampling: Any) -> Completion:
        """`sampling` has SamplingParams' names, and `cache_salt`."""

    @abstractmethod
    def score(self, tokens: list[int], top: int = 0) -> list[Score]:
        """A score for each token after the first."""

    def choose(self, prompt: str, endings: Sequence[str]) -> int:
        """The index of the likeliest ending."""
        first, *others = sequences = [self.tokenize(prompt + ending) for ending in endings]
        lasts = [tokens[-1] for tokens in sequences]
        if all(tokens[:-1] == first[:-1] for tokens in others):  # one pass: an equal bias keeps their order
            bias = dict.fromkeys(lasts, 100.0)
            (score,) = self.generate(first[:-1], **GREEDY, max_tokens=1, logprobs=0, logit_bias=bias).scores
            if score.token in lasts:
                return lasts.index(score.token)
        return _likeliest([[score[:2] for score in self.score(tokens)] for tokens in sequences])

    def close(self) -> None:  # noqa: B027 (most hold nothing)
        """Ends the requests that are still open, where that is possible."""


class FormEndpoint(Endpoint):
    """Speaks Halimede's own form through `ask`."""

    def __init__(self, ask: Callable[[form.Call], form.Reply], close: Callable[[], None]) -> None:
        self._ask, self._close = ask, close
        self.description = description = ask(form.Describe(memory=False))["description"]
        self.model, self.max_model_len = description["name"], description["max_model_len"]

    def tokenize(self, text: str, chat: bool = False) -> list[int]:
        return self._ask(form.Tokenize(**_source(text, chat)))["token_ids"][0]

    def generate(self, prompt: Prompt, chat: bool = False, **sampling: Any) -> Completion:
        choice = self._generate(self.tokenize(prompt, chat) if isinstance(prompt, str) else prompt, **sampling)
        return Completion(choice["text"], len(choice["token_ids"]), list(map(_score, choice.get("logprobs", []))))

    def score(self, tokens: list[int], top: int = 0) -> list[Score]:
        return list(map(_score, self._generate(tokens, max_tokens=0, prompt_logprobs=top)["prompt_logprobs"][1:]))

    def close(self) -> None:
        self._close()

    def _generate(self, tokens: list[int], cache_salt: str | None = None, **sampling: Any) -> form.Choice:
        reply = self._ask(form.Generate(prompts=[tokens], sampling=SamplingParams(**sampling), cache_salt=cache_salt))
        if (kept := reply["usage"]["prompt_tokens"]) < len(tokens):
            raise InvalidRequest("prompt", f"the server cut it short, to {kept} tokens")
        return reply["choices"][0]


class OpenAIEndpoint(Endpoint):
    """Text needs only OpenAI's API. Token ids need vLLM's additions: /tokenize and return_tokens_as_token_ids."""

    def __init__(self, url: str, model: str | None, api_key: str | None, timeout: float) -> None:
        self._target = OpenAITarget(url, model, api_key)
        self._timeout = timeout
        self._refused: set[str] = set()
        self.model, self.chat = self._target.model, self._target.chat

    def tokenize(self, text: str, chat: bool = False) -> list[int]:
        reply = self._post("/tokenize", _source(text, chat) if chat else {"prompt": text}, versioned=False)
        self.max_model_len = reply.get("max_model_len")
        return reply["tokens"]

    def generate(self, prompt: Prompt, chat: bool = False, **sampling: Any) -> Completion:
        if "logprobs" in sampling:
            sampling["return_tokens_as_token_ids"] = True
        route, source = ("/chat/completions", _source(prompt, chat)) if chat else ("/completions", {"prompt": prompt})
        reply = self._post(route, source | sampling)
        choice = reply["choices"][0]
        text = choice["message"]["content"] or "" if chat else choice["text"]
        scores = [_score_by_id(*each) for each in _positions(choice)] if "logprobs" in sampling else []
        return Completion(text, len(scores) or (reply.get("usage") or {}).get("completion_tokens", 0), scores)

    def score(self, tokens: list[int], top: int = 0) -> list[Score]:
        scores = self.generate(tokens, **GREEDY, max_tokens=1, echo=True, logprobs=max(top, 1)).scores
        if [score.token for score in scores[1 : len(tokens)]] != tokens[1:]:
            raise RequestError(ErrorKind.INTERNAL, "the server did not echo the prompt's logprobs")
        return scores[1 : len(tokens)]

    def choose(self, prompt: str, endings: Sequence[str]) -> int:
        """Any ending among the likeliest next tokens beats all that are not, so one pass nearly always decides."""
        body = {**GREEDY, "max_tokens": 1, "prompt": prompt}
        try:
            reply = self._post("/completions", body | {"logprobs": 5 if "logprobs" in self._refused else MAX_LOGPROBS})
        except RequestError as error:
            if error.kind is not ErrorKind.INVALID or "logprobs" not in error.message:
                raise
            self._refused.add("logprobs")  # OpenAI's own limit is 5
            reply = self._post("/completions", body | {"logprobs": 5})
        for _, _, top in _positions(reply["choices"][0])[:1]:
            if listed := [ending for ending in endings if top.get(ending, LOWEST_LOGPROB) > LOWEST_LOGPROB]:
                return endings.index(max(listed, key=top.__getitem__))
        echoes = []
        for ending in endings:
            reply = self._post("/completions", body | {"prompt": prompt + ending, "echo": True, "logprobs": 1})
            positions, length = _positions(reply["choices"][0]), reply["usage"]["prompt_tokens"]
            if len(positions) < length:
                raise RequestError(ErrorKind.INTERNAL, "the server cannot echo logprobs; use --mode generate")
            echoes.append([position[:2] for position in positions[1:length]])
        return _likeliest(echoes)

    def _post(self, route: str, body: dict[str, Any], versioned: bool = True) -> dict[str, Any]:
        sent = {name: value for name, value in body.items() if name not in self._refused & {*_EXTENSIONS}}
        try:
            return self._target.post(route, {"model": self.model, **sent}, self._timeout, versioned)
        except RequestError as error:
            named = [name for name in _EXTENSIONS if name in sent and name in error.message]
            if not named or sent.get("repetition_penalty", 1) != 1:
                raise
            self._refused.update(named)
            return self._post(route, body, versioned)


def start_local(config: EngineConfig) -> Endpoint:
    from halimede.llm.assemble import start_engine
    from halimede.serving.service import Service

    engine = start_engine(config)
    try:
        service = Service(engine)
    except BaseException:
        engine.close()
        raise

    def ask(call: form.Call) -> form.Reply:
        woken = threading.Semaphore(0)
        exchange = service.open(call, woken.release)
        while (reply := exchange.read()) is None:
            woken.acquire()
        return reply

    def close() -> None:
        service.close()
        engine.close()

    return FormEndpoint(ask, close)


def connect(url: str, model: str | None, api_key: str | None, timeout: float) -> Endpoint:
    """`url` is an http(s) URL of an OpenAI-compatible server, or Triton's gRPC host:port."""
    if is_http(url):
        return OpenAIEndpoint(url, model, api_key, timeout)

    from halimede.serving.client import Client

    client = Client(url.removeprefix("grpc://"), model)
    return FormEndpoint(lambda call: client.ask(call, timeout), client.close)


def ask_all(
    ask: Callable[[T], R], items: Sequence[T], concurrency: int
) -> Generator[tuple[int, R | RequestError], None, None]:
    """Each item's index with its result or its error, as they end. Leaving early starts no more."""

    def attempt(index: int) -> tuple[int, R | RequestError]:
        try:
            return index, ask(items[index])
        except RequestError as error:
            return index, error
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            return index, RequestError(ErrorKind.INTERNAL, f"the reply has an unexpected form: {error!r:.200}")

    with closing(ThreadPool(max(1, min(concurrency, len(items))))) as pool:  # its threads do not delay an exit
        try:
            yield from pool.imap_unordered(attempt, range(len(items)))
        finally:
            pool.terminate()


def finite(logprob: float | None) -> float:
    return LOWEST_LOGPROB if logprob is None or not math.isfinite(logprob) else max(logprob, LOWEST_LOGPROB)


def _likeliest(sequences: Sequence[Sequence[tuple[Any, float]]]) -> int:
    """Of lists of (token, logprob). The tokens that all begin with are left out, and with them their rounding."""
    columns = list(zip(*sequences, strict=False))
    shared = next((at for at, column in enumerate(columns) if len({token for token, _ in column}) > 1), len(columns))
    totals = [sum(logprob for _, logprob in sequence[shared:]) for sequence in sequences]
    return totals.index(max(totals))


def _source(prompt: Prompt, chat: bool) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompts": [prompt]}


def _score(entry: form.TokenLogprob) -> Score:
    return Score(entry["id"], finite(entry["logprob"]), {each["id"]: finite(each["logprob"]) for each in entry["top"]})


def _positions(choice: dict[str, Any]) -> list[tuple[str, float, dict[str, float]]]:
    """Each token's name, its logprob, and those of the likeliest tokens."""
    logprobs = choice.get("logprobs")
    if not logprobs:
        raise RequestError(ErrorKind.INTERNAL, "the server returned no logprobs")
    if logprobs.get("content"):  # llama.cpp answers completions in the shape of chat
        rows = [
            (each["token"], each["logprob"], {top["token"]: top["logprob"] for top in each["top_logprobs"][::-1]})
            for each in logprobs["content"]
        ]
    else:
        rows = list(zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True))
    return [(name, finite(own), {key: finite(value) for key, value in (top or {}).items()}) for name, own, top in rows]


def _score_by_id(name: str, logprob: float, top: dict[str, float]) -> Score:
    if not name.startswith("token_id:"):
        raise RequestError(ErrorKind.INTERNAL, "the server ignores return_tokens_as_token_ids")
    return Score(int(name[9:]), logprob, {int(key[9:]): value for key, value in top.items()})
