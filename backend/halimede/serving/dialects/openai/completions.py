"""/v1/completions."""

import codecs
from collections import defaultdict

from halimede.protocol import schema
from halimede.serving.dialects.fields import meant, one_or_many
from halimede.serving.dialects.http import Json
from halimede.serving.dialects.openai.generation import Generation, token_bytes


class Completions(Generation):
    paths = ("/v1/completions",)
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        self.names, body = {"prompts": "prompt"}, meant(body)
        self.read(body, {"prompts": one_or_many(body.pop("prompt", None), "prompt")})
        self._offsets: dict[int, int] = defaultdict(int)
        self._decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")(errors="replace")
        )

    def content(self, choice: schema.ChoiceDelta, first: bool) -> Json:
        echo = first and self.options.echo
        text = choice["prompt_text"] + choice["text"] if echo else choice["text"]
        if self.request.sampling.logprobs is None:
            return {"text": text, "logprobs": None}

        index = choice["index"]
        tokens = choice["prompt_logprobs"] if echo else []
        offsets = [self._advance(index, token) for token in tokens]
        if echo:  # a start token that the tokenizer added is among the tokens, but not in the text
            extra = max(0, self._offsets[index] - len(choice["prompt_text"]))
            offsets = [max(0, offset - extra) for offset in offsets]
            self._offsets[index] = len(choice["prompt_text"])
        offsets += [self._advance(index, token) for token in choice.get("logprobs", [])]
        tokens = tokens + choice.get("logprobs", [])
        logprobs = {
            "tokens": [self.token_name(token) for token in tokens],
            "token_logprobs": [token.get("logprob") for token in tokens],
            "top_logprobs": (self._alternatives(token) if "top" in token else None for token in tokens),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _advance(self, index: int, token: schema.TokenLogprob) -> int:
        offset = self._offsets[index]
        self._offsets[index] += len(self._decoders[index].decode(token_bytes(token)))
        return offset

    def _alternatives(self, token: schema.TokenLogprob) -> dict[str, float]:
        result: dict[str, float] = {}
        for each in (*token["top"], token):  # of two tokens with one name, the likelier stands
            result.setdefault(self.token_name(each), each["logprob"])
        return result
