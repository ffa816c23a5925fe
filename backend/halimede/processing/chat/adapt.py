"""Fits a conversation to a template, so that all of it reaches the prompt. What the template cannot show becomes text.

A message is changed only by what it holds and what came before it, so a longer conversation keeps its prefix.
"""

import json
from collections.abc import Iterator
from typing import Any

from halimede.processing.chat.messages import REASONING_KEYS, Message
from halimede.processing.chat.traits import Traits, own_id
from halimede.processing.replies.formats import THINK

Tools = list[dict[str, Any]] | None


def attempts(messages: list[Message], tools: Tools, traits: Traits) -> Iterator[tuple[list[Message], Tools]]:
    """The conversation to render, and then stricter forms of it for a template that refuses."""
    messages = _with_past_calls([_with_reasoning(message, traits) for message in messages], traits)
    if not traits.shows_developer:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if tools and not traits.shows_tools:
        opens = messages[0]["role"] in ("system", "developer")
        first = messages[0] if opens else _message("system", "", like=messages[0])
        messages = [_joined(first, _message("", _describe_tools(tools, traits), like=first)), *messages[opens:]]
    if not traits.shows_system or (messages[-1]["role"] == "tool" and not traits.shows_system_before_results):
        messages = _without_system(messages, keep_first=False)
    yield messages, tools

    if tools != (tools := tools and [_with_every_key(tool) for tool in tools]):
        yield messages, tools
    for repair in (_without_text_beside_reasoning, _without_system, _alternating):
        if messages != (messages := repair(messages)):
            yield messages, tools


def _describe_tools(tools: list[dict[str, Any]], traits: Traits) -> str:
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = traits.variants[0].write([("NAME", {"KEY": "VALUE"})])
    return f"You have these functions:\n{listing}\nWhen one can help, reply only with a call:\n{example}"


def _describe_result(message: Message) -> Message:
    """In words and not in tags, which a model that has not been taught them repeats."""
    before = f"The call to {message['name']} returned:" if "name" in message else "The call returned:"
    after = "If that is enough, tell me the answer in plain words."
    parts = _message("user", before, like=message), message, _message("", after, like=message)
    return _joined(_joined(parts[0], parts[1], "\n"), parts[2])


def _with_reasoning(message: Message, traits: Traits) -> Message:
    if not (traits.reasoning_in_text and traits.reasoning and message.get("reasoning")):
        return message
    style, line = traits.reasoning, "\n" * (traits.reasoning == THINK)
    thought = _message("", f"{style.opening}{line}{message['reasoning']}{line}{style.closing}{line}", like=message)
    return message | {"content": _joined(thought, message, "")["content"]}


def _with_past_calls(messages: list[Message], traits: Traits) -> list[Message]:
    messages = _with_ids(messages, traits)
    if traits.shows_calls and not traits.shows_several_calls:
        messages = _one_call_each(messages)
    result: list[Message] = []
    for place, message in enumerate(messages):
        if message["role"] == "tool" and not traits.shows_results:
            message = _describe_result(message)
            if place and messages[place - 1]["role"] == "tool":
                message = _joined(result.pop(), message)
        elif "tool_calls" in message:
            message = _with_calls(message, traits)
        result.append(message)
    return result


def _with_calls(message: Message, traits: Traits) -> Message:
    calls, silent = message["tool_calls"], not _has_content(message)
    if not traits.shows_calls or not (silent or traits.shows_calls_beside_text):
        text = traits.variants[0].write((call["function"]["name"], call["function"]["arguments"]) for call in calls)
        return _joined(_without(message, "tool_calls"), _message("", text, like=message), "\n")
    if traits.string_arguments:
        texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        calls = [c | {"function": c["function"] | {"arguments": text}} for c, text in zip(calls, texts, strict=True)]
    return message | {"tool_calls": calls} | ({} if traits.shows_calls_beside_text else {"content": None})


def _with_ids(messages: list[Message], traits: Traits) -> list[Message]:
    """Ids in the template's style, and each result with the name of its function."""
    result, calls, number = [], dict[str, Message](), 0
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [{"type": "function"} | call for call in message["tool_calls"]]}
            for call in message["tool_calls"]:
                calls[given := str(call.get("id", number))] = call
                if traits.call_id is not own_id:
                    call["id"] = traits.call_id(given, call["function"]["name"], number)
                number += 1
        elif message["role"] == "tool" and (call := calls.get(str(message.get("tool_call_id")))) and "id" in call:
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        result.append(message)
    return result


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Calls that were made together become turns of their own, each followed by its result."""
    result: list[Message] = []
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        answers: dict[str, list[Message]] = {}
        while place < len(messages) and messages[place]["role"] == "tool":
            answers.setdefault(str(messages[place].get("tool_call_id")), []).append(messages[place])
            place += 1
        for call in calls:
            result += [message | {"tool_calls": [call]}, *answers.pop(str(call.get("id")), ())]
            message = _message("assistant", "", like=message)
        result += [answer for rest in answers.values() for answer in rest]
    return result


def _with_every_key(tool: dict[str, Any]) -> dict[str, Any]:
    """Several templates read a description and properties without asking whether there are any."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    parameters = {"type": "object", "properties": {}, "required": []} | (function.get("parameters") or {})
    if isinstance(parameters["properties"], dict):
        members = parameters["properties"].items()
        parameters["properties"] = {k: {"description": ""} | v if isinstance(v, dict) else v for k, v in members}
    return {"type": "function", "function": {"name": "", "description": ""} | function | {"parameters": parameters}}


def _without_text_beside_reasoning(messages: list[Message]) -> list[Message]:
    """gpt-oss's template takes the text before a call for reasoning, and refuses to have both."""
    return [
        m | dict.fromkeys(REASONING_KEYS, f"{m['reasoning']}\n{m['content']}") | {"content": ""}
        if m.get("reasoning") and m.get("tool_calls") and m["content"] and isinstance(m["content"], str)
        else m
        for m in messages
    ]


def _without_system(messages: list[Message], keep_first: bool = True) -> list[Message]:
    """System turns become the start of the user's. With `keep_first`, those that open the conversation become one."""
    result: list[Message] = []
    moved = False
    for message in messages:
        system = message["role"] in ("system", "developer")
        if system and keep_first and all(each["role"] == "system" for each in result[:2]):
            result = [_joined(result[0], message) if result else message | {"role": "system"}]
            continue
        if (system or (moved and message["role"] == "user")) and result and result[-1]["role"] == "user":
            message = _joined(result.pop(), message)
        result.append(message | {"role": "user"} if system else message)
        moved = system
    return result


def _alternating(messages: list[Message]) -> list[Message]:
    """The user first, and then the two sides in turn."""
    result: list[Message] = []
    for message in messages:
        role, last = message["role"], result[-1]["role"] if result else "system"
        if result and role == last != "tool" and "tool_calls" not in result[-1]:
            message = message | _joined(result.pop(), message)
        elif (last, role) in (("system", "assistant"), ("tool", "user")):
            result.append(_message("user" if role == "assistant" else "assistant", "OK.", like=message))
        result.append(message)
    return result


def _message(role: str, text: str, like: Message) -> Message:
    """Its content is a string or a list of parts, as that of `like` is."""
    return {"role": role, "content": [{"type": "text", "text": text}] if isinstance(like["content"], list) else text}


def _joined(first: Message, second: Message, between: str = "\n\n") -> Message:
    between = between if _has_content(first) and _has_content(second) else ""
    if isinstance(first["content"], list):
        return first | {"content": [*first["content"], {"type": "text", "text": between}, *(second["content"] or ())]}
    return first | {"content": (first["content"] or "") + between + (second["content"] or "")}


def _has_content(message: Message) -> bool:
    content = message["content"]
    return any(part.get("text") != "" for part in content) if isinstance(content, list) else bool(content)


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}
