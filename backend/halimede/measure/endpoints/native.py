"""An endpoint that speaks Halimede's own schema, over any transport."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

from halimede.measure.endpoints.base import Completion, Endpoint, Prompt, Score, finite, source
from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest, RequestError
from halimede.protocol.params import SamplingParams


class NativeEndpoint(Endpoint):
    @abstractmethod
    def ask(self, request: schema.AnyRequest) -> schema.Response:
        """The only response to a request that does not stream."""

    @cached_property
    def description(self) -> schema.Description:
        return self.ask(schema.DescribeRequest(memory=False))["description"]

    @property
    def model(self) -> str:
        return self.description["name"]

    @property
    def max_model_len(self) -> int:
        return self.description["max_model_len"]

    def counters(self) -> dict[str, int] | None:
        try:
            return self.ask(schema.DescribeRequest(memory=False))["description"]["stats"]
        except RequestError:  # another backend that speaks the token form, or a server that has gone
            return None

    def tokenize(self, text: str, chat: bool = False) -> list[int]:
        return self.ask(schema.TokenizeRequest(**source(text, chat)))["token_ids"][0]

    def generate(self, prompt: Prompt, chat: bool = False, **sampling: Any) -> Completion:
        choice = self._generate(self.tokenize(prompt, chat) if isinstance(prompt, str) else prompt, **sampling)
        return Completion(choice["text"], len(choice["token_ids"]), list(map(_score, choice.get("logprobs", []))))

    def score(self, tokens: list[int], top: int = 0) -> list[Score]:
        return list(map(_score, self._generate(tokens, max_tokens=0, prompt_logprobs=top)["prompt_logprobs"][1:]))

    def _generate(self, tokens: list[int], cache_salt: str | None = None, **sampling: Any) -> schema.ChoiceDelta:
        reply = self.ask(
            schema.GenerateRequest(prompts=[tokens], sampling=SamplingParams(**sampling), cache_salt=cache_salt)
        )
        if (kept := reply["usage"]["prompt_tokens"]) < len(tokens):
            raise InvalidRequest("prompt", f"the server cut it short, to {kept} tokens")
        return reply["choices"][0]


def _score(entry: schema.TokenLogprob) -> Score:
    return Score(entry["id"], finite(entry["logprob"]), {each["id"]: finite(each["logprob"]) for each in entry["top"]})
