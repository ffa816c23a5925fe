"""The Responses API's kinds of tools. To the model each is a plain function, and its calls are turned back."""

from typing import Any, NamedTuple

from halimede.protocol import schema, validation
from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.fields import members, objects, string
from halimede.serving.dialects.http import Json

_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp")  # some types add a suffix
SEARCH = "tool_search"


class Tool(NamedTuple):
    kind: str  # function, custom or tool_search
    name: str
    namespace: str | None = None

    def call(self, arguments: str, whole: bool) -> Json:
        """The fields of its item in the output."""
        if self.kind == SEARCH:
            found = validation.read_arguments(arguments) if whole else {}
            return {"type": "tool_search_call", "execution": "client", "arguments": found}
        named = {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        if self.kind == "custom":
            return {"type": "custom_tool_call", **named, "input": _input_of(arguments) if whole else ""}
        return {"type": "function_call", **named, "arguments": arguments}


def _input_of(arguments: str) -> str:
    """Whatever the model called its one parameter. Anything else reaches the caller as it was written."""
    values = list(validation.read_arguments(arguments).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


def flat_name(item: Json, where: str) -> str:
    """The model's name for a tool, from a call or a choice."""
    name = string(item, "name", where)
    return f"{string(item, 'namespace', where).rstrip('_')}__{name}" if item.get("namespace") else name


class Toolbox:
    """One request's tools."""

    def __init__(self, given: Any) -> None:
        self.functions: list[Json] = []  # as chat completions have them
        self.by_name: dict[str, Tool] = {}
        listed = [(where, tool) for where, tool in objects(given, "tools") if not _is_hosted(tool)]
        self.kept = [tool for _, tool in listed]
        self._searches = any(tool.get("type") == SEARCH for tool in self.kept)
        for where, tool in listed:
            self._add(where, tool, found=False)

    def add_found(self, given: Any, field: str) -> None:
        """Those that the caller's search has found."""
        for where, tool in objects(given, field):
            if not _is_hosted(tool):
                self._add(where, tool, found=True)

    def choice(self, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("type") != "allowed_tools":
            return {"type": "function", "function": _chosen(given, "tool_choice")}
        allowed = objects(given.get("tools"), "tool_choice.tools")
        tools = [{"function": _chosen(tool, where)} for where, tool in allowed if not _is_hosted(tool)]
        return {"allowed_tools": {"mode": given.get("mode"), "tools": tools}}

    def _add(self, where: str, tool: Json, found: bool, space: Json | None = None) -> None:
        kind = tool.get("type")
        if kind == "namespace" and space is None:
            string(tool, "name", where)
            for place, inner in objects(tool.get("tools"), f"{where}.tools"):
                self._add(place, inner, found, tool)
            return
        if kind not in ("function", "custom", SEARCH):
            raise InvalidRequest(f"{where}.type", f"{kind!r:.80} is not supported")
        own = Tool(kind, SEARCH if kind == SEARCH else string(tool, "name", where), space["name"] if space else None)
        name = flat_name(own._asdict(), where)
        if self.by_name.get(name) == own if found else tool.get("defer_loading") and self._searches:
            return
        function: Json = {"name": name}
        about = [string(each, "description", where) for each in (space, tool) if each and each.get("description")]
        function |= {"description": "\n".join(about)} if about else {}
        if kind == "custom":
            function |= _one_text(tool.get("format") or {"type": "text"}, f"{where}.format")
        else:
            function |= {"parameters": tool["parameters"]} if tool.get("parameters") is not None else {}
            function |= {"strict": True} if tool.get("strict") else {}
        self.by_name[name] = own
        self.functions.append({"type": "function", "function": function})


def _is_hosted(tool: Json) -> bool:
    """Whether OpenAI's servers would run it."""
    kind = tool.get("type")
    return (
        str(kind).startswith(_HOSTED)
        or (kind == SEARCH and tool.get("execution") == "server")
        or (kind == SEARCH and "parameters" not in tool)
    )


def _chosen(choice: Json, where: str) -> Json:
    if str(choice.get("type")).startswith(_HOSTED):
        raise InvalidRequest(where, f"this server cannot run the hosted tool {choice['type']!r:.80}")
    return {"name": SEARCH if choice.get("type") == SEARCH else flat_name(choice, where)}


def _one_text(given: Any, field: str) -> Json:
    """A custom tool takes free text, or text under a grammar."""
    shape, text = members(given, field, "type", "syntax", "definition"), {"type": "string"}
    form = shape.get("type"), shape.get("syntax")
    if form == ("grammar", "lark"):
        text[schema.GRAMMAR_KEYWORD] = string(shape, "definition", field)
    elif form == ("grammar", "regex"):
        text["pattern"] = f"^(?:{string(shape, 'definition', field)})$"
    elif form != ("text", None):
        raise InvalidRequest(field, "must be of the type text, or a grammar whose syntax is lark or regex")
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return {"parameters": parameters} | ({"strict": True} if len(text) > 1 else {})
