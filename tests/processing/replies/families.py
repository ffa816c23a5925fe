"""A small chat template for each family. Each writes calls as the published one does, and has its habits."""

from dataclasses import dataclass

TOOLS = "{% if tools %}[tools]{{ tools|tojson }}{% endif %}"
NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments|tojson }}"
OBJECT = f'{{"name": "{NAME}", "arguments": {JSON}' + "{{ '}' }}"
BARE = "{{ v if v is string else v|tojson }}"
THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
NINE = "{% if c.id|length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
ONE = "{% if loop.index > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"


def pairs(each, between=""):
    gap = f"{{{{ '' if loop.last else {between!r} }}}}"
    return f"{{% for k, v in c.function.arguments|items %}}{each}{gap}{{% endfor %}}"


@dataclass
class Family:
    parser: str
    call: str
    between: str = ""
    before: str = ""
    after: str = ""
    thought: str = ""
    text: str = "{{ m.content }}"  # beside calls
    tools: str = TOOLS
    opens: str = ""  # the end of the generation prompt
    markers: tuple = ()  # that its tokenizer has as tokens

    @property
    def template(self):
        gap = f"{{{{ '' if loop.last else {self.between!r} }}}}"
        calls = f"{self.text}{self.before}{{% for c in m.tool_calls %}}{self.call}{gap}{{% endfor %}}{self.after}"
        source = (
            f"{self.tools}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
            f"{{% if m.role == 'assistant' %}}{self.thought}{{% endif %}}"
            f"{{% if m.tool_calls %}}{calls}{{% else %}}{{{{ m.content }}}}{{% endif %}}<|im_end|>\n{{% endfor %}}"
            f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{self.opens}{{% endif %}}"
        )
        return source.replace("%}\n", "%}{{ '\\n' }}")  # Jinja would trim it


HERMES, XML = (
    ("<tool_call>", "</tool_call>", "<think>", "</think>"),
    ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
DEEPSEEK = tuple(f"<｜tool▁{word}｜>" for word in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"))
GEMMA = (
    "{% macro g(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}{% for k, w in v|items %}"
    "{{ k }}:{{ g(w) }}{{ '' if loop.last else ',' }}{% endfor %}}{% elif v is iterable %}[{% for w in v %}{{ g(w) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v|tojson }}{% endif %}{% endmacro %}"
)

FAMILIES = {
    "qwen3": Family("hermes", f"<tool_call>\n{OBJECT}\n</tool_call>", "\n", thought=THINK, markers=HERMES),
    "qwen3.5": Family(
        "qwen3_coder",
        f"<tool_call>\n<function={NAME}>\n"
        + pairs(f"<parameter={{{{ k }}}}>\n{BARE}\n</parameter>\n")
        + "</function>\n</tool_call>",
        "\n",
        thought="<think>\n{{ m.reasoning_content }}\n</think>\n\n",
        opens="<think>\n",
        markers=HERMES,
    ),
    **{
        name: Family(
            "glm45",
            f"<tool_call>{NAME}{gap}"
            + pairs(f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{BARE}</arg_value>{gap}")
            + "</tool_call>",
            gap,
            thought=THINK,
            markers=HERMES + XML,
        )
        for name, gap in (("glm4.5", "\n"), ("glm4.7", ""))
    },
    "mistral nemo": Family(
        "mistral",
        NINE + f'{{"name": "{NAME}", "arguments": {JSON}, "id": "{{{{ c.id }}}}"}}',
        ", ",
        "[TOOL_CALLS][",
        "]",
        text="",
        markers=("[TOOL_CALLS]",),
    ),
    "mistral small": Family(
        "mistral",
        NINE + f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{JSON}",
        markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "magistral": Family(
        "mistral",
        f"[TOOL_CALLS]{NAME}[ARGS]{JSON}",
        thought="{% if m.thinking %}[THINK]{{ m.thinking }}[/THINK]{% endif %}",
        markers=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    "llama3": Family(
        "llama3_json", ONE + OBJECT.replace('"arguments"', '"parameters"'), text="", markers=("<|python_tag|>",)
    ),
    "llama pythonic": Family(
        "pythonic", f"{NAME}(" + pairs("{{ k }}={{ v|tojson }}", ", ") + ")", ", ", "[", "]", text=""
    ),
    "deepseek v3.1": Family(
        "deepseek_v31",
        f"{DEEPSEEK[1]}{NAME}{DEEPSEEK[2]}{JSON}{DEEPSEEK[3]}",
        "",
        DEEPSEEK[0],
        DEEPSEEK[4],
        tools="",
        markers=DEEPSEEK,
    ),
    "deepseek v3": Family(
        "deepseek_v3",
        f"{DEEPSEEK[1]}function{DEEPSEEK[2]}{NAME}\n```json\n{{{{ '' + c.function.arguments }}}}\n```{DEEPSEEK[3]}",
        "\n",
        DEEPSEEK[0],
        DEEPSEEK[4],
        tools="",
        markers=DEEPSEEK,
    ),
    "deepseek v3.2": Family(
        "deepseek_v32",
        f'<｜DSML｜invoke name="{NAME}">\n'
        + pairs(
            f'<｜DSML｜parameter name="{{{{ k }}}}" string="{{{{ (v is string)|tojson }}}}">{BARE}'
            "</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>",
        "\n",
        "<｜DSML｜function_calls>\n",
        "\n</｜DSML｜function_calls>",
        markers=("｜DSML｜",),
    ),
    "phi4 mini": Family("phi4_mini_json", OBJECT, ", ", "functools[", "]"),
    "gpt-oss": Family(
        "openai",
        f"{{% if loop.first %}} to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}<|call|>{{% endif %}}",
        thought="{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
        "{% if not m.tool_calls %}<|channel|>final<|message|>{% endif %}",
        text="{% if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}",
        markers=("<|channel|>", "<|message|>", "<|call|>", "<|end|>", "<|start|>", "<|constrain|>"),
    ),
    "kimi": Family(
        "kimi_k2",
        f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{JSON}<|tool_call_end|>",
        "",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        markers=("<|tool_call_begin|>", "<|tool_calls_section_begin|>"),
    ),
    "minimax": Family(
        "minimax_m2",
        f'<invoke name="{NAME}">\n' + pairs(f'<parameter name="{{{{ k }}}}">{BARE}</parameter>\n') + "</invoke>",
        "\n",
        "<minimax:tool_call>\n",
        "\n</minimax:tool_call>",
    ),
    "gemma4": Family(
        "gemma4",
        f"<|tool_call>call:{NAME}{{{{ g(c.function.arguments) }}}}<tool_call|>",
        thought="{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
        tools=GEMMA + TOOLS,
        markers=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
}
