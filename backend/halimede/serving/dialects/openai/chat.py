"""/v1/chat/completions."""

from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.fields import CHAT_FIELDS, meant, taken
from halimede.serving.dialects.http import Json
from halimede.serving.dialects.openai.generation import Generation, token_bytes

# vllm-router writes these into every request, so together they do not ask for reasoning.
_ROUTERS_DEFAULTS = ("include_reasoning", "separate_reasoning", "stream_reasoning")


class ChatCompletions(Generation):
    paths = ("/v1/chat/completions", "/chat/completions")
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    one_prompt = True

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        routed = all(body.get(name) is True for name in _ROUTERS_DEFAULTS)
        self.names, body = {"prompt": "messages", "logprobs": "top_logprobs"}, meant(body)
        if body.pop("separate_reasoning", None) is True and not routed:  # SGLang's name
            body.setdefault("include_reasoning", True)
        if routed:
            del body["include_reasoning"]
        if "messages" not in body:
            raise InvalidRequest("messages", "is required")
        wanted, top = body.pop("logprobs", False), body.pop("top_logprobs", 0)
        if wanted not in (True, False):
            raise InvalidRequest("logprobs", "must be true or false; top_logprobs takes the number")
        if wanted:
            body["logprobs"] = top
        elif top:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        self.read(body, taken(body, *CHAT_FIELDS, "tool_choice", "parallel_tool_calls", "include_reasoning"))

    def content(self, choice: schema.ChoiceDelta, first: bool) -> Json:
        streams = self.request.stream
        message: Json = {"content": choice["text"]}
        if first:
            message = {"role": "assistant", "content": self._echo() + choice["text"]}
        if not streams:
            message["refusal"] = None
        if "reasoning" in choice:
            message["reasoning"] = message["reasoning_content"] = choice["reasoning"]
        if "tool_calls" in choice:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_tool_call(call, streams) for call in choice["tool_calls"]]
        logprobs = None
        if "logprobs" in choice:
            entries = (
                self._entry(token) | {"top_logprobs": [self._entry(each) for each in token["top"]]}
                for token in choice["logprobs"]
            )
            logprobs = {"content": entries, "refusal": None}
        return {"delta" if streams else "message": message, "logprobs": logprobs}

    def _echo(self) -> str:
        """As in vLLM, echo repeats the last message if it is the assistant's."""
        last = (self.request.messages or [{}])[-1]
        if not self.options.echo or last.get("role") != "assistant":
            return ""
        parts = last["content"] if isinstance(last.get("content"), list) else [last.get("content") or ""]
        return "\n".join(part if isinstance(part, str) else part.get("text", "") for part in parts)

    def _entry(self, token: schema.TokenLogprob) -> Json:
        return {"token": self.token_name(token), "logprob": token["logprob"], "bytes": list(token_bytes(token))}


def _tool_call(call: schema.ToolCallDelta, streams: bool) -> Json:
    result: Json = {"index": call["index"]} if streams else {}
    if "name" not in call:
        return result | {"function": {"arguments": call["arguments"]}}
    function = {"name": call["name"], "arguments": call["arguments"]}
    return result | {"id": call["id"], "type": "function", "function": function}
