"""A pooling request's way in and out: texts and pairs become tokens, and vectors become embeddings, odds or scores."""

import base64
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Encoding

from halimede.config.pooling import Pooling, squash_for
from halimede.processing.excerpts import WINDOW, Side, excerpt
from halimede.processing.input_processor import MAX_PROMPT_CHARACTERS, InputProcessor, check_unicode
from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest, context_overflow, numbered
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import EngineOutput, EngineRequest

ROUTES = {
    "generate": "/v1/chat/completions and /v1/completions",
    "embed": "/v1/embeddings",
    "classify": "/classify",
    "score": "/score and /rerank",
}
MAX_PAIR_CHARACTERS = 16 * MAX_PROMPT_CHARACTERS  # a query counts once for each document

_NO_OUTPUT = SamplingParams(max_tokens=0, temperature=0, seed=0)


def tasks_of(pooling: Pooling | None) -> list[str]:
    if pooling is None:
        return ["generate"]
    return [pooling.task, "score"] if len(pooling.labels) <= 1 else [pooling.task]


def check_task(pooling: Pooling | None, task: str) -> None:
    if task not in (tasks := tasks_of(pooling)):
        own = "; ".join(f"{each}, at {ROUTES[each]}" for each in tasks)
        raise InvalidRequest("model", f"this model cannot {task}. It can {own}")


class PoolingInputs:
    """One request's. An embedder scores by cosine, so there the queries come first, as prompts of their own."""

    def __init__(self, inputs: InputProcessor, pooling: Pooling, request: schema.PoolRequest) -> None:
        self._inputs, self._pooling, self._request = inputs, pooling, request
        config, keep = inputs.config, request.truncate_prompt_tokens
        context = inputs.checkpoint.max_model_len
        self._most = min(context, config.max_input_len or context)
        if keep == 0 or (keep or 0) > self._most:
            raise InvalidRequest("truncate_prompt_tokens", f"must be -1, or from 1 to {self._most} (got {keep})")
        self._cuts = keep is not None or config.truncation != "refuse"
        self._most = keep if keep and keep > 0 else self._most
        self._side: Side = request.truncation_side or ("left" if config.truncation == "cut_start" else "right")
        if (size := request.dimensions) is not None and size != pooling.dimensions:
            if request.task != "embed" or pooling.sizes is None:
                hint = """give --hf-overrides '{"is_matryoshka": true}' if it is"""
                raise InvalidRequest("dimensions", f"needs an embedder that is trained for shorter vectors; {hint}")
            if pooling.sizes and size not in pooling.sizes:
                raise InvalidRequest("dimensions", f"must be one of {', '.join(map(str, pooling.sizes))} (got {size})")

    def process(self) -> list[EngineRequest]:
        request, sources = self._request, self._request.prompts or []
        if request.has_media:
            raise InvalidRequest("messages", "a pooling model takes only text")
        if request.messages is not None:
            sources = [self._inputs.processor.apply_chat_template(request)[0]]
        if sum(len(text) for text in (*sources, *request.queries) if isinstance(text, str)) > MAX_PROMPT_CHARACTERS:
            raise InvalidRequest("prompts", f"has more than the limit of {MAX_PROMPT_CHARACTERS} characters")
        if request.max_tokens_per_doc:
            sources = [self._opening(str(document), request.max_tokens_per_doc) for document in sources]
        if request.task == "score" and self._pooling.task == "classify":
            found = self._pairs(request.queries * (len(sources) // len(request.queries)), list(map(str, sources)))
        else:
            found = self._singles(request.queries, "queries") + self._singles(sources, "prompts")
        return [
            EngineRequest(
                ids, _NO_OUTPUT, request.priority, request.timeout, request.cache_salt, choice=index, second=second
            )
            for index, (ids, second) in enumerate(found)
        ]

    def _opening(self, text: str, tokens: int) -> str:
        """The part of a text that its first tokens cover."""
        check_unicode(text, "prompts")
        tokenizer = self._inputs.processor.need_tokenizer("prompts")
        part = excerpt(tokenizer, text, tokens) or text
        spans = tokenizer.backend.encode(part, add_special_tokens=False).offsets
        return part[: min(spans[tokens - 1][1], spans[tokens][0])] if len(spans) > tokens else text

    def _singles(self, sources: Sequence[str | list[int]], field: str) -> list[tuple[list[int], int]]:
        texts = self._encode([self._pooling.prefix + each for each in sources if isinstance(each, str)], field)
        found = []
        for index, source in enumerate(sources):
            with numbered(index, len(sources)):
                if isinstance(source, str):
                    found.append(self._joined(field, [text := next(texts)], [len(text)]))
                else:
                    found.append((self._own_ids(source, field), 0))
        return found

    def _own_ids(self, ids: list[int], field: str) -> list[int]:
        """Ids without the model's special tokens are most likely another tokenizer's, and would embed as nonsense."""
        tokenizer = self._inputs.tokenizer
        before, after = tokenizer.frame if tokenizer else ([], [])
        framed = ids[: len(before)] == before and ids[len(ids) - len(after) :] == after
        if ids and not framed and self._request.add_special_tokens is not False:
            raise InvalidRequest(
                field,
                f"these ids lack the special tokens that this model's tokenizer always adds ({before} before a text "
                f"and {after} after it), so they may be another tokenizer's. Send text; with LangChain's "
                "OpenAIEmbeddings, set check_embedding_ctx_length=False. If the ids are meant, set "
                "add_special_tokens to false",
            )
        self._check_length(field, len(ids))
        if len(ids) <= self._most:
            return ids
        before, after = (before, after) if framed else ([], [])
        if (room := self._most - len(before) - len(after)) < 1:
            raise InvalidRequest("truncate_prompt_tokens", "leaves no room beside the special tokens")
        text = ids[len(before) : len(ids) - len(after)]
        return before + (text[-room:] if self._side == "left" else text[:room]) + after

    def _pairs(self, queries: list[str], documents: list[str]) -> list[tuple[list[int], int]]:
        if sum(map(len, queries)) > MAX_PAIR_CHARACTERS:
            raise InvalidRequest("queries", f"has more than {MAX_PAIR_CHARACTERS} characters, once for each document")
        template, prefix = self._inputs.processor.chat_template, self._pooling.prefix
        if template and ('"query"' in template.source or "'query'" in template.source):
            return self._through_template(queries, documents)
        distinct = list(dict.fromkeys(queries))  # each is tokenized and cut once, however many documents it has
        firsts, lengths, found = {}, {}, []
        for query, first in zip(distinct, self._encode([prefix + query for query in distinct], "queries"), strict=True):
            firsts[query], lengths[query] = first, len(first)
            self._check_length("queries", len(first))
            self._cut(first, self._most)
        seconds = self._encode(documents, "prompts")
        for index, query in enumerate(queries):
            with numbered(index, len(documents)):
                second = next(seconds)
                pair = Encoding.merge([firsts[query]]), second  # a copy
                found.append(self._joined("prompts", pair, (lengths[query], len(second))))
        return found

    def _through_template(self, queries: list[str], documents: list[str]) -> list[tuple[list[int], int]]:
        """A decoder reads its verdict at the template's end, so it is the document that is cut."""
        processor, found = self._inputs.processor, []
        assert processor.chat_template
        tokenizer, opening = processor.need_tokenizer("prompts"), [{"role": "system", "content": self._pooling.prefix}]
        call = self._request.model_copy(update={"add_generation_prompt": True})
        for index, (query, document) in enumerate(zip(queries, documents, strict=True)):
            with numbered(index, len(documents)):
                check_unicode(query + document, "prompts")
                if excerpt(tokenizer, query, self._most):
                    raise context_overflow("queries", self._most, "has more tokens than that with no document")
                document = self._needed_part(document, "prompts")
                while True:
                    pair = [{"role": "query", "content": query}, {"role": "document", "content": document}]
                    text = processor.chat_template.render(opening * bool(self._pooling.prefix) + pair, call)
                    ids = tokenizer.encode(text.lower() if self._pooling.lower else text, add_special_tokens=False)
                    self._check_length("prompts", len(ids))
                    if (over := len(ids) - self._most) <= 0:
                        break
                    if not document:
                        raise context_overflow("queries", self._most, f"has {len(ids)} tokens with no document")
                    spans = tokenizer.backend.encode(document, add_special_tokens=False).offsets
                    start, end = (spans[over - 1][1], spans[-over][0]) if over < len(spans) else (len(document), 0)
                    document = (
                        document[max(start, 1) :] if self._side == "left" else document[: min(end, len(document) - 1)]
                    )
                found.append((ids, 0))
        return found

    def _encode(self, texts: list[str], field: str) -> Iterator[Encoding]:
        """Only as they are taken, so the first that is too long ends the work. Short ones are tokenized together."""
        group: list[str] = []
        size = 0
        for text in texts:
            if group and size + len(text) > WINDOW:
                yield from self._encode_together(group, field)
                group, size = [], 0
            group.append(text)
            size += len(text)
        yield from self._encode_together(group, field) if group else ()

    def _encode_together(self, texts: list[str], field: str) -> list[Encoding]:
        check_unicode("".join(texts), field)
        parts = [self._needed_part(text.lower() if self._pooling.lower else text, field) for text in texts]
        return self._inputs.processor.need_tokenizer(field).backend.encode_batch_fast(parts, add_special_tokens=False)

    def _needed_part(self, text: str, field: str) -> str:
        part = excerpt(self._inputs.processor.need_tokenizer(field), text, self._most, self._side)
        if part is not None and not self._cuts:
            raise context_overflow(
                field, self._most, "has more tokens than that; truncate_prompt_tokens -1 would cut it"
            )
        return text if part is None else part

    def _joined(self, field: str, parts: Sequence[Encoding], lengths: Sequence[int]) -> tuple[list[int], int]:
        """One text or two with their special tokens, and where the second starts. The longer is cut first."""
        backend, asked = self._inputs.processor.need_tokenizer(field).backend, self._request.add_special_tokens
        special = self._request.messages is None if asked is None else asked
        added = backend.num_special_tokens_to_add(len(parts) > 1) * special
        self._check_length(field, added + sum(lengths))
        if (room := self._most - added) < len(parts):
            raise InvalidRequest("truncate_prompt_tokens", f"leaves no room beside the {added} special tokens")
        for index, part in enumerate(parts if lengths[0] <= lengths[-1] else parts[::-1]):
            self._cut(part, room // (len(parts) - index))
            room -= len(part)
        whole = backend.post_process(parts[0], parts[1] if len(parts) > 1 else None, special)
        types = whole.type_ids if len(parts) > 1 else []
        return whole.ids, types.index(1) if 1 in types else 0

    def _cut(self, text: Encoding, length: int) -> None:
        """By halves: an Encoding keeps what it last lost, in pieces of its new length, and a pair multiplies those."""
        while len(text) > length:
            text.truncate(max(length, len(text) // 2), direction=self._side)

    def _check_length(self, field: str, tokens: int) -> None:
        if tokens > self._most and not self._cuts:
            raise context_overflow(field, self._most, f"has {tokens} tokens; truncate_prompt_tokens -1 would cut it")


class PoolingOutputs:
    """As an `OutputProcessor`, for a request whose one response has all its vectors."""

    samples, token_values, prompt_values = 1, 1, 1
    eager = may_stop_early = False

    def __init__(self, pooling: Pooling, request: schema.PoolRequest, choices: list[EngineRequest]) -> None:
        self._pooling, self._request, self._choices = pooling, request, choices
        self._vectors: dict[int, np.ndarray] = {}
        self._usage: schema.Usage = {"prompt_tokens": 0, "cached_tokens": 0, "completion_tokens": 0}

    def add(self, index: int, output: EngineOutput) -> list[int]:
        self._vectors[index] = output.vector
        self._usage["prompt_tokens"] += output.prompt_tokens
        self._usage["cached_tokens"] += output.cached_tokens
        return []

    def finish_reasons(self) -> list[str | None]:
        return ["stop" if self.has_finished(index) else None for index in range(len(self._choices))]

    def has_finished(self, index: int) -> bool:
        return index in self._vectors

    def take(self) -> schema.Response | None:
        request, pooling, count = self._request, self._pooling, len(self._choices)
        if len(self._vectors) < count:
            return None
        vectors = np.stack([self._vectors[index] for index in range(count)])
        size = request.dimensions or pooling.dimensions
        if size and size > vectors.shape[1]:
            raise InvalidRequest("dimensions", f"{size} is more than the model's {vectors.shape[1]}")
        vectors, first = vectors[:, :size].astype(np.float64), 0
        if request.task == "score" and pooling.task == "embed":
            vectors, first = _squashed(vectors, "normalize"), len(request.queries)
            vectors = (vectors[:first] * vectors[first:]).sum(axis=1, keepdims=True)
        else:
            vectors = _squashed(vectors, squash_for(pooling, request.use_activation))
        encoded = [base64.b64encode(vector.tobytes()).decode() for vector in vectors.astype("<f4")]
        response: schema.Response = {"vectors": encoded, "usage": self._usage, "final": True}
        if request.task == "classify":
            response["labels"] = list(pooling.labels)
        if request.return_prompt:
            response["token_ids"] = [list(choice.prompt) for choice in self._choices[first:]]
        return response


def _squashed(vectors: np.ndarray, how: str) -> np.ndarray:
    if how == "normalize":
        return vectors / np.sqrt((vectors * vectors).sum(axis=1, keepdims=True)).clip(min=1e-12)
    if how == "softmax":
        odds = np.exp(vectors - vectors.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)
    return np.exp(-np.logaddexp(0, -vectors)) if how == "sigmoid" else vectors
