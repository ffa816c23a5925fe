"""What `LLM` returns, shaped as in vLLM."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from halimede.llm.metrics import RequestMetrics
from halimede.protocol import schema


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True, slots=True)
class WeightVersionSpan:
    version: str
    start: int
    end: int


@dataclass(slots=True)
class CompletionOutput:
    """One sample. In a stream, it holds only what is new."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None = None  # by token id: the chosen token, then the most likely ones
    cumulative_logprob: float | None = None  # the sum over `token_ids`
    finish_reason: str | None = None  # stop, length, tool_calls or abort
    stop_reason: str | int | None = None
    tool_calls: list[schema.ToolCallDelta] = field(default_factory=list)  # index, id, name, arguments
    reasoning: str | None = None
    weight_versions: list[WeightVersionSpan] | None = field(default=None, compare=False)  # once it has finished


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
        [WeightVersionSpan(**span) for span in choice["weight_versions"]] if "weight_versions" in choice else None,
    )


def joined_calls(deltas: Iterable[Any]) -> list[Any]:
    """Whole tool calls, from their pieces in a stream."""
    calls: dict[int, dict[str, Any]] = {}
    for delta in deltas:
        call = calls.setdefault(delta["index"], {})
        call |= {**delta, "arguments": call.get("arguments", "") + delta.get("arguments", "")}
    return list(calls.values())


def joined(earlier: RequestOutput, new: RequestOutput) -> RequestOutput:
    """All of a stream so far."""
    samples = {sample.index: sample for sample in earlier.outputs}
    for sample in new.outputs:
        if old := samples.get(sample.index):
            sample = replace(sample, text=old.text + sample.text, token_ids=old.token_ids + sample.token_ids)
            sample.tool_calls = joined_calls(old.tool_calls + sample.tool_calls)
            sample.reasoning = (old.reasoning or "") + (sample.reasoning or "") or None
            if old.logprobs is not None:
                sample.logprobs = old.logprobs + (sample.logprobs or [])
                sample.cumulative_logprob = (old.cumulative_logprob or 0) + (sample.cumulative_logprob or 0)
        samples[sample.index] = sample
    return replace(new, outputs=[samples[index] for index in sorted(samples)])


@dataclass(slots=True)
class BeamSearchSequence:
    tokens: list[int]  # with the prompt's, as `text` is
    text: str
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    finish_reason: str | None
    stop_reason: str | int | None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]


def beam_output(output: RequestOutput) -> BeamSearchOutput:
    return BeamSearchOutput(
        [
            BeamSearchSequence(
                output.prompt_token_ids + beam.token_ids,
                output.prompt + beam.text,
                beam.logprobs or [],
                beam.cumulative_logprob or 0.0,
                beam.finish_reason,
                beam.stop_reason,
            )
            for beam in output.outputs
        ]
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
