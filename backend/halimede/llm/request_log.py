"""The log of prompts and outputs, which only --enable-log-requests and --enable-log-outputs turn on."""

import json
from typing import Any

from loguru import logger

from halimede.config.engine import EngineConfig
from halimede.llm.outputs import joined_calls
from halimede.protocol import schema
from halimede.protocol.errors import RequestError

_UNLOGGED = {"cache_salt", "call_id", "images", "videos"}


class RequestLog:
    """One request's. Each line is JSON after the id, so no text can forge a line."""

    def __init__(self, config: EngineConfig, request_id: str) -> None:
        self._config, self._id = config, json.dumps(request_id)
        self._choices: dict[int, dict[str, Any]] = {}
        self._usage: schema.Usage | None = None

    def received(self, request: schema.QueuedRequest) -> None:
        if self._config.enable_log_requests:
            fields = request.model_dump(exclude_unset=True, exclude=_UNLOGGED, by_alias=True, warnings=False)
            logger.info("Request {} received: {}", self._id, self._text(fields))

    def add(self, response: schema.Response) -> None:
        self._usage = response.get("usage", self._usage)
        for delta in response.get("choices", ()) if self._config.enable_log_outputs else ():
            choice = self._choices.setdefault(delta["index"], {"index": delta["index"], "text": "", "token_ids": []})
            choice["text"] += delta["text"]
            choice["token_ids"] += delta["token_ids"]
            if "reasoning" in delta:
                choice["reasoning"] = choice.get("reasoning", "") + delta["reasoning"]
            if delta.get("tool_calls"):
                choice.setdefault("tool_calls", []).extend(delta["tool_calls"])
            if "finish_reason" in delta:
                choice["finish_reason"] = delta["finish_reason"]

    def ended(self, error: RequestError | None) -> None:
        """It logs all that the caller was sent, also if the request then failed."""
        if self._config.enable_log_outputs:
            output = {
                "choices": list(map(_with_whole_calls, self._choices.values())),
                "usage": self._usage,
                "error": error and str(error),
            }
            logger.info("Request {} gave: {}", self._id, self._text(output))

    def _text(self, values: dict[str, Any]) -> str:
        return json.dumps(self._shortened(values), default=lambda value: f"<{type(value).__name__}>")

    def _shortened(self, value: Any) -> Any:
        """Texts and lists of ids are cut to max_log_len, and the bytes of a picture are left out."""
        most = self._config.max_log_len
        if isinstance(value, dict):
            content = ("messages", "prompts", "content", "text", "reasoning", "arguments", "token_ids", "url")
            nested = {key for key, each in value.items() if key in content or isinstance(each, dict | list)}
            return {key: self._shortened(each) if key in nested else each for key, each in value.items()}
        if isinstance(value, list):
            return value[:most] if value and isinstance(value[0], int) else [self._shortened(each) for each in value]
        if isinstance(value, str) and value.startswith(("data:image/", "data:video/")):
            return value[:100].partition(",")[0]
        return value[:most] if isinstance(value, str) else value


def _with_whole_calls(choice: dict[str, Any]) -> dict[str, Any]:
    calls = joined_calls(choice.get("tool_calls", ()))
    shown = [{"name": call.get("name"), "arguments": call["arguments"]} for call in calls]
    return choice | {"tool_calls": shown} if shown else choice
