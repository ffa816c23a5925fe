"""Real SDKs finish a loop of call, result and answer, through the real Triton server and SmolLM2-1.7B."""

import json

import anthropic
import openai
import pytest

from tests.servers import halimede_serve

pytestmark = pytest.mark.long

QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ABOUT = {"name": "get_weather", "description": "The current weather in a city."}
RESULT = "Sunny, 23 degrees"


@pytest.fixture(scope="module")
def server():
    with halimede_serve(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct", "--max-model-len", "2048", "--temperature", "0"
    ) as running:
        yield running


def check_answer(text):
    assert "23" in text and "<" not in text, text


def test_openais_responses_stream(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    asked = {"model": "m", "tools": [{"type": "function", "parameters": PARAMETERS, **ABOUT}]}
    with client.responses.stream(input=QUESTION, tool_choice="required", **asked) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    with client.responses.stream(input=[*QUESTION, call, result], **asked) as stream:
        check_answer(stream.get_final_response().output_text)


def test_anthropics_messages_stream(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    asked = {"model": "m", "max_tokens": 200, "tools": [{"input_schema": PARAMETERS, **ABOUT}]}
    with client.messages.stream(messages=QUESTION, tool_choice={"type": "any"}, **asked) as stream:
        (call,) = stream.get_final_message().content
    assert call.input == {"city": "Oslo"}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    with client.messages.stream(messages=turns, **asked) as stream:
        check_answer(stream.get_final_text())


def test_openai_agents(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # it would post its traces to OpenAI
    import agents

    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """The current weather in a city."""
        asked.append(city)
        return RESULT

    plain = agents.Agent(name="Helper", instructions="Answer in one sentence.")
    assert "Paris" in agents.Runner.run_sync(plain, "What is the capital of France?").final_output
    agent = agents.Agent(
        name="Helper", tools=[get_weather], model_settings=agents.ModelSettings(tool_choice="required")
    )
    check_answer(agents.Runner.run_sync(agent, QUESTION[0]["content"]).final_output)
    assert asked == ["Oslo"]


@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("hosted_vllm", "/v1"), ("anthropic", "")])
def test_litellm_knows_an_overlong_prompt(server, monkeypatch, provider, path):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # it would fetch these two from GitHub
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    import litellm

    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(
            f"{provider}/m", [{"role": "user", "content": "word " * 3000}], api_base=server.url + path, api_key="none"
        )
