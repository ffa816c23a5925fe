"""Files in the code pages of their users' machines. The texts are model-written."""

import pytest

from halimede import LoadError, cli
from halimede.cli.launch_line import launch_config
from halimede.config.engine import EngineConfig
from halimede.config.repository import read_model
from halimede.measure.datasets import read_records
from halimede.measure.evaluation.benchmarks import BENCHMARKS
from halimede.measure.evaluation.questions import Source

SAVED = {
    "gbk": ["你好", "沐曦", "你好，世界！", "蒙古部落", "等待令牌", "繁體中文的問題：臺灣最高的山是什麼？"],
    "cp949": ["안녕하세요", "오늘 날씨가 좋습니다", "사과 세 개와 배 두 개가 있습니다. 모두 몇 개입니까?"],
    "cp1252": ["Jo’s", "Größe und Gewicht für Müller", "¿Cuántos años tiene?", "It costs €5 – ½ price"],
    "big5": ["繁體中文的問題：臺灣最高的山是什麼？"],
    "cp932": ["日本の首都はどこですか？"],
    "utf-16-le": ["plain", "你好"],
}


def question_in(folder, data, *encoding):
    (folder / "a.jsonl").write_bytes(
        b'{"question": "%b"}' % data if isinstance(data, bytes) else data[0].encode(data[1])
    )
    return read_records(folder / "a.jsonl", ["question"], *encoding)[0]["question"]


@pytest.mark.parametrize(("encoding", "text"), [(name, text) for name, texts in SAVED.items() for text in texts])
def test_only_unicode_is_read_without_being_named(tmp_path, encoding, text):
    saved = f'{{"question": "{text}"}}', encoding
    assert question_in(tmp_path, saved, encoding) == text
    if encoding.startswith("utf"):
        assert question_in(tmp_path, saved) == text
    else:
        with pytest.raises(LoadError, match=r"a\.jsonl: line 1: the byte 0x.. is not utf-8.*--encoding"):
            question_in(tmp_path, saved)


@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\x92"), ("utf-8-sig", b"\x92"), ("utf-16", b"\0\xdc")])
def test_one_bad_byte_is_named_with_its_line_and_spoils_no_other_text(tmp_path, encoding, bad):
    (tmp_path / "a.jsonl").write_bytes(('{"question": "Résumé 上"}\n' * 2).encode(encoding) + bad + b"  ")
    with pytest.raises(LoadError, match="line 3: the byte"):
        read_records(tmp_path / "a.jsonl", ["question"])


def test_files_of_settings_take_an_encoding_too(tmp_path, capsys):
    (tmp_path / "flags.yaml").write_text("served-model-name: 沐曦\n", "gbk")
    (tmp_path / "chat.jinja").write_text("沐曦{{ messages }}", "gbk")
    words = ["serve", "m", "--config", str(tmp_path / "flags.yaml"), "--chat-template", str(tmp_path / "chat.jinja")]
    with pytest.raises(LoadError, match=r"flags\.yaml: line 1.*--encoding"):
        cli.parse(words)
    config = launch_config(cli.parse([*words, "--encoding", "gbk"]))
    assert (config.served_model_name, config.chat_template) == ("沐曦", "沐曦{{ messages }}")

    (tmp_path / "card.yaml").write_text("version: 1\nlabel: 沐曦\nsut: {command: [-tp, 1]}\n", "gbk")
    assert cli.main(["cards", str(tmp_path / "card.yaml"), "--encoding", "gbk"]) == 0
    assert "沐曦" in capsys.readouterr().out

    (tmp_path / "model.json").write_text('{"model": "沐曦"}', "gbk")
    with pytest.raises(LoadError, match=r"`encoding` in config\.pbtxt"):
        read_model(tmp_path, {})
    assert read_model(tmp_path, {"encoding": "gbk"}) == (EngineConfig(model="沐曦"), [])


def test_a_given_encoding_settles_it(tmp_path):
    assert question_in(tmp_path, "질문".encode("cp949"), "cp949") == "질문"
    with pytest.raises(LoadError, match=r"a\.jsonl: line 1: the byte 0xc1 is not utf-8"):
        question_in(tmp_path, "질문".encode("cp949"), "utf-8")


@pytest.mark.parametrize("command", ["eval", "verify", "bench"])
def test_commands_with_data_files_take_an_encoding(command, capsys):
    needed = ["--bench", "mmlu"] * (command == "eval")
    assert cli.parse([command, *needed, "--encoding", "cp949"]).encoding == "cp949"
    with pytest.raises(SystemExit):
        cli.parse([command, *needed, "--encoding", "klingon"])
    assert "is not a text encoding" in capsys.readouterr().err


def test_a_cell_may_hold_a_document(tmp_path):
    (tmp_path / "a.csv").write_text("question\n" + "word " * 100_000)
    assert len(read_records(tmp_path / "a.csv", ["question"])[0]["question"]) == 499_999


@pytest.mark.parametrize("title", ["Anatomy\n", "Anatomy,,,,,\n,,,,,\n", "Anatomy, exported 2026\n\n"])
def test_mmlu_may_have_a_title_and_no_header(tmp_path, title):
    (tmp_path / "test").mkdir()
    (tmp_path / "test/sums_test.csv").write_text(title + "2 + 2 =,3,5,4,22,C\n")
    (question,) = Source(BENCHMARKS["mmlu"], tmp_path).read("test")["sums"]
    assert (question.text, question.answer) == ("2 + 2 =", "C")
    (tmp_path / "test/sums_test.csv").write_text(title + "2 + 2 =,3,5,4,22,C\nA stray line\n")
    with pytest.raises(LoadError, match="is missing"):
        Source(BENCHMARKS["mmlu"], tmp_path).read("test")


@pytest.mark.parametrize("ids", ['"0"', '["0"]', '[["0"]]', "[0]", "0"])
def test_a_mindie_device_id_may_be_text_or_stand_alone(tmp_path, ids):
    (tmp_path / "mindie.json").write_text(f'{{"modelWeightPath": "m", "npuDeviceIds": {ids}}}')
    config, _ = read_model(tmp_path / "1", {"engine_config_path": "mindie.json"})
    assert config.device_ids == ((0,),)


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        (["serve", "m", "--max-modle-len", "4096"], "--max-model-len"),
        (["generate", "--promt=hi"], "--prompt"),
        (["sevre"], "serve"),
        (["eval", "--bench", "gsm8"], "gsm8k"),
    ],
)
def test_a_misspelt_flag_gets_a_suggestion(words, meant, capsys):
    with pytest.raises(SystemExit):
        cli.main(words)
    assert f"did you mean {meant}?" in capsys.readouterr().err


def test_a_misspelt_setting_gets_a_suggestion():
    with pytest.raises(LoadError, match=r"did you mean max_model_len\?"):
        EngineConfig(model="m", max_modle_len=5)
