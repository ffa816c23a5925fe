"""With no parser flag: what a template writes is read back, and what its grammar allows is a valid call."""

import json
import os
import random
from pathlib import Path

import jsonschema
import pytest

from tests.processing.replies.families import FAMILIES
from tests.processing.replies.model import USER, Model, tool, write_model

PLACE = {"type": "object", "properties": {"at": {"type": "array", "items": {"type": "integer"}, "maxItems": 2}}}
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "unit": {"anyOf": [{"enum": ["C", "F"]}, {"type": "null"}]},
    "code": {"type": "string", "pattern": r"^\d{2}$"},
    "place": {"$ref": "#/$defs/place"},
}
TOOLS = [
    tool("weather", PROPERTIES, required=["days"], additionalProperties=False, **{"$defs": {"place": PLACE}}),
    tool("weather2", additionalProperties=False),
]
STRICT = [{"type": "function", "function": each["function"] | {"strict": True}} for each in TOOLS]
ARGUMENTS = {"city": 'Å "b"\nc', "days": 2, "unit": "C", "code": "07", "place": {"at": [1, 2]}}
CALLS = [("weather", ARGUMENTS), ("weather2", {})]

# A folder of published templates, such as llama.cpp's models/templates, and the families that they must be found as.
PUBLISHED = Path(os.environ.get("HALIMEDE_CHAT_TEMPLATES", "/nonexistent"))
PUBLISHED_FAMILIES = {
    "hermes": ["Qwen-Qwen3-0.6B", "Qwen-Qwen2.5-7B-Instruct", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"],
    "qwen3_coder": ["Qwen3-Coder", "Qwen3.5-4B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"],
    "glm45": ["GLM-4.6", "GLM-4.7-Flash"],
    "mistral": [
        "mistralai-Mistral-Nemo-Instruct-2407",
        "Mistral-Small-3.2-24B-Instruct-2506",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
    "llama3_json": ["meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.2-3B-Instruct"],
    "deepseek_v31": ["deepseek-ai-DeepSeek-V3.1"],
    "deepseek_v3": ["deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"],
    "deepseek_v32": ["deepseek-ai-DeepSeek-V3.2"],
    "openai": ["openai-gpt-oss-120b"],
    "kimi_k2": ["moonshotai-Kimi-K2"],
    "minimax_m2": ["MiniMax-M2"],
    "seed_oss": ["ByteDance-Seed-OSS"],
    "gemma4": ["google-gemma-4-31B-it"],
    "lfm2": ["LFM2.5-8B-A1B"],
}


def assistant(calls, **more):
    listed = [
        {"id": f"call_{place:024}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for place, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed} | more


def results(count):
    return [
        {"role": "tool", "tool_call_id": f"call_{place:024}", "content": f"result {place}"} for place in range(count)
    ]


def written(model, message):
    """What the template has the model write for this message."""
    prompt = model.prompt([USER], tools=TOOLS)
    whole = model.prompt([USER, message], tools=TOOLS, add_generation_prompt=False)
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).removesuffix("<|im_end|>\n")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module", params=["special", "text"])
def model(request, family, tmp_path_factory):
    markers = family.markers if request.param == "special" else ()
    return Model(write_model(tmp_path_factory.mktemp("family"), family.template, markers))


def test_a_call_as_the_template_writes_it_parses_back(model, family):
    traits = model.inputs.processor.chat_template.traits
    calls, thought = CALLS[: 1 + traits.shows_several_calls], "Hm, so." if family.thought else ""
    text = "Looking." if family.text == "{{ m.content }}" else ""
    assert traits.family == family.parser
    got = model.read(written(model, assistant(calls, content=text, reasoning=thought)), tools=TOOLS)
    assert got == {"reasoning": thought, "text": text, "calls": calls, "finish": "tool_calls"}
    got = model.read(written(model, {"role": "assistant", "content": "Fine.", "reasoning": thought}), tools=TOOLS)
    assert got == {"reasoning": thought, "text": "Fine.", "calls": [], "finish": "stop"}


def test_a_parameters_name_may_hold_any_word(model):
    names = ["PASSWORD", "RAW_KEY"]
    strict = tool("log_in", {name: {"const": 1} for name in names}, required=names, additionalProperties=False)
    strict["function"]["strict"] = True
    calls = [("log_in", dict.fromkeys(names, 1))]
    assert model.read(written(model, assistant(calls)), tools=[strict])["calls"] == calls


def check_history(model):
    history = [
        {"role": "system", "content": "Be brief."},
        USER,
        assistant(CALLS, content="So.", reasoning="Hm."),
        *results(2),
    ]
    prompt = model.prompt(history, tools=[*TOOLS, tool("unused")])
    assert all(words in prompt for words in ("Be brief.", "unused", "result 0", "result 1", "07"))
    assert prompt.count("weather2") >= 2
    assert "thanks" in model.prompt([*history, {"role": "user", "content": "thanks"}], tools=TOOLS)


def test_tools_calls_and_results_all_reach_the_prompt(model):
    check_history(model)


def test_whatever_the_grammar_allows_is_read_as_valid_calls(model):
    rng, schemas = random.Random(0), {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    options, seen = {"tools": STRICT, "tool_choice": "required"}, set()
    for _ in range(12):
        tokens = model.wander(rng, **options)
        got = model.read(tokens, **options)
        assert (got["finish"], got["text"]) == ("tool_calls", ""), model.inputs.tokenizer.decode(tokens)
        for name, arguments in got["calls"]:
            jsonschema.validate(arguments, schemas[name])
            seen |= {name, *arguments}
    assert {"weather", "weather2", "days"} < seen


def test_the_grammar_allows_only_valid_calls(model, family):
    style = model.inputs.processor.chat_template.traits.variants[0]
    lead = "So.</think>\n" if family.opens else ""
    texts = {
        "one": style.write([("weather", {"city": "a b", "days": 1, "unit": "F"})]),
        "two": style.write([("weather", {"days": 1}), ("weather2", {})]),
        "prose": "hello there",
        "number": "12",
        "wrong type": style.write([("weather", {"days": "x"})]),
        "missing": style.write([("weather", {})]),
        "surplus": style.write([("weather2", {"days": 1})]),
        "unknown": style.write([("sub", {"days": 1})]),
    }
    if family.parser == "openai":
        texts |= {name: "<|channel|>final<|message|>" + texts[name] for name in ("prose", "number")}

    def allowed(**options):
        return {name for name, text in texts.items() if model.allows(lead + text, tools=STRICT, **options)}

    calls = {"one"} if style.single else {"one", "two"}
    assert allowed(tool_choice="required", parallel_tool_calls=False) == {"one"}
    assert allowed(tool_choice="required") == calls
    assert allowed() == calls | {"prose", "number"}
    assert allowed(sampling={"structured_outputs": {"regex": "[0-9]+"}}) == calls | {"number"}


@pytest.mark.parametrize(
    ("parser", "name"), [(key, name) for key, names in PUBLISHED_FAMILIES.items() for name in names]
)
@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="HALIMEDE_CHAT_TEMPLATES names no folder")
def test_a_published_template(tmp_path, parser, name):
    model = Model(write_model(tmp_path, (PUBLISHED / f"{name}.jinja").read_text()))
    traits = model.inputs.processor.chat_template.traits
    assert traits.family == parser
    check_history(model)

    calls = CALLS[: 1 + traits.shows_several_calls]
    for thinking in (True, False):  # the first in which the template writes the turn as it prompts for it
        options = {"tools": TOOLS, "enable_thinking": thinking}
        prompt = model.prompt([USER], **options)
        whole = model.prompt([USER, assistant(calls, reasoning="Hm, so.")], add_generation_prompt=False, **options)
        if whole.startswith(prompt):
            break
    reply = whole.removeprefix(prompt if whole.startswith(prompt) else prompt.rpartition("<think>")[0])
    ends = ("<|im_end|>", "<|eot_id|>", "<｜end▁of▁sentence｜>", "[e~[", "<seed:eos>", "<|tool_response>")
    for end in ends:
        reply = reply.partition(end)[0]
    got = model.read(reply, **options)
    assert got == {"reasoning": "Hm, so." * ("Hm, so." in reply), "text": "", "calls": calls, "finish": "tool_calls"}
