"""What `LLM` returns, shaped as in vLLM."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from halimede.llm.metrics import RequestMetrics
from halimede.protocol import schema


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(slots=True)
class CompletionOutput:
    """One sample. In a stream, it holds only what is new."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None = None  # by token id: the chosen token, then the most likely ones
    cumulative_logprob: float | None = None  # the sum over `token_ids`
    finish_reason: str | None = None  # stop, length or tool_calls
    stop_reason: str | int | None = None
    tool_calls: list[schema.ToolCallDelta] = field(default_factory=list)  # index, id, name, arguments
    reasoning: str | None = None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics | None = field(default=None, compare=False)
    kv_transfer_params: dict[str, Any] | None = None  # from a prefiller, for the decoder's request


def request_output(
    request_id: str, response: schema.Response, first: schema.ChoiceDelta, metrics: RequestMetrics
) -> RequestOutput:
    """`first` is the request's first choice, which describes the prompt."""
    scores = first.get("prompt_logprobs")
    return RequestOutput(
        request_id,
        first["prompt_text"],
        first["prompt_token_ids"],
        None if scores is None else [None, *map(_by_token, scores[1:])],
        [_completion(choice) for choice in response["choices"]],
        response["final"],
        response["usage"]["cached_tokens"],
        copy(metrics),
        response.get("kv_transfer_params"),
    )


def _completion(choice: schema.ChoiceDelta) -> CompletionOutput:
    scores = choice.get("logprobs")
    return CompletionOutput(
        choice["index"],
        choice["text"],
        choice["token_ids"],
        None if scores is None else [_by_token(score) for score in scores],
        None if scores is None else sum(score["logprob"] for score in scores),
        choice.get("finish_reason"),
        choice.get("stop_reason"),
        choice.get("tool_calls", []),
        choice.get("reasoning"),
    )


def _by_token(score: schema.TokenLogprob) -> dict[int, Logprob]:
    return {token: Logprob(**values) for token, values in schema.by_token_id(score).items()}


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]
    label: str  # the likeliest


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class PoolingRequestOutput:
    request_id: str
    outputs: Any  # one of the three above
    prompt_token_ids: list[int]
    finished: bool = True


def pooled_outputs(task: str, response: schema.Response, names: Iterator[str]) -> Iterator[PoolingRequestOutput]:
    for text, ids in zip(response["vectors"], response["token_ids"], strict=True):
        values = schema.read_vector(text)
        if task == "classify":
            outputs: Any = ClassificationOutput(values, response["labels"][values.index(max(values))])
        else:
            outputs = EmbeddingOutput(values) if task == "embed" else ScoringOutput(values[0])
        yield PoolingRequestOutput(next(names), outputs, ids)
