"""/v1/embeddings, and vLLM's /classify, /score and /rerank. The last is also Cohere's and Jina's."""

import secrets
import time
from typing import Any

from pydantic_core import to_json

from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.fields import meant, one_or_many, taken
from halimede.serving.dialects.http import HttpDialect, Json

_FIELDS = (
    *("dimensions", "use_activation", "truncate_prompt_tokens", "add_special_tokens", "priority", "timeout"),
    *("cache_salt", "messages", "add_generation_prompt", "continue_final_message", "chat_template_kwargs"),
    "max_tokens_per_doc",
)
_IDLE = {
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "stream": (False,),
    "max_tokens_per_doc": (0,),
}
_PAIR_NAMES = (("text_1", "text_2"), ("data_1", "data_2"), ("queries", "documents"), ("queries", "items"))


class PoolingDialect(HttpDialect[schema.PoolRequest]):
    id_prefix: str

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        fields = {"truncation_side": body["truncation_side"]} if "truncation_side" in body else {}
        body = {name: value for name, value in meant(body).items() if value not in _IDLE.get(name, ())}
        body.pop("truncation_side", None)
        for older in ("normalize", "activation"):
            if older in body:
                body.setdefault("use_activation", body.pop(older))
        fields |= self.read(body) | taken(body, *_FIELDS)
        for name in body:
            raise InvalidRequest(name[:80], "is not supported")
        self.parse(schema.PoolRequest, fields)

    def read(self, body: Json) -> Json:
        """Takes its own fields out of the body."""
        self.names = dict.fromkeys(("prompt", "prompts"), "messages" if "messages" in body else "input")
        return {} if "messages" in body else {"prompts": one_or_many(body.pop("input", None), "input")}

    def reply(self, response: schema.Response, **fields: Any) -> bytes:
        tokens = response["usage"]["prompt_tokens"]
        head = {"id": f"{self.id_prefix}-{secrets.token_hex(16)}", "object": "list", "created": int(time.time())}
        return to_json(
            head | {"model": self.model, **fields, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        )


class Embeddings(PoolingDialect):
    paths = ("/v1/embeddings", "/embeddings")
    id_prefix = "embd"

    def read(self, body: Json) -> Json:
        self._format = body.pop("encoding_format", "float")
        if self._format not in ("float", "base64"):
            raise InvalidRequest("encoding_format", "must be float or base64")
        return super().read(body)

    def write(self, response: schema.Response) -> bytes:
        vectors = map(schema.read_vector, response["vectors"]) if self._format == "float" else response["vectors"]
        data = ({"index": index, "object": "embedding", "embedding": each} for index, each in enumerate(vectors))
        return self.reply(response, data=data)


class Classify(PoolingDialect):
    paths = ("/classify",)
    id_prefix = "classify"

    def read(self, body: Json) -> Json:
        return super().read(body) | {"task": "classify"}

    def write(self, response: schema.Response) -> bytes:
        labels, data = response["labels"], []
        for index, odds in enumerate(map(schema.read_vector, response["vectors"])):
            data.append(
                {"index": index, "label": labels[odds.index(max(odds))], "probs": odds, "num_classes": len(odds)}
            )
        return self.reply(response, data=data)


class Scores(PoolingDialect):
    paths = ("/score", "/v1/score")
    id_prefix = "score"

    def read(self, body: Json) -> Json:
        first, second = next((pair for pair in _PAIR_NAMES if pair[1] in body), _PAIR_NAMES[0])
        self.names = {"queries": first, "prompt": second, "prompts": second}
        return {"task": "score", "queries": _texts(body, first), "prompts": _texts(body, second)}

    def write(self, response: schema.Response) -> bytes:
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(_scores(response))]
        return self.reply(response, data=data)


class Rerank(PoolingDialect):
    paths = ("/rerank", "/v1/rerank", "/v2/rerank")
    id_prefix = "rerank"

    def read(self, body: Json) -> Json:
        self.names = {"queries": "query", "prompt": "documents", "prompts": "documents"}
        self._top, self._shown = body.pop("top_n", 0), body.pop("return_documents", True)
        if type(self._top) is not int or self._top < 0:
            raise InvalidRequest("top_n", "must be a positive integer, or 0 for all")
        if not isinstance(body.get("query"), str):
            raise InvalidRequest("query", "must be a string")
        return {"task": "score", "queries": [body.pop("query")], "prompts": _texts(body, "documents")}

    def write(self, response: schema.Response) -> bytes:
        scores, texts = _scores(response), self.request.prompts or []
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._top or None]
        shown = ({"document": {"text": texts[index]}} if self._shown else {} for index in best)
        results = [{"index": i, **more, "relevance_score": scores[i]} for i, more in zip(best, shown, strict=True)]
        return self.reply(response, results=results)


def _texts(body: Json, field: str) -> list[str]:
    """A text, or a list of texts or of objects that hold only one."""
    given = body.pop(field, None)
    listed = given if isinstance(given, list) else [given]
    texts = [each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each for each in listed]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InvalidRequest(field, "must be a string, or a list of one or more")
    return texts


def _scores(response: schema.Response) -> list[float]:
    return [schema.read_vector(text)[0] for text in response["vectors"]]
