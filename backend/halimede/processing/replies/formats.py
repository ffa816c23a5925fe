"""Every format of tool calls and of reasoning, under vLLM's names. Parsers, grammars and prompts derive from them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from halimede.config.engine import EngineConfig
from halimede.processing.replies import values
from halimede.processing.replies.arguments import Arguments, Json, JsonWithName, Literals, Xml
from halimede.protocol.errors import LoadError, did_you_mean


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `before`, then `head`, arguments and `tail` for each, with `separator` between them, then `after`.

    In `head`, NAME stands for the function's name and ID for the call's id. Spaces are as the model was taught them.
    """

    head: str
    arguments: Arguments
    tail: str = ""
    separator: str = ""
    before: str = ""
    after: str = ""
    anchored: bool = False  # it has no marker of its own, so calls can only start the reply
    single: bool = False  # a reply has one call at most
    other_heads: tuple[str, ...] = ()  # read, and never written
    hint: str | None = None  # tells a template that asks for this format, but writes no past calls

    def write(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        each = (
            self.head_of(name, place) + self.arguments.write(name, arguments) + self.tail
            for place, (name, arguments) in enumerate(calls)
        )
        return self.before + self.separator.join(each) + self.after

    def head_of(self, name: str, place: int = 0) -> str:
        number = str(place) if ":ID" in self.head else f"call{place:05}"
        return self.head.replace(":ID", f":{number}").replace("]ID", f"]{number}").replace("NAME", name)


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    # gpt-oss frames every part of a reply:
    resume: str = ""  # follows `closing`
    answer: str = ""  # comes before the text
    frames: tuple[str, ...] = ()  # further markers that mean nothing


def _json_list(before: str, after: str = "", hint: str | None = None) -> ToolFormat:
    return ToolFormat("", JsonWithName(), separator=", ", before=before + "[", after="]" + after, hint=hint)


def _tagged(tag: str) -> ToolFormat:
    return ToolFormat(f"<{tag}>\n", JsonWithName(), f"\n</{tag}>", "\n", hint=f"<{tag}>")


def _function_xml(tag: str) -> ToolFormat:
    arguments = Xml("<parameter=KEY>\n", "\n</parameter>\n", "</function>")
    return ToolFormat(f"<{tag}>\n<function=NAME>\n", arguments, f"\n</{tag}>", "\n", hint="<function=example")


def _glm(gap: str) -> ToolFormat:
    arguments = Xml(f"<arg_key>KEY</arg_key>{gap}<arg_value>", f"</arg_value>{gap}", "</tool_call>")
    return ToolFormat(f"<tool_call>NAME{gap}", arguments, separator=gap, hint="<arg_key>")


def _invoke(group: str, mark: str = "", kind: str = "") -> ToolFormat:
    arguments = Xml(f'<{mark}parameter name="KEY"{kind}>', f"</{mark}parameter>\n", f"</{mark}invoke>")
    return ToolFormat(f'<{mark}invoke name="NAME">\n', arguments, "", "\n", f"<{group}>\n", f"\n</{group}>")


def _deepseek(head: str, tail: str, separator: str) -> ToolFormat:
    head, tail = f"<｜tool▁call▁begin｜>{head}", f"{tail}<｜tool▁call▁end｜>"
    return ToolFormat(head, Json(), tail, separator, "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")


def _python(before: str, after: str) -> ToolFormat:
    arguments = Literals("WORD=", ", ", ")", ('"""', "'''", '"', "'"), values.python_as_json, values.to_json)
    return ToolFormat("NAME(", arguments, "", ", ", f"{before}[", f"]{after}", anchored=not before, hint=before or None)


HERMES = _tagged("tool_call")
_LLAMA = ToolFormat("", JsonWithName("parameters"), separator="; ", anchored=True, hint="ipython")
_HARMONY_ENDS = [f"{kind}<|message|>" for kind in (" <|constrain|>json", " json", " code", "")]
_HARMONY = ToolFormat(
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    Json(),
    "<|call|>",
    single=True,
    other_heads=tuple(
        head + end
        for channel in ("<|channel|>commentary", "<|channel|>analysis")
        for head in (f"{channel} to=functions.NAME", f"to=functions.NAME{channel}")
        for end in _HARMONY_ENDS
    ),
)

TOOL_FORMATS: dict[str, tuple[ToolFormat, ...]] = {  # a family's variants. Its template says which one is written
    "qwen3_coder": (_function_xml("tool_call"),),
    "glm45": (_glm("\n"), _glm("")),
    "glm47": (_glm(""), _glm("\n")),
    "hermes": (HERMES, _json_list("<tool_call>", "</tool_call>")),
    "mistral": (
        ToolFormat("[TOOL_CALLS]NAME[ARGS]", Json()),
        ToolFormat("[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]", Json()),
        ToolFormat("[TOOL_CALLS]NAME", Json()),
        _json_list("[TOOL_CALLS]", hint="[AVAILABLE_TOOLS]"),
    ),
    "llama3_json": (_LLAMA, replace(_LLAMA, before="<|python_tag|>")),
    "pythonic": (_python("", ""), _python("<|python_start|>", "<|python_end|>"), _python("<|python_tag|>", "")),
    "deepseek_v31": (_deepseek("NAME<｜tool▁sep｜>", "", ""),),
    "deepseek_v3": (_deepseek("function<｜tool▁sep｜>NAME\n```json\n", "\n```", "\n"),),
    "deepseek_v32": (_invoke("｜DSML｜function_calls", "｜DSML｜", ' string="RAW"'),),
    "deepseek_v4": (_invoke("｜DSML｜tool_calls", "｜DSML｜", ' string="RAW"'),),
    "phi4_mini_json": (_json_list("functools", hint="<|/tool|>"), _json_list("<|tool_call|>", "<|/tool_call|>")),
    "openai": (_HARMONY,),
    "kimi_k2": (
        ToolFormat(
            "<|tool_call_begin|>functions.NAME:ID<|tool_call_argument_begin|>",
            Json(),
            "<|tool_call_end|>",
            before="<|tool_calls_section_begin|>",
            after="<|tool_calls_section_end|>",
            hint="<|tool_calls_section_begin|>",
        ),
    ),
    "minimax_m2": (_invoke("minimax:tool_call"),),
    "seed_oss": (_function_xml("seed:tool_call"),),
    "gemma4": (
        ToolFormat(
            "<|tool_call>call:NAME{",
            Literals("WORD:", ",", "}", (values.GEMMA_QUOTE, '"'), values.gemma_as_json, values.to_gemma),
            "<tool_call|>",
        ),
    ),
    "lfm2": (replace(_python("<|tool_call_start|>", "<|tool_call_end|>"), hint="<|tool_list_start|>"),),
    "granite": (_json_list("<|tool_call|>", hint="<|tool_call|>"),),
    "longcat": (_tagged("longcat_tool_call"),),
    "hunyuan_a13b": (_json_list("<tool_calls>", "</tool_calls>"),),
    "internlm": (
        ToolFormat("<|action_start|><|plugin|>\n", JsonWithName("parameters"), "<|action_end|>", single=True),
    ),
}
TOOL_ALIASES = {
    **dict.fromkeys(["qwen3_xml", "mimo", "step3p5"], "qwen3_coder"),
    **dict.fromkeys(["ernie45", "granite4", "qwen3_json"], "hermes"),
    **dict.fromkeys(["ling3", "poolside_v1"], "glm45"),
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
}

THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = {
    "openai_gptoss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        resume="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        frames=("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>", "<|return|>"),
    ),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    "minimax_m3": ReasoningFormat("<mm:think>", "</mm:think>"),
    **dict.fromkeys(["qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2"], THINK),
    **dict.fromkeys(["ernie45", "holo2", "ling3", "mimo", "minimax_m2", "minimax_m2_append_think"], THINK),
    **dict.fromkeys(["nemotron_v3", "olmo3", "poolside_v1", "step3", "step3p5"], THINK),
}


def check_parser_names(config: EngineConfig) -> None:
    for flag, names in (
        ("tool_call_parser", [*TOOL_FORMATS, *TOOL_ALIASES]),
        ("reasoning_parser", [*REASONING_FORMATS]),
    ):
        if (name := getattr(config, flag)) not in (known := sorted(["auto", "hf", *names])):
            raise LoadError(f"{flag}: must be one of {', '.join(known)} (got {name!r:.80}){did_you_mean(name, known)}")
