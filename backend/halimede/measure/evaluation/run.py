"""Asks the questions, keeps each answer as it comes, and counts."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from prettytable import PrettyTable
from tqdm import tqdm

from halimede.config.text import reading
from halimede.measure.endpoints.base import GREEDY, Endpoint
from halimede.measure.evaluation.answers import read_letter, read_number
from halimede.measure.evaluation.benchmarks import LETTERS, Benchmark, Question
from halimede.measure.evaluation.questions import Source
from halimede.measure.load import ask_all
from halimede.measure.report import printable
from halimede.protocol.errors import ErrorKind, LoadError, RequestError

COLUMNS = ("subject", "correct", "total", "accuracy", "stderr")
_VERSION = 1
_GIVE_UP_AFTER = 50  # requests in a row that found the server gone


@dataclass(frozen=True)
class Method:
    mode: str  # likelihood or generate
    max_new_tokens: int
    chat: bool


@dataclass(frozen=True)
class Answer:
    subject: str
    number: int
    prompt_sha256: str
    expected: str | None
    answer: str | None = None  # None: the reply names none, which is wrong
    reply: str | None = None
    error: str | None = None  # the request failed, which is neither right nor wrong


Task = tuple[Question, str]  # and its prompt


def make_tasks(
    bench: Benchmark, source: Source, subjects: Sequence[str] | None, limit: int | None, shots: int
) -> list[Task]:
    """The first `limit` questions of each subject, each after the first `shots` examples."""
    questions = source.read(bench.split, subjects)
    if missing := [name for name in subjects or () if name not in questions]:
        raise LoadError(f"--subject: {source.folder} has no {missing[0]}; it has {', '.join(source.read(bench.split))}")
    examples = source.read(bench.example_split, list(questions)) if shots else {}
    tasks = []
    for subject, asked in questions.items():
        # Without GSM8K's training set, the examples are the last of the other test questions.
        pool = examples.get(subject, [] if bench.multiple_choice else asked[::-1])[: shots + 1]
        for question in asked[:limit]:
            chosen = [example for example in pool if example is not question][:shots]
            if len(chosen) < shots:
                raise LoadError(
                    f"--num-fewshot: {subject} has only {len(chosen)} examples ({bench.example_split} split)"
                )
            tasks.append((question, bench.prompt(question, chosen)))
    return tasks


class Evaluation:
    """`answers` holds what has ended, also after an interruption."""

    def __init__(self, bench: Benchmark, tasks: Sequence[Task], method: Method) -> None:
        self.answers: list[Answer] = []
        self._bench, self._tasks, self._method = bench, tasks, method

    def run(self, endpoint: Endpoint, concurrency: int, log: Path | None = None, resume: bool = False) -> None:
        """`log` gets a line for each answer. With `resume`, the answers that it already has are not asked for again."""
        header = {"version": _VERSION, "bench": self._bench.name, **asdict(self._method), **_identity(endpoint)}
        earlier = _read_log(log, header) if log and resume and log.exists() else {}
        todo = []
        for task in self._tasks:
            blank = self._blank(task)
            if known := earlier.get((blank.subject, blank.number, blank.prompt_sha256, blank.expected)):
                self.answers.append(known)
            else:
                todo.append(task)

        with ExitStack() as stack:
            file = log and stack.enter_context(log.open("a" if earlier else "w", buffering=1, encoding="utf-8"))
            if file:
                print("" if earlier else json.dumps(header), file=file)  # a killed run may have left half a line
            bar = stack.enter_context(tqdm(total=len(self._tasks), initial=len(self.answers), unit="question"))
            results = stack.enter_context(
                closing(ask_all(lambda task: self._ask(endpoint, task[1]), todo, concurrency))
            )
            gone = 0
            for index, result in results:
                outcome = {"error": str(result)} if isinstance(result, RequestError) else result
                self.answers.append(answer := Answer(**asdict(self._blank(todo[index])) | outcome))
                if file:
                    print(json.dumps(asdict(answer), ensure_ascii=False), file=file)
                bar.update()
                gone = gone + 1 if isinstance(result, RequestError) and result.kind is ErrorKind.UNAVAILABLE else 0
                if gone >= _GIVE_UP_AFTER + concurrency:
                    break

    def scores(self) -> pd.DataFrame:
        """A row for each subject, then `overall`, in which every question weighs the same.

        The standard error is the sample's, as in lm-evaluation-harness.
        """
        subjects = list(dict.fromkeys(question.subject for question, _ in self._tasks))
        answered = [each for each in self.answers if each.error is None]
        marks = pd.Series([each.answer == each.expected for each in answered], dtype=float)
        figures = ["sum", "count", "mean", "sem"]
        by_subject = marks.groupby([each.subject for each in answered]).agg(figures).reindex(subjects)
        scores = pd.concat([by_subject, marks.agg(figures).to_frame("overall").T]).reset_index()
        counts = dict.fromkeys(("correct", "total"), 0)
        return scores.set_axis(COLUMNS, axis=1).fillna(counts).astype(dict.fromkeys(counts, int))

    def table(self) -> PrettyTable:
        table = PrettyTable(COLUMNS, align="r")
        table.align["subject"] = "l"
        for subject, correct, total, *shares in self.scores().itertuples(index=False):
            table.add_row([printable(subject), correct, total, *("" if pd.isna(x) else f"{x:.4f}" for x in shares)])
        return table

    def write_csv(self, path: Path) -> None:
        scores = self.scores()
        # A spreadsheet would run a name that starts like a formula.
        scores["subject"] = scores["subject"].str.replace(r"^(?=[-=+@\s])", "'", regex=True)
        scores.to_csv(path, index=False, float_format="%.4f", lineterminator="\n")

    def problems(self) -> list[str]:
        """Why the table leaves questions out."""
        errors = Counter(each.error for each in self.answers if each.error is not None)
        lines = [f"{count} failed: {printable(error)}" for error, count in errors.most_common(10)]
        if errors:
            lines.append(f"{errors.total()} of {len(self._tasks)} requests failed, and are not counted in the table")
        if left := len(self._tasks) - len(self.answers):
            lines.append(f"the run stopped early: {left} of {len(self._tasks)} questions have no result")
        return lines

    def _blank(self, task: Task) -> Answer:
        question, prompt = task
        expected = question.answer if self._bench.multiple_choice else read_number(question.answer)
        return Answer(question.subject, question.number, hashlib.sha256(prompt.encode()).hexdigest(), expected)

    def _ask(self, endpoint: Endpoint, prompt: str) -> dict[str, Any]:
        bench, method = self._bench, self._method
        if method.mode == "likelihood":
            return {"answer": LETTERS[endpoint.choose(prompt, [f" {letter}" for letter in LETTERS])]}
        stop = {"stop": list(bench.stop)} if bench.stop and not method.chat else {}
        reply = endpoint.generate(prompt, method.chat, **GREEDY, max_tokens=method.max_new_tokens, **stop).text
        if not bench.multiple_choice:
            return {"answer": read_number(reply), "reply": reply}
        # After a blank line, a model that continues the prompt makes up the next question.
        own_part = reply if method.chat else reply.rpartition("</think>")[2].strip().partition("\n\n")[0]
        return {"answer": read_letter(own_part), "reply": reply}


def _identity(endpoint: Endpoint) -> dict[str, Any]:
    settings = endpoint.description["settings"] if endpoint.description else {}
    return {"model": endpoint.model} | {
        name: settings.get(name) for name in ("dtype", "quantization", "kv_cache_dtype")
    }


def _read_log(path: Path, header: dict[str, Any]) -> dict[tuple[Any, ...], Answer]:
    with reading(path):
        first, *lines = path.read_bytes().splitlines() or [json.dumps(header).encode()]
        found = json.loads(first)
        for name, value in header.items():
            if (was := found.get(name) if isinstance(found, dict) else None) != value:
                raise ValueError(f"line 1: cannot be resumed, because its {name} is {was!r:.80} and not {value!r}")
    answers = {}
    for line in lines:
        try:
            each = Answer(**json.loads(line))
        except (ValueError, TypeError):  # a line that a killed run cut short; its question is asked again
            continue
        if each.error is None:
            answers[each.subject, each.number, each.prompt_sha256, each.expected] = each
    return answers
