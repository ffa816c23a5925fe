"""Finds and reads a benchmark's questions: in plain files, in the datasets library's cache, or on the hub."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from halimede.config.snapshot import logged_progress
from halimede.config.text import ENCODING_FLAG, read_text, reading
from halimede.measure.datasets import Row, parse_rows, pick
from halimede.measure.evaluation.answers import read_number
from halimede.measure.evaluation.benchmarks import LETTERS, Benchmark, Question
from halimede.protocol.errors import LoadError

_PLAIN_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
_CHOICE_FIELDS = ("question", "a", "b", "c", "d", "answer")
_EVERY_SUBJECT = "all"  # MMLU's subset that holds all the others, with a subject column

Files = dict[str, list[Path]]  # by subject


class Source:
    """A benchmark's data. With neither folder it is the datasets library's usual cache, else the hub."""

    def __init__(
        self, bench: Benchmark, data_dir: Path | None = None, cache_dir: Path | None = None, encoding: str | None = None
    ) -> None:
        self._bench, self._encoding = bench, encoding
        if data_dir:
            self.folder = data_dir / bench.name if (data_dir / bench.name).is_dir() else data_dir
            self._files = self._plain_files
            expected = f"{bench.split}/SUBJECT_{bench.split}.csv" if bench.multiple_choice else f"{bench.split}.jsonl"
        else:
            name = bench.repository.replace("/", "___")
            self.folder, self._files, expected = (cache_dir or _usual_cache()) / name, self._cached_files, "Arrow files"
            if not cache_dir and not self._files(bench.split):
                self.folder, self._files, expected = _download(bench), self._hub_files, "Parquet files"
        if not self._files(bench.split):
            raise LoadError(f"{self.folder}: holds no {bench.name} questions; expected {expected}")

    def read(self, split: str, subjects: Sequence[str] | None = None) -> dict[str, list[Question]]:
        """The split's questions by subject: of every subject, or of those among `subjects` that it has."""
        files = self._files(split)
        found: dict[str, list[Question]] = {}
        for name, paths in files.items():
            if subjects is None or name in subjects:
                found |= {} if name == _EVERY_SUBJECT else self._read(name, paths)
        if _EVERY_SUBJECT in files and (subjects is None or set(subjects) - set(found)):
            found = self._read(_EVERY_SUBJECT, files[_EVERY_SUBJECT]) | found
        return {name: found[name] for name in (sorted(found) if subjects is None else subjects) if name in found}

    def _read(self, name: str, paths: list[Path]) -> dict[str, list[Question]]:
        found: dict[str, list[Question]] = {}
        fields = _CHOICE_FIELDS if self._bench.multiple_choice else ("question", "answer")
        for path in paths:
            with reading(path):
                if path.suffix in (".arrow", ".parquet"):
                    rows = _binary_rows(path)
                else:
                    rows = parse_rows(
                        path, read_text(path, self._encoding, ENCODING_FLAG), fields, self._bench.name == "mmlu"
                    )
                for row in rows:
                    subject = pick(row, ["subject"])["subject"] if name == _EVERY_SUBJECT else name
                    questions = found.setdefault(subject, [])
                    read = _choice_question if self._bench.multiple_choice else _word_problem
                    questions.append(Question(subject, len(questions) + 1, *read(row)))
                if not found:
                    raise ValueError("holds no questions")
        return found

    def _plain_files(self, split: str) -> Files:
        files: Files = {}
        for path in sorted(self.folder.glob(f"{split}/*" if self._bench.multiple_choice else "*")):
            stem = path.stem.lower()
            if path.suffix.lower() not in _PLAIN_SUFFIXES or stem.startswith((".", "~$")):  # an editor's own files
                continue
            if self._bench.multiple_choice or stem == split:
                subject = stem.removesuffix(f"_{split}") if self._bench.multiple_choice else "main"
                if subject in files:
                    raise LoadError(f"{path}: {files[subject][0].name} is there too; keep one of them")
                files[subject] = [path]
        return files

    def _cached_files(self, split: str) -> Files:
        """The cache keeps SUBJECT/VERSION/HASH/NAME-SPLIT.arrow, and a subject's newest version counts."""
        files: Files = {}
        for subject in self._subsets():
            paths = [path for path in subject.rglob("*.arrow") if re.search(rf"-{split}(-\d+-of-\d+)?$", path.stem)]
            if paths:
                newest = max(paths, key=os.path.getmtime).parent
                files[subject.name] = sorted(path for path in paths if path.parent == newest)
        return files

    def _hub_files(self, split: str) -> Files:
        return {each.name: paths for each in self._subsets() if (paths := sorted(each.glob(f"{split}-*.parquet")))}

    def _subsets(self) -> list[Path]:
        return sorted(self.folder.glob("*" if self._bench.multiple_choice else "main"))


def _usual_cache() -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets")).expanduser()


def _download(bench: Benchmark) -> Path:
    from huggingface_hub import snapshot_download

    subset = {"mmlu": _EVERY_SUBJECT, "gsm8k": "main"}.get(bench.name, "*")
    patterns = [f"{subset}/{split}-*.parquet" for split in (bench.split, bench.example_split)]
    try:
        progress = logged_progress(f"Downloading {bench.repository}")
        return Path(
            snapshot_download(bench.repository, repo_type="dataset", allow_patterns=patterns, tqdm_class=progress)
        )
    except Exception as error:  # the hub's client raises many unrelated types
        cause = " ".join(str(error).split())[:300]
        raise LoadError(
            f"the hub did not supply {bench.repository}; give --data-dir or --cache-dir ({cause})"
        ) from None


def _binary_rows(path: Path) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError(f"needs pyarrow, and version 21 of it beside numpy 1 ({error})") from None

    table = pyarrow.parquet.read_table(path) if path.suffix == ".parquet" else pyarrow.ipc.open_stream(path).read_all()
    for number, record in enumerate(table.to_pylist(), 1):
        yield number, [(name, str(value) if isinstance(value, int) else value) for name, value in record.items()]


def _choice_question(row: Row) -> tuple[str, tuple[str, ...], str]:
    """Choices keep their spaces, as in lm-evaluation-harness. The hub's MMLU lists them, and counts answers from 0."""
    line, pairs = row
    listed = next((value for name, value in pairs if name.strip().lower() == "choices"), None)
    if listed is not None:
        if not isinstance(listed, list) or len(listed) != len(LETTERS):
            raise ValueError(f'line {line}: "choices" must be a list of four texts')
        pairs = [*pairs, *zip(LETTERS, listed, strict=True)]
    text, *choices, given = pick((line, pairs), _CHOICE_FIELDS).values()
    answer = unicodedata.normalize("NFKC", given).strip().upper()
    if listed is not None and answer in ("0", "1", "2", "3"):
        answer = LETTERS[int(answer)]
    if answer not in tuple(LETTERS):
        raise ValueError(f'line {line}: "answer" must be A, B, C or D (got {given!r:.40})')
    return text.strip(), tuple(choices), answer


def _word_problem(row: Row) -> tuple[str, tuple[str, ...], str]:
    text, answer = (value.strip() for value in pick(row, ("question", "answer")).values())
    result = answer.rpartition("####")[2].strip()
    if not re.fullmatch(r"-?\$?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?", result) or read_number(answer) != read_number(result):
        raise ValueError(f'line {row[0]}: "answer" must be a number, or end with "#### NUMBER" (got {result!r:.40})')
    return text, (), answer
