import json
import re
from pathlib import Path

import httpx
import pytest

from halimede.measure import datasets
from halimede.measure.datasets import find_dataset, read_prompts, read_records
from halimede.protocol.errors import LoadError

ROOT = Path(__file__).parents[2]
FIELDS = ["question", "answer"]
RECORDS = [
    {"question": '小明有三个苹果; 他说, "太少了"。\n还差几个？', "answer": "7"},
    {"question": "What is 2 + 2, roughly?", "answer": "4"},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TABLE = 'question{0}answer\n"小明有三个苹果; 他说, ""太少了""。\n还差几个？"{0}7\n"What is 2 + 2, roughly?"{0}4\n'

SAVED = {
    "plain.jsonl": LINES.encode(),
    "escaped.jsonl": "\n".join(map(json.dumps, RECORDS)).encode(),
    "notepad.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "gbk.jsonl": LINES.encode("gbk"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(keepends=True)),
    "case.jsonl": LINES.replace('"question"', '"Question"').replace('"7"', "7").encode(),
    "array.jsonl": json.dumps(RECORDS, indent=2).encode(),
    "spread.txt": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "commas.csv": TABLE.format(",").encode(),
    "pasted.csv": ("```csv\n" + TABLE.format(",") + "```\n").encode(),
    "tabs.tsv": TABLE.format("\t").encode("utf-16"),
    "excel.csv": ("My sums;\n;\n" + TABLE.format(";").replace("question", "QUESTION ") + ";\n")
    .replace("\n", "\r\n")
    .encode("gbk"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_records(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    encoding = "gbk" if name in ("gbk.jsonl", "excel.csv") else None
    assert read_records(tmp_path / name, FIELDS, encoding) == RECORDS


def test_a_nul_from_a_fixed_width_export_does_not_change_the_encoding(tmp_path):
    (tmp_path / "a.csv").write_bytes("question\nWhat?\0\nOù est le café?\n".encode())
    assert read_records(tmp_path / "a.csv", ["question"])[1] == {"question": "Où est le café?"}


def test_unicode_line_separators_stay_inside_their_record(tmp_path):
    (tmp_path / "a.csv").write_bytes("question\na\u2028b\x85c\n".encode())
    assert read_records(tmp_path / "a.csv", ["question"]) == [{"question": "a\u2028b\x85c"}]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"question": "a"}\n\n{"question": "b', "line 3: not valid JSON"),
        ("a.jsonl", b'{"question": "a"}\n{"prompt": "b"}', 'line 2: "question" is missing'),
        ("a.jsonl", b'{"question": "a", "Question": "b"}', 'line 1: "question" is given twice'),
        ("a.jsonl", b'{"question": " "}', 'line 1: "question" must be text'),
        ("a.jsonl", b'{"question": ["a"]}', 'line 1: "question" must be text'),
        ("a.jsonl", b'{"question": "\\ud83d"}', "line 1: .*surrogate"),
        (
            "a.jsonl",
            bytes(range(256)) * 3 + b"\x81",
            r"line \d+: the byte .* save the file as UTF-8, or name its encoding",
        ),
        ("a.json", b'[\n{"question": "a"},\n"b"]', "line 3: expected a JSON object"),
        ("a.json", b'[{"question": "a"},', "line 1: .*cut short"),
        ("a.jsonl", b"\n\n", "holds no records"),
        ("a.csv", b"prompt\na\n", "line 1: .*header has question"),
        ("a.csv", b'question,answer\n"a\nb",1\nc, d,2\n', "line 4: has more cells than the header"),
        ("a.csv", b'question,answer\n"a,1\nb,2\n', "line 2: not a valid table row"),
        ("a.xlsx", b"PK\x03\x04", "is a workbook"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LoadError, match=f"{name}: {cause}"):
        read_records(tmp_path / name, ["question"])


def test_the_bundled_sample_has_right_sums():
    records = read_records(ROOT / datasets.SAMPLE, FIELDS)
    assert len({record["question"] for record in records}) == 20
    for record in records:
        sums = re.findall(r"<<([-+*/()\d]+)=(\d+)>>", record["answer"])
        assert all(eval(expression) == int(value) for expression, value in sums)
        assert record["answer"].endswith(f"\n#### {sums[-1][1]}")


def test_real_gsm8k_reads_as_plain_json_does():
    path = ROOT / "../shared/data/gsm8k/test.jsonl"
    if not path.exists():
        pytest.skip("no shared data")
    expected = [json.loads(line)["question"].strip() for line in path.read_bytes().splitlines()]
    assert [record["question"] for record in read_records(path, ["question"])] == expected


def test_a_missing_gsm8k_is_downloaded_and_a_bad_download_is_not_kept(tmp_path, monkeypatch):
    source, wanted = tmp_path / "published", tmp_path / "GSM8K.jsonl"

    def publisher(request):
        return httpx.Response(200, content=source.read_bytes()) if source.exists() else httpx.Response(404)

    client = httpx.Client(transport=httpx.MockTransport(publisher))
    monkeypatch.setattr(httpx, "get", client.get)
    with pytest.raises(LoadError, match=datasets.SAMPLE):
        find_dataset(wanted)
    source.write_text("<html>Please sign in</html>")
    with pytest.raises(LoadError, match=datasets.SAMPLE):
        find_dataset(wanted)
    assert list(tmp_path.iterdir()) == [source]
    source.write_bytes(LINES.encode())
    assert read_records(find_dataset(wanted), FIELDS) == RECORDS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.jsonl", '{"prompt": "One?", "output_len": 3}\n{"Prompt": " Two? "}'),
        ("t.csv", "id;prompt\n1;One?\n2;Two?\n"),
        (
            "t.json",
            '[{"id": 1, "conversations": [{"from": "gpt", "value": "Hi"}, {"from": "human", "value": "One?"}]},\n'
            '{"conversations": []},'
            '{"messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "Two?"}]}]',
        ),
    ],
)
def test_traces_of_prompts_and_of_conversations(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path / name) == ["One?", "Two?"]
