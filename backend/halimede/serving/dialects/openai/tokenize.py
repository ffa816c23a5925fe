"""vLLM's /tokenize and /detokenize."""

from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.large_json import dumps
from halimede.serving.dialects.fields import CHAT_FIELDS, meant, taken
from halimede.serving.dialects.http import HttpDialect, Json


class Tokenize(HttpDialect[schema.TokenizeRequest]):
    paths = ("/tokenize",)

    def __init__(self, body: Json, model: str) -> None:
        self.names, body = {"prompts": "prompt", "return_pieces": "return_token_strs"}, meant(body)
        if "messages" not in body and not isinstance(body.get("prompt"), str):
            raise InvalidRequest("prompt", "must be a string, unless there are messages")
        fields = taken(body, *CHAT_FIELDS, "add_special_tokens")
        fields["return_pieces"] = body.pop("return_token_strs", False)
        if "prompt" in body:
            fields["prompts"] = [body.pop("prompt")]
        for name in body:
            raise InvalidRequest(name[:80], "is not supported")
        self.parse(schema.TokenizeRequest, fields)

    def write(self, response: schema.Response) -> bytes:
        (ids,), pieces = response["token_ids"], response["pieces"][0] if "pieces" in response else None
        return dumps(
            {"count": len(ids), "max_model_len": response["max_model_len"], "tokens": ids, "token_strs": pieces}
        )


class Detokenize(HttpDialect[schema.DetokenizeRequest]):
    paths = ("/detokenize",)

    def __init__(self, body: Json, model: str) -> None:
        self.names, body = {"token_ids": "tokens"}, meant(body)
        self.parse(schema.DetokenizeRequest, {"token_ids": body.pop("tokens", None), **body})

    def write(self, response: schema.Response) -> bytes:
        return dumps({"prompt": response["text"]})
