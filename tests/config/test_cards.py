import json
import os
from pathlib import Path

import pytest

from halimede import cli
from halimede.config.cards import Launch, find_card, profiles, read_card
from halimede.config.flags import engine_config
from halimede.protocol.errors import LoadError

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
PLATFORM = """\
# 测试平台的配置
framework: vllm
api: chat
lang: zh
temperature: 0.3
sut_config:
  values:
    gpu_num: 2
    env:
      - name: MAX_MODEL_LEN
        value: 512
    command:
      - /usr/bin/start.sh - /weights
      - --port - '81'
      - -tp 2
      - --chat-template
      - "{{ a - b }}"
ref_config:
  gpu_num: 1
  values:
    command: [vllm, serve, /weights, --dtype, half]
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def serve(*words):
    args = cli.parse(["serve", *map(str, words)])
    return args, engine_config(args)


@pytest.mark.parametrize(
    "data",
    [
        PLATFORM.encode(),
        PLATFORM.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        PLATFORM.encode("gbk"),
        PLATFORM.replace("lang: zh", "Lang: ZH").encode("utf-16"),
    ],
)
def test_the_platforms_yaml(tmp_path, data):
    (tmp_path / "card.yaml").write_bytes(data)
    card = find_card(str(tmp_path / "card.yaml"), "gbk" if data == PLATFORM.encode("gbk") else None)
    flags = ("--port", "81", "-tp", "2", "--chat-template", "{{ a - b }}")
    assert card.sut == Launch("/weights", flags, {"MAX_MODEL_LEN": "512"})
    assert card.ref == Launch("/weights", ("--dtype", "half"))
    assert (card.api, card.lang, card.sampling) == ("chat", "zh", {"temperature": 0.3})
    assert card.idle == ("framework", "sut_config.gpu_num", "ref_config.gpu_num")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PLATFORM.replace("0.3", "0,3"), "line 5: temperature: "),
        (PLATFORM.replace("lang: zh", "lang: fr"), "line 4: lang: must be one of en, zh"),
        (PLATFORM + "api: completion\n", "line 22: api: is given twice"),
        (PLATFORM.replace("  values:", "\tvalues:"), "line 7: not valid YAML"),
        (PLATFORM.replace("- '81'", "- '81"), "line 13: command: No closing quotation"),
        ("version: 2\n", "line 1: version: this release reads version 1"),
        ("version: 1\ntemprature: 1\nsut: {command: m}", "line 2: temprature: is not one of"),
        ("version: 1\nsut: {device: abacus, command: m}", "line 2: device: must be one of"),
        ("- a\n", "line 1: expected keys and values"),
        ("", "is empty"),
    ],
)
def test_errors_name_file_line_and_cause(tmp_path, text, cause):
    (tmp_path / "card.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(LoadError, match=rf"card\.yaml: {cause}"):
        read_card(tmp_path / "card.yaml")


def test_programs_are_dropped_from_a_command():
    for command in ("m", "vllm serve m", "a.sh m", "python -m halimede.cli serve m", "python3 -m a.b --model=m"):
        assert Launch.from_words(f"X=1 {command} -tp 2".split()) == Launch("m", ("-tp", "2"), {"X": "1"})


def test_serve_takes_a_cards_settings_and_typed_flags_win():
    args, config = serve("--card", "天垓150")
    assert (args.port, config.model, config.device, config.max_model_len) == (80, "/model", "iluvatar", 4096)
    assert (config.temperature, config.max_new_tokens, config.enforce_eager) == (0.7, 1024, True)
    args, config = serve("mine", "--port", 9, "--card", "iluvatar-BI150", "--device", "cpu", "--no-enforce-eager")
    assert (args.port, config.model, config.device, config.enforce_eager) == (9, "mine", "cpu", False)


@pytest.mark.parametrize("source", ["--card", "--config"])
def test_a_typed_list_replaces_that_of_a_file(tmp_path, source):
    texts = {
        "--card": "version: 1\nsut:\n  command: m --api_key old older --served-model-name a b --port 9",
        "--config": "model: m\napi_key: [old, older]\nserved-model-name: [a, b]\nport: 9",
    }
    (file := tmp_path / "saved.yaml").write_text(texts[source])
    args, config = serve(source, file)
    assert (args.api_key, list(config.served_model_aliases)) == (["old", "older"], ["b"])
    args, config = serve(source, file, "--api-key", "new", "--served-model-name", "c")
    assert (args.api_key, config.served_model_name, args.port) == (["new"], "c", 9)
    assert not config.served_model_aliases


def test_cards_lists_every_profile(capsys):
    assert cli.main(["cards"]) == 0
    listing = capsys.readouterr().out
    assert len(profiles()) == 11 and all(path.stem in listing for path in profiles())
    assert cli.main(["cards", "abacus"]) == 1
    assert "neither a file nor one of Biren_166m" in capsys.readouterr().err


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the platform's samples are not beside the checkout")
def test_profiles_mean_what_the_platforms_commands_do():
    def meaning(launch):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "environ", os.environ | launch.env)
            args, config = serve(launch.model, *launch.flags)
        return args.port, config.model_dump(exclude={"device"})

    assert read_card(SAMPLES / "card-config.yaml").sut.model == "/model"
    for facts in map(json.loads, (SAMPLES / "cards.jsonl").read_text(encoding="utf-8").splitlines()):
        card = find_card(facts["gpu"])
        assert card.device == facts["gpu"].partition("_")[0].lower()
        for name in ("label", "api", "lang", "max_tokens", "temperature", "top_p", "repetition_penalty"):
            assert getattr(card, name, card.sampling.get(name)) == facts.get(name)
        for side in ("sut", "ref"):
            theirs = Launch(env=facts[side].get("env", {})).overridden(Launch.from_words(facts[side]["command"]))
            assert meaning(getattr(card, side)) == meaning(theirs)
