"""The way out: the engine's tokens become a request's responses, with text, stops, logprobs, reasoning and calls."""

from typing import Any

from halimede.processing.detokenizer import Detokenizer
from halimede.processing.input_processor import InputProcessor
from halimede.processing.replies.planner import ReplyPlan
from halimede.processing.tokenizer import Tokenizer
from halimede.protocol import schema
from halimede.protocol.request import EngineOutput, EngineRequest, FinishReason, PositionLogprobs

_LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
_FINISH_REASONS = {FinishReason.STOP: "stop", FinishReason.ABORT: "abort"}


class OutputProcessor:
    """Serves one request, on one thread at a time. `choices` are what the input processor made of it."""

    def __init__(
        self,
        inputs: InputProcessor,
        request: schema.GenerateRequest,
        choices: list[EngineRequest],
        kv_transfer_params: dict[str, Any] | None = None,
    ) -> None:
        self._inputs, self._request, self._requests, self._handover = inputs, request, choices, kv_transfer_params
        self._choices = [_Choice(index, inputs, request, each.reply) for index, each in enumerate(choices)]
        stops = request.sampling.stop or request.sampling.stop_token_sequences
        self.may_stop_early = bool(stops) or choices[0].reply.single  # before the engine does
        self.eager = request.stream or self.may_stop_early  # it wants each token at once
        sampling, self.samples = request.sampling, request.sampling.n
        self.token_values = 1 + (sampling.logprobs or 0)  # that each token adds to a response
        echoes = request.return_prompt or sampling.prompt_logprobs is not None
        self.prompt_values = echoes * (1 + (sampling.prompt_logprobs or 0))
        self._open = len(choices)
        self._touched: set[int] = set()
        self._usage: schema.Usage = {"prompt_tokens": 0, "cached_tokens": 0, "completion_tokens": 0}
        # Both by a prompt's first choice. Only that one scores the prompt, so the others may have to wait for it.
        self._prompts: dict[int, schema.ChoiceDelta] = {}
        self._early: dict[int, list[tuple[int, EngineOutput]]] = {}

    def add(self, index: int, output: EngineOutput) -> list[int]:
        """Take one choice's output. Returns the choices that ended here, and that the engine is still running."""
        choice, first = self._choices[index], index - index % self._request.sampling.n
        if choice.finished:  # the engine ran ahead of a stop string
            return []
        if not choice.begun:
            if index != first and first not in self._prompts and self._request.sampling.prompt_logprobs is not None:
                self._early.setdefault(first, []).append((index, output))
                return []
            self._begin(index, first, output)
        usage, thought = self._usage, choice.reasoning_tokens
        count = choice.add(output)
        choice.note_version(output.version, count)
        if choice.parser:
            usage["reasoning_tokens"] = usage.get("reasoning_tokens", 0) + choice.reasoning_tokens - thought
        usage["completion_tokens"] += count
        if output.drafted:
            accepted = min(len(output.tokens) - 1, count)  # those past a stop string are in no answer
            usage["accepted_tokens"] = usage.get("accepted_tokens", 0) + accepted
            usage["rejected_tokens"] = usage.get("rejected_tokens", 0) + output.drafted - accepted
        self._touched.add(index)
        self._open -= choice.finished
        stopped: list[int] = [index] if choice.finished and not output.final else []
        return stopped + [each for early in self._early.pop(index, ()) for each in self.add(*early)]

    def finish_reasons(self) -> list[str | None]:
        return [choice.reason for choice in self._choices]

    def has_finished(self, index: int) -> bool:
        return self._choices[index].finished

    def take(self) -> schema.Response | None:
        """All that is new, as one response. A request that does not stream has only its last."""
        if not self._touched or (self._open and not self._request.stream):
            return None
        deltas = [self._choices[index].take() for index in sorted(self._touched)]
        self._touched.clear()
        response: schema.Response = {"choices": deltas, "usage": self._usage.copy(), "final": not self._open}
        if self._handover and not self._open:
            response["kv_transfer_params"] = self._handover
        return response

    def _begin(self, index: int, first: int, output: EngineOutput) -> None:
        if first not in self._prompts:
            self._prompts[first] = self._describe_prompt(self._requests[first], output)
        if index == first:
            self._usage["prompt_tokens"] += output.prompt_tokens
            self._usage["cached_tokens"] += output.cached_tokens
        self._choices[index].begun = True
        self._choices[index].delta |= self._prompts[first]

    def _describe_prompt(self, request: EngineRequest, output: EngineOutput) -> schema.ChoiceDelta:
        about: schema.ChoiceDelta = {}
        ids, text, tokenizer = list(request.prompt), request.text, self._inputs.tokenizer
        if 0 < (kept := output.prompt_tokens) < len(ids):
            ids, text = ids[:kept] if self._inputs.config.truncation == "cut_end" else ids[-kept:], None
        if self._request.return_prompt:
            about["prompt_token_ids"] = ids
            about["prompt_text"] = tokenizer.decode(ids) if text is None and tokenizer else text or ""
        if self._request.sampling.prompt_logprobs is not None:
            later = [_scored(scored, tokenizer) for scored in output.prompt_logprobs or []]
            about["prompt_logprobs"] = [_token(ids[0], tokenizer), *later]
        return about


class _Choice:
    """Gathers one choice's next delta."""

    def __init__(self, index: int, inputs: InputProcessor, request: schema.GenerateRequest, reply: ReplyPlan) -> None:
        self.begun = self.finished = False
        self.reason: str | None = None
        self._sequences = request.sampling.stop_token_sequences
        self._versions: list[schema.WeightSpan] = []
        self._latest: list[int] = []  # tokens, kept only for those
        self.delta: schema.ChoiceDelta = {"index": index, "text": "", "token_ids": []}
        self.parser = reply.parser() if reply.parser else None
        self._inputs, self._request, self._single = inputs, request, reply.single
        self._detokenizer = None
        if (tokenizer := inputs.tokenizer) and request.sampling.detokenize:
            self._detokenizer = Detokenizer(tokenizer, request.sampling, reply.markers)
        self._plain = not (self.parser or self._sequences) and (not self._detokenizer or self._detokenizer.plain)

    @property
    def reasoning_tokens(self) -> int:
        return self.parser.reasoning_tokens if self.parser else 0

    def add(self, output: EngineOutput) -> int:
        """Take the output's tokens up to the choice's end, and return their count."""
        delta, detokenizer, parser = self.delta, self._detokenizer, self.parser
        if self._plain and output.finish is None and output.logprobs is None:
            delta["token_ids"] += output.tokens
            delta["text"] += detokenizer.add_all(output.tokens) if detokenizer else ""
            return len(output.tokens)
        end = len(output.tokens) if output.finish is FinishReason.STOP else None
        for count, token in enumerate(output.tokens, 1):
            delta["token_ids"].append(token)
            if output.logprobs is not None:
                delta.setdefault("logprobs", []).append(_scored(output.logprobs[count - 1], self._inputs.tokenizer))
            if count == end and token not in self._inputs.end_tokens:
                delta["stop_reason"] = token
            stopped = bool(self._sequences) and self._ends_a_sequence(token)
            if detokenizer and (count != end or self._request.sampling.include_stop_str_in_output):
                self._write(detokenizer.add(token))
                if detokenizer.stopped_by is not None:
                    delta["stop_reason"], stopped = detokenizer.stopped_by, True
            if stopped or (self._single and parser and parser.complete):
                self._finish("stop")
                return count
        if output.finish is not None:
            self._finish(_FINISH_REASONS.get(output.finish, "length"))
        return len(output.tokens)

    def note_version(self, version: str | None, tokens: int) -> None:
        spans = self._versions
        if tokens and version is not None and not (spans and spans[-1]["version"] == version):
            start = spans[-1]["end"] if spans else 0
            spans.append({"version": version, "start": start, "end": start})
        if spans:
            spans[-1]["end"] += tokens
        if self.finished and self._request.return_weight_versions:
            self.delta["weight_versions"] = spans

    def take(self) -> schema.ChoiceDelta:
        delta, self.delta = self.delta, {"index": self.delta["index"], "text": "", "token_ids": []}
        if self.parser:
            reasoning, delta["text"], calls = self.parser.take()
            if reasoning and self._request.include_reasoning is not False:
                delta["reasoning"] = reasoning
            if calls:
                delta["tool_calls"] = calls
        return delta

    def _ends_a_sequence(self, token: int) -> bool:
        self._latest.append(token)
        late_enough = len(self._latest) > self._request.sampling.min_tokens
        return late_enough and any(self._latest[-len(sequence) :] == sequence for sequence in self._sequences)

    def _write(self, text: str) -> None:
        if self.parser:
            self.parser.feed(text)
        else:
            self.delta["text"] += text

    def _finish(self, reason: str) -> None:
        self.finished, self.reason = True, reason
        if rest := self._detokenizer and self._detokenizer.flush():
            self._write(rest)
        if parser := self.parser:
            parser.finish(cut_off=reason != "stop")
            if reason == "stop" and parser.calls == parser.complete > 0:
                reason = "tool_calls"
        self.delta["finish_reason"] = reason


def _token(token: int, tokenizer: Tokenizer | None) -> schema.TokenLogprob:
    data = tokenizer.token_bytes(token) if tokenizer else b""
    try:
        return {"id": token, "text": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "text": data.decode(errors="replace"), "bytes": list(data)}


def _scored(scored: PositionLogprobs, tokenizer: Tokenizer | None) -> schema.TokenLogprob:
    def entry(token: int, logprob: float, rank: int) -> schema.TokenLogprob:
        return _token(token, tokenizer) | {"logprob": max(logprob, _LOWEST_LOGPROB), "rank": rank}

    top = [entry(token, logprob, rank) for rank, (token, logprob) in enumerate(scored.top, 1)]
    return entry(scored.token, scored.logprob, scored.rank) | {"top": top}
