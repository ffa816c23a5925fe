"""The fixtures here are model-written."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from halimede.measure.evaluation.benchmarks import BENCHMARKS, Question
from halimede.measure.evaluation.questions import Source
from halimede.measure.evaluation.run import make_tasks
from halimede.protocol.errors import LoadError

SHARED = Path(__file__).parents[4] / "shared" / "data"
MMLU, CEVAL, GSM8K = BENCHMARKS.values()
QUESTIONS = [
    Question("law", 1, "[1] 哪一个是水果, or not;\nsay?", ("苹果", "None", "1", "石头 "), "A"),
    Question("law", 2, "2 + 2 =", ("3", "5", "4", "22"), "C"),
]
ROWS = '"[1] 哪一个是水果, or not;\nsay?",苹果,None,1,石头 ,A\n2 + 2 =,3,5,4,22,C\n'
HEADER = "question,A,B,C,D,answer\n"
RECORDS = [{"question": q.text, **dict(zip("ABCD", q.choices, strict=True)), "answer": q.answer} for q in QUESTIONS]
LISTED = [
    {"question": q.text, "subject": "law", "choices": q.choices, "answer": "ABCD".index(q.answer)} for q in QUESTIONS
]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())


def write_arrow(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.Table.from_pylist(records)
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        ("csv", ROWS),
        ("csv", HEADER.upper() + ROWS.replace(",C\n", ",c\n")),
        ("csv", "\ufeff" + ROWS.replace("\n", "\r\n")),
        ("csv", "\n" + ROWS.replace(",A\n", ",A\n\n,,,,,\n")),
        ("csv", ROWS.replace(",", ";").replace("; or", ", or")),
        ("tsv", ROWS.replace(",", "\t").replace("\t or", ", or").encode("utf-16")),
        ("jsonl", "\n\n".join(map(json.dumps, RECORDS))),
        ("json", json.dumps(LISTED, indent=2)),
    ],
)
def test_files_as_people_save_them(tmp_path, suffix, data):
    write(tmp_path / f"mmlu/test/law_test.{suffix}", data)
    assert Source(MMLU, tmp_path).read("test") == {"law": QUESTIONS}


def test_a_legacy_encoding_is_named(tmp_path):
    write(tmp_path / "mmlu/test/law_test.csv", ROWS.encode("gbk"))
    assert Source(MMLU, tmp_path, encoding="gbk").read("test") == {"law": QUESTIONS}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (ROWS.replace(",C\n", ",AB\n"), 'line 3: "answer" must be A, B, C or D'),
        (ROWS.replace(",C\n", ",2\n"), 'line 3: "answer" must be A, B, C or D'),
        (ROWS.replace(",22,C", ",C"), 'line 3: "answer" is missing'),
        (ROWS.replace("2 + 2", "2, and 2"), "line 3: has more cells"),
        (ROWS + '"open,1,2,3,4,A\n', "line 4: not a valid table row"),
        ("\n", "holds no questions"),
    ],
)
def test_errors_name_file_line_and_cause(tmp_path, data, cause):
    write(tmp_path / "mmlu/test/law_test.csv", data)
    with pytest.raises(LoadError, match=rf"law_test\.csv: {cause}"):
        Source(MMLU, tmp_path).read("test")


def test_the_datasets_cache(tmp_path):
    write_arrow(tmp_path / "cais___mmlu/all/0.0.0/1f/mmlu-test.arrow", LISTED)
    write_arrow(tmp_path / "cais___mmlu/art/0.0.0/1f/mmlu-test.arrow", LISTED[:1])
    write_arrow(tmp_path / "ceval___ceval-exam/law/0.0.0/2e/ceval-exam-val.arrow", RECORDS)
    write_arrow(tmp_path / "ceval___ceval-exam/law/0.0.0/2e/ceval-exam-test.arrow", [RECORDS[0] | {"answer": ""}])
    assert list(Source(MMLU, cache_dir=tmp_path).read("test")) == ["art", "law"]
    assert Source(MMLU, cache_dir=tmp_path).read("test", ["law"]) == {"law": QUESTIONS}
    assert Source(CEVAL, cache_dir=tmp_path).read("val") == {"law": QUESTIONS}
    with pytest.raises(LoadError, match="openai___gsm8k: holds no gsm8k questions"):
        Source(GSM8K, cache_dir=tmp_path)


def test_the_hub_is_asked_when_there_is_no_local_data(tmp_path, monkeypatch):
    def download(repository, repo_type, allow_patterns, tqdm_class):
        assert (repository, repo_type) == ("cais/mmlu", "dataset") and "all/test-*.parquet" in allow_patterns
        (tmp_path / "all").mkdir()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(LISTED), tmp_path / "all/test-00000-of-00001.parquet")
        return tmp_path

    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert Source(MMLU).read("test") == {"law": QUESTIONS}


def test_prompts(tmp_path):
    for bench in (MMLU, CEVAL):
        write(tmp_path / bench.name / bench.split / "law.csv", HEADER + "Sum?,3,5,4,22,C\n")
        write(tmp_path / bench.name / "dev/law_dev.csv", HEADER + " One? ,1,2,3,4,A\nTwo?,1,2,3,4,B\n")
    write(
        tmp_path / "gsm8k/test.jsonl", '{"question": "P", "answer": "#### 1"}{"question": "Q", "answer": "x\\n#### 2"}'
    )

    def prompts(bench, shots=1, subjects=None):
        return [prompt for _, prompt in make_tasks(bench, Source(bench, tmp_path), subjects, None, shots)]

    body = "One?\nA. 1\nB. 2\nC. 3\nD. 4\n{0} A\n\nSum?\nA. 3\nB. 5\nC. 4\nD. 22\n{0}"
    english = "The following are multiple choice questions (with answers) about law.\n\n"
    assert prompts(MMLU) == [english + body.format("Answer:")]
    assert prompts(CEVAL) == ["以下是中国关于法学的单项选择题，请选出其中的正确答案。\n\n" + body.format("答案：")]
    assert prompts(GSM8K) == [
        "Question: Q\nAnswer: x\n#### 2\n\nQuestion: P\nAnswer:",
        "Question: P\nAnswer: #### 1\n\nQuestion: Q\nAnswer:",
    ]
    with pytest.raises(LoadError, match="law has only 2 examples"):
        prompts(MMLU, 3)
    with pytest.raises(LoadError, match="has no art; it has law"):
        prompts(MMLU, subjects=["art"])


@pytest.mark.skipif(not SHARED.is_dir(), reason="the published datasets are not beside the checkout")
def test_the_published_files():
    counts = [len(make_tasks(bench, Source(bench, SHARED), None, None, 5)) for bench in (MMLU, CEVAL, GSM8K)]
    assert counts == [819, 98, 1319]
