"""The fields of a Messages request that make its prompt, as those of a chat request."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.fields import members, objects, string, taken
from halimede.serving.dialects.http import Json

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_BILLING = (
    "x-anthropic-billing-header:"  # Claude Code's label, which differs in each request and would defeat the cache
)


def read_prompt(body: Json) -> tuple[Json, Json]:
    """Takes them out of `body`. Gives the prompt's fields, and those that only a generation has."""
    if "messages" not in body:
        raise InvalidRequest("messages", "is required")
    system = body.pop("system", "")
    if not isinstance(system, str):
        system = [part for part in _read_parts(system, "system") if not part.get("text", "").startswith(_BILLING)]
    messages = [{"role": "system", "content": system}] if system else []
    given = objects(body.pop("messages"), "messages")
    for where, message in given:
        messages += _read_message(message, where)
    forced = body["tool_choice"].get("name") if isinstance(body.get("tool_choice"), dict) else None
    tools = _read_tools(body.pop("tools", []), [forced, *_named_tools(message for _, message in given)])
    prompt = taken(body, "chat_template_kwargs") | {"messages": messages, "tools": tools}
    if messages and messages[-1]["role"] == "assistant" and messages[-1]["content"] and len(messages[-1]) == 2:
        prompt["continue_final_message"] = True  # a prefill

    more = _read_tool_choice(body.pop("tool_choice", {"type": "auto"}))
    if "thinking" in body:
        thinking = members(body.pop("thinking"), "thinking", "type", "budget_tokens", "display")
        if thinking.get("type") not in ("enabled", "adaptive", "disabled"):
            raise InvalidRequest("thinking.type", "must be enabled, adaptive or disabled")
        prompt["enable_thinking"] = thinking["type"] != "disabled"
        more |= {"thinking_token_budget": thinking["budget_tokens"]} if "budget_tokens" in thinking else {}
        more |= {"include_reasoning": False} if thinking.get("display") == "omitted" else {}
    output = members(body.pop("output_config", {}), "output_config", "effort", "format", "task_budget")
    members(output.get("task_budget", {}), "output_config.task_budget", "type", "total", "remaining")  # only advice
    if "effort" in output:
        prompt["reasoning_effort"] = output["effort"]
    if shape := output.get("format", body.pop("output_format", None)):
        more["format"] = shape
    edits = members(body.pop("context_management", {}), "context_management", "edits").get("edits", [])
    for where, edit in objects(edits, "context_management.edits"):
        if not str(edit.get("type")).startswith("clear_thinking") or edit.get("keep") not in ("all", {"type": "all"}):
            raise InvalidRequest(where, "is not supported; edit the conversation before sending it")
    return prompt, more


def _read_message(message: Json, field: str) -> list[Json]:
    """Each tool result is a message of its own, before the rest."""
    role, content = message.get("role"), message.get("content")
    if role not in ("user", "assistant", "system"):
        raise InvalidRequest(f"{field}.role", "must be user or assistant")
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results: list[Json] = []
    own: Json = {"role": role, "content": []}
    for where, block in objects(content, f"{field}.content"):
        kind = (role, block.get("type"))
        if kind == ("user", "tool_result"):
            results.append(_read_result(block, where))
        elif kind == ("assistant", "tool_use"):
            if not isinstance(block.get("input"), dict):
                raise InvalidRequest(f"{where}.input", "must be an object")
            function = {"name": string(block, "name", where), "arguments": block["input"]}
            own.setdefault("tool_calls", []).append(
                {"id": string(block, "id", where), "type": "function", "function": function}
            )
        elif kind == ("assistant", "thinking"):
            own["reasoning"] = own.get("reasoning", "") + string(block, "thinking", where)
        elif kind != ("assistant", "redacted_thinking"):  # which only Anthropic can read
            own["content"].append(_read_part(block, where))
    return results if results and not own["content"] else [*results, own]


def _read_result(block: Json, where: str) -> Json:
    content = block.get("content") or ""
    parts = (
        [{"type": "text", "text": content}] if isinstance(content, str) else _read_parts(content, f"{where}.content")
    )
    failed = [{"type": "text", "text": "Error:"}] if block.get("is_error") else []
    return {"role": "tool", "tool_call_id": string(block, "tool_use_id", where), "content": failed + parts}


def _read_parts(blocks: Any, field: str) -> list[Json]:
    return [_read_part(block, where) for where, block in objects(blocks, field)]


def _read_part(block: Json, where: str) -> Json:
    kind, source = block.get("type"), block.get("source")
    if kind == "text":
        return {"type": "text", "text": string(block, "text", where)}
    if kind == "tool_reference":
        return {"type": "text", "text": f"The tool {string(block, 'tool_name', where)} can be called now."}
    if kind == "search_result":
        texts = [string(part, "text", place) for place, part in objects(block.get("content"), f"{where}.content")]
        return {
            "type": "text",
            "text": "\n".join([string(block, "title", where), string(block, "source", where), *texts]),
        }
    if kind not in ("image", "document") or not isinstance(source, dict):
        raise InvalidRequest(where, f"a block of type {kind!r:.80} is not supported here")
    where, form = f"{where}.source", (kind, source.get("type"))
    if form == ("document", "text"):
        about = [block[key] for key in ("title", "context") if isinstance(block.get(key), str)]
        return {"type": "text", "text": "\n".join([*about, string(source, "data", where)])}
    if form == ("image", "url"):
        return {"type": "image_url", "image_url": {"url": string(source, "url", where)}}
    if form == ("image", "base64"):
        url = f"data:{string(source, 'media_type', where)};base64,{string(source, 'data', where)}"
        return {"type": "image_url", "image_url": {"url": url}}
    raise InvalidRequest(f"{where}.type", f"{source.get('type')!r:.80} is not supported for a block of type {kind}")


def _named_tools(messages: Iterable[Json]) -> set[str]:
    """Those that messages which have been read call or refer to."""
    blocks = [block for message in messages if isinstance(message["content"], list) for block in message["content"]]
    inner = [
        block["content"]
        for block in blocks
        if block["type"] == "tool_result" and isinstance(block.get("content"), list)
    ]
    keys = {"tool_use": "name", "tool_reference": "tool_name"}
    return {block[keys[block["type"]]] for block in chain(blocks, *inner) if block["type"] in keys}


def _read_tools(given: Any, loaded: list[Any]) -> list[Json]:
    """One with `defer_loading` is left out until it is among those that are `loaded`."""
    tools = []
    for where, tool in objects(given, "tools"):
        if tool.get("type") not in (None, "custom"):
            raise InvalidRequest(f"{where}.type", f"{tool['type']!r:.80} is not supported; only the caller's tools are")
        if not isinstance(tool.get("input_schema"), dict):
            raise InvalidRequest(f"{where}.input_schema", "must be the JSON schema of an object")
        function = {key: tool[key] for key in ("name", "description") if tool.get(key) is not None}
        function |= {"parameters": tool["input_schema"]} | ({"strict": True} if tool.get("strict") else {})
        if not tool.get("defer_loading") or tool.get("name") in loaded:
            tools.append({"type": "function", "function": function})
    return tools


def _read_tool_choice(given: Any) -> Json:
    choice = members(given, "tool_choice", "type", "name", "disable_parallel_tool_use")
    if choice.get("type") not in ("tool", *_CHOICES):
        raise InvalidRequest("tool_choice.type", "must be auto, any, tool or none")
    named = {"type": "function", "function": {"name": choice.get("name")}}
    several = not choice.get("disable_parallel_tool_use")
    return {"tool_choice": _CHOICES.get(choice["type"], named), "parallel_tool_calls": several}
