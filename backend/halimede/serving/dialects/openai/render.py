"""vLLM's /render routes, which give the tokens that a request would run on. vllm-router places requests by them."""

from typing import Any, ClassVar

from halimede.protocol import schema
from halimede.protocol.large_json import dumps
from halimede.serving.dialects.http import HttpDialect, Json
from halimede.serving.dialects.openai.chat import ChatCompletions
from halimede.serving.dialects.openai.completions import Completions
from halimede.serving.dialects.openai.responses import Responses
from halimede.serving.dialects.store import NO_HISTORY, History


class RenderChat(HttpDialect[schema.RenderRequest]):
    paths = ("/v1/chat/completions/render",)
    route: ClassVar[type[HttpDialect[Any]]] = ChatCompletions

    @classmethod
    def open(cls, body: Json, model: str, history: History) -> "RenderChat":
        return cls(body, model, history)

    def __init__(self, body: Json, model: str, history: History = NO_HISTORY) -> None:
        super().__init__(body, model)
        whole = self.route.open(body, model, history)
        fields = {name: getattr(whole.request, name) for name in whole.request.model_fields_set - {"stream"}}
        self.names, self.request = whole.names, schema.RenderRequest.model_construct(**fields)

    def write(self, response: schema.Response) -> bytes:
        sampling = self.request.sampling.model_dump(exclude_unset=True, by_alias=True)
        each = [{"token_ids": ids, "sampling_params": sampling, "model": self.model} for ids in response["token_ids"]]
        return dumps(each if self.route is Completions else each[0])


class RenderCompletions(RenderChat):
    paths = ("/v1/completions/render",)
    route = Completions


class RenderResponses(RenderChat):
    paths = ("/v1/responses/render",)
    route = Responses
    refers_back = staticmethod(Responses.refers_back)
