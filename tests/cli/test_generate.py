import io

import pytest

from halimede import LLM, SamplingParams, cli
from halimede.cli.terminal import show

SEEDED = SamplingParams(seed=1, max_tokens=6)


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model) as llm:
        yield llm


@pytest.fixture
def run(tiny_model, capsys, monkeypatch):
    def run(command, *flags, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        status = cli.main([command, str(tiny_model), "--seed", "1", "--max-new-tokens", "6", *flags])
        return status, *capsys.readouterr()

    return run


def test_generate_prints_the_answer_alone(run, llm):
    assert run("generate", "--prompt", "hi")[:2] == (0, llm.chat([user("hi")], SEEDED)[0].outputs[0].text + "\n")
    copies = llm.generate("hi", SEEDED.model_copy(update={"n": 2}))[0].outputs
    status, out, err = run("generate", "--prompt", "-", "--no-chat", "--batch-size", "2", typed="hi")
    assert (status, out) == (0, f"[0] {copies[0].text}\n[1] {copies[1].text}\n") and "12 tokens" in err
    assert run("generate", "--batch-size", "0")[0] == 1


def test_chat_keeps_the_conversation_until_it_is_cleared(run, llm):
    system = {"role": "system", "content": "Be brief."}
    first = llm.chat([system, user("hi")], SEEDED)[0].outputs[0].text
    history = [system, user("hi"), {"role": "assistant", "content": first}, user("more")]
    second = llm.chat(history, SEEDED)[0].outputs[0].text
    typed = f"hi\n{'long ' * 900}\nmore\n/clear\nhi\n/exit\nunread\n"
    status, out, err = run("chat", "--system-prompt", "Be brief.", typed=typed)
    assert (status, out) == (1, f"{first}\n{second}\n{first}\n") and "the limit is 1023" in err


def test_a_model_cannot_drive_the_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    show("a\x1b[2J\r\tb\n")
    assert capsys.readouterr().out == "a\\x1b[2J\\x0d\tb\n"
