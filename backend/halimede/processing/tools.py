"""A request's tools and its tool_choice, checked."""

import re
from dataclasses import dataclass
from typing import Any

from halimede.protocol.errors import InvalidRequest
from halimede.protocol.schema import GenerateRequest

MAX_TOOLS = 1024

_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class Function:
    name: str
    parameters: dict[str, Any]
    strict: bool = False
    enforced: bool = False  # a grammar holds its calls to `parameters`


Functions = dict[str, Function]  # by name


def read_tools(tools: list[dict[str, Any]]) -> Functions:
    """From OpenAI's tool definitions."""
    if len(tools) > MAX_TOOLS:
        raise InvalidRequest("tools", f"has {len(tools)} entries, and the limit is {MAX_TOOLS}")
    functions: Functions = {}
    for place, tool in enumerate(tools):
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise InvalidRequest(f"tools.{place}", 'must be {"type": "function", "function": {...}}')
        name, parameters = function.get("name"), function.get("parameters") or _NO_PARAMETERS
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name in functions:
            raise InvalidRequest(
                f"tools.{place}.function.name", "must be unique, and made of up to 128 letters, digits and _-.:"
            )
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InvalidRequest(f"tools.{place}.function.parameters", "must be the JSON schema of an object")
        functions[name] = Function(name, {"type": "object"} | parameters, bool(function.get("strict")))
    return functions


@dataclass(frozen=True)
class Offer:
    """What the model may call."""

    functions: Functions
    forced: bool
    several: bool


def read_offer(request: GenerateRequest) -> Offer:
    functions, several = read_tools(request.tools or []), True
    choice: Any = request.tool_choice or "auto"
    if isinstance(choice, dict):
        allowed = choice.get("allowed_tools", {"mode": "required", "tools": [choice]})
        several = "allowed_tools" in choice
        if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
            raise InvalidRequest("tool_choice", "allowed_tools needs a list in tools")
        if (choice := allowed.get("mode")) not in ("auto", "required"):
            raise InvalidRequest("tool_choice", "the mode of allowed_tools must be auto or required")
        functions = {name: functions[name] for name in (_chosen(each, functions) for each in allowed["tools"])}
    if choice == "required" and not functions:
        raise InvalidRequest("tool_choice", "needs tools")
    return Offer({} if choice == "none" else functions, choice == "required", several and request.parallel_tool_calls)


def _chosen(choice: Any, functions: Functions) -> str:
    function = choice.get("function") if isinstance(choice, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or name not in functions:
        raise InvalidRequest("tool_choice", f"must name a function in tools (got {name!r:.80})")
    return name
