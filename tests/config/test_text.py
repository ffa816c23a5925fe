"""Files in the code pages of their users' machines. The texts are model-written."""

import csv
from pathlib import Path

import pytest
from loguru import logger

from halimede import LoadError, cli
from halimede.config.engine import EngineConfig
from halimede.config.repository import read_model
from halimede.measure.datasets import read_records
from halimede.measure.evaluation.benchmarks import BENCHMARKS
from halimede.measure.evaluation.questions import Source

CEVAL = Path(__file__).parents[3] / "shared/data/ceval"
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
def test_the_encoding_is_found_and_named(tmp_path, encoding, text):
    lines = []
    sink = logger.add(lines.append)
    try:
        assert question_in(tmp_path, (f'{{"question": "{text}"}}', encoding)) == text
    finally:
        logger.remove(sink)
    named = [encoding.replace("gbk", "gb18030") in line for line in lines]
    assert named == ([] if encoding.startswith("utf") else [True])


@pytest.mark.skipif(not CEVAL.exists(), reason="needs the shared data")
def test_every_real_chinese_cell_opens_alone_as_gbk(tmp_path):
    rows = [row for path in CEVAL.glob("*/*.csv") for row in csv.reader(path.read_text().splitlines())]
    cells = {cell.strip() for row in rows for cell in row if len(cell) > 1 and not {*'"\\\t'} & {*cell}}
    cells = [cell for cell in cells if not cell.isascii() and cell.encode("gbk", "ignore").decode("gbk") == cell]
    assert len(cells) > 100 and [cell for cell in cells if question_in(tmp_path, cell.encode("gbk")) != cell] == []


def test_a_given_encoding_settles_it(tmp_path):
    assert question_in(tmp_path, "질문".encode("cp949"), "cp949") == "질문"
    with pytest.raises(LoadError, match=r"a\.jsonl: line 1: is not utf-8"):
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
