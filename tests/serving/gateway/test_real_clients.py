"""Codex, Claude Code and two SDKs finish a tool loop, given only a base URL, a key and a model's name.

The model follows a script: it calls a tool, and answers once the tool's result is in its prompt. Each client has an
empty home, and its telemetry is off.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from halimede.processing.tokenizer import load_tokenizer
from tests.checkpoints import edit_json
from tests.processing.replies.families import FAMILIES, HERMES
from tests.processing.replies.model import write_model
from tests.serving.gateway.test_faults import scripted_gateway
from tests.serving.gateway.test_tool_kinds import call

pytestmark = [pytest.mark.long, pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")]

KEY, RESULT, ASIDE, ANSWER = "sk-test", "NEREID", "Hold on, Neptune.", "The tool has answered."
EFFORTS = (  # as Qwen3.8 has them
    "{% if enable_thinking and reasoning_effort | default('low') not in ('xhigh', 'medium', 'low') %}"
    "{{ raise_exception('Unexpected reasoning effort') }}{% endif %}"
)
CODEX = """model_provider = "local"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
[model_providers.local]
name = "local"
base_url = "{}/v1"
env_key = "OPENAI_API_KEY"
"""


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    folder = shutil.copytree(Path(__file__).with_name("clients"), tmp_path_factory.mktemp("node") / "clients")
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def gateway(tmp_path):
    folder = write_model(tmp_path / "model", EFFORTS + FAMILIES["qwen3"].template, HERMES, special=False)
    edit_json(folder / "config.json", max_position_embeddings=60000)
    with scripted_gateway(folder, [KEY], {"keep_alive_seconds": 0.05}) as gateway:
        submit, decode = gateway.engine.submit, load_tokenizer(folder).decode

        def follow(request, outbox):
            _, called, since = decode(request.prompt).rpartition(ASIDE)
            done = called and gateway.result in since
            text = ANSWER if done else f"<think>\nI call.\n</think>\n\n{ASIDE}{gateway.call}"
            gateway.model.script = gateway.encode(text)
            return submit(request, outbox)

        gateway.engine.submit, gateway.result = follow, RESULT
        yield gateway


def run(gateway, home, *command, **variables):
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OPENAI_BASE_URL": f"{gateway.url}/v1", "OPENAI_API_KEY": KEY}
    (work := home / "work").mkdir()
    pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run(command, cwd=work, env=env | variables, timeout=120, **pipes)


def codex(gateway, clients, home, model, prompt="Go."):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX.format(gateway.url))
    return run(gateway, home, clients / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "-m", model, prompt)


@pytest.mark.parametrize(
    ("model", "said", "result"),
    [
        ("m", call("goals__get_goal", {}), '"goal"'),
        ("m", call("exec_command", {"cmd": "echo nereid | tr a-z A-Z"}), "Wall time"),
        (
            "gpt-5.5",
            call("apply_patch", {"input": "*** Begin Patch\n*** Add File: a\n+b\n*** End Patch"}),
            "approval",
        ),
        ("gpt-5.5", call("tool_search", {"query": "goal"}), "goals__"),
    ],
    ids=["namespace", "function", "custom", "search"],
)
def test_codex(gateway, clients, tmp_path, model, said, result):
    """Its sandbox is read-only by default, so it reads the patch and then wants approval."""
    gateway.call, gateway.result = said, result
    done = codex(gateway, clients, tmp_path, model)
    assert done.returncode == 0 and done.stdout.strip() == ANSWER, done.stderr[-2000:]


def test_codex_knows_an_overflow(gateway, clients, tmp_path):
    gateway.call = ""
    assert "context window" in codex(gateway, clients, tmp_path, "m", "q7 " * 30000).stderr[-500:]


def test_claude_code(gateway, clients, tmp_path):
    (tmp_path / "moon").write_text(RESULT)
    gateway.call = call("Read", {"file_path": str(tmp_path / "moon")})
    variables = {"ANTHROPIC_BASE_URL": gateway.url, "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_MODEL": "m"}
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
    command = clients / "node_modules/.bin/claude", "-p", "Go.", "--add-dir", tmp_path
    done = run(gateway, tmp_path, *command, **variables, **quiet)
    assert done.returncode == 0 and done.stdout.strip() == ANSWER, done


@pytest.mark.parametrize("mode", ["whole", "stream"])
def test_vercels_ai_sdk(gateway, clients, tmp_path, mode):
    gateway.call = call("echo", {"text": RESULT.lower()})
    done = run(gateway, tmp_path, "node", clients / "loop.mjs", mode)
    assert done.returncode == 0 and done.stdout.strip() == ANSWER, done.stderr[-2000:]


@pytest.mark.parametrize("options", [{}, {"auto_previous_response_id": True}], ids=["whole", "stored"])
def test_openais_agents_sdk(gateway, monkeypatch, options):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents
    import openai

    @agents.function_tool
    def echo(text: str) -> str:
        return text.upper()

    gateway.call = call("echo", {"text": RESULT.lower()})
    model = agents.OpenAIResponsesModel("m", openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=KEY))
    agent = agents.Agent(name="Helper", model=model, tools=[echo])
    assert agents.Runner.run_sync(agent, "Go.", **options).final_output == ANSWER
