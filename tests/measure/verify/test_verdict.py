"""Faults that a working engine cannot be made to have, played by a model whose next token is always the last plus 1."""

import json
from html.parser import HTMLParser
from itertools import pairwise

import pytest

from halimede.measure.endpoints.base import LOWEST_LOGPROB, Completion, Endpoint, Score
from halimede.measure.verify import prompts, report
from halimede.measure.verify.probe import Probe
from halimede.measure.verify.recording import Plan, System, load_recording
from halimede.measure.verify.verdict import compare
from halimede.protocol.errors import ErrorKind, LoadError, RequestError

MARKUP = '</td><script>alert(1)</script><img src=x onerror="alert(2)">&amp;{{ 7 * 7 }}'


class Counter(Endpoint):
    model = MARKUP

    def __init__(self, margin=3.0, shift=0.0, strays=(), start=(), fails=None, decode_shift=0.0, cut=None):
        self.margin, self.shift, self.start, self.fails = margin, shift, list(start), fails
        self.strays, self.decode_shift, self.cut = strays, decode_shift, cut
        self.seen = []

    def tokenize(self, text, chat=False):
        if text == self.fails:
            raise RequestError(ErrorKind.OVERLOADED, MARKUP)
        return self.start + list(text.encode())

    def generate(self, prompt, chat=False, **sampling):
        """In `strays`, 0 is a prompt's first greedy reply and 1 its second: the third token is then the runner-up."""
        strays = "logprobs" in sampling and self.seen.count(prompt) in self.strays
        self.seen += [prompt] * ("logprobs" in sampling)
        tokens = prompt[-1:]
        for position in range(self.cut or sampling["max_tokens"]):
            tokens.append(tokens[-1] + 1 + (strays and position == 2))
        return Completion(MARKUP + str(tokens), len(tokens) - 1, self.score(tokens, shift=self.decode_shift))

    def score(self, tokens, top=0, shift=0.0):
        scores = []
        for last, token in pairwise(tokens):
            best = -0.5 + self.shift + shift
            likeliest = {last + 1: max(best, LOWEST_LOGPROB), last + 2: max(best - self.margin, LOWEST_LOGPROB)}
            scores.append(Score(token, likeliest.get(token, max(best - 9, LOWEST_LOGPROB)), likeliest))
        return scores


def record(endpoint, reference=None, precision="float16"):
    plan = reference.plan if reference else Plan(prompts=["abc", "bcd", MARKUP], max_tokens=6, concurrency=2)
    probe = Probe(endpoint, System(source=MARKUP, model=MARKUP, precision=precision), plan, reference)
    probe.run()
    return probe.recording


def judge(precision="float16", margin=3.0, **faults):
    reference = record(Counter(margin))
    result = compare(record(Counter(margin, **faults), reference, precision), reference)
    return result, [check["name"] for check in result["checks"] if check["passed"] is False]


@pytest.mark.parametrize(
    ("faults", "failed"),
    [
        ({}, []),
        ({"shift": -0.05}, ["mean_error", "decode_error"]),
        ({"shift": -0.05, "precision": "bfloat16"}, []),
        ({"start": [1]}, ["tokenization"]),
        ({"decode_shift": -0.2}, ["decode_error"]),
        ({"strays": [0, 1]}, ["divergence_gap"]),
        ({"strays": [0, 1], "margin": 0.01}, []),
        ({"strays": [1]}, ["load_gap"]),
        ({"strays": [1], "margin": 0.01}, []),
        ({"cut": 2}, ["divergence_gap"]),
    ],
)
def test_each_fault_fails_its_own_check(faults, failed):
    result, names = judge(**faults)
    assert (names, result["verdict"]) == (failed, "fail" if failed else "pass")


def test_a_near_tie_is_reported():
    summary = judge(strays=[0], margin=0.01)[0]["summary"]
    assert (summary["first_divergence"], summary["identical_replies"], summary["identical_under_load"]) == (2, 0, 0)


def test_two_sides_that_overflow_do_not_agree():
    reference = record(Counter(shift=-1e9))
    assert compare(record(Counter(shift=-1e9), reference), reference)["verdict"] == "fail"


def test_a_failed_request_is_neither_a_pass_nor_a_difference():
    result, failed = judge(fails="bcd")
    assert (result["verdict"], failed, result["summary"]["replies"]) == ("incomplete", [], 2)
    assert result["problems"] == [f"system under test, prompt 2: tokenizing: overloaded: {MARKUP}"]


def test_an_interrupted_side_keeps_what_it_finished():
    reference = record(Counter())
    partial = record(Counter(), reference).model_copy(update={"finished": False})
    partial.cases[2].scores = []
    result = compare(partial, reference)
    assert (result["verdict"], result["summary"]["scored_tokens"]) == ("incomplete", 16)


def test_recordings_are_checked(tmp_path):
    recording, path = record(Counter()), tmp_path / "ref.json"
    recording.save(path)
    assert load_recording(path) == recording
    text = path.read_text()
    for damaged, cause in [
        (text[:-50], "line 1: not valid JSON"),
        (json.dumps(json.loads(text) | {"version": 2}), "has version 2, and this release reads version 1"),
        (json.dumps(judge()[0]), "is not a recording"),
        (text.replace('"prompt_tokens":[97,98', '"prompt_tokens":[97,7'), "cases.0.scores"),
        (text.replace('"prompts":["abc",', '"prompts":['), "cases: there must be one for each prompt"),
    ]:
        path.write_text(damaged)
        with pytest.raises(LoadError, match=rf"ref\.json: {cause}"):
            load_recording(path)


def test_the_report_shows_markup_as_text_and_loads_nothing(tmp_path):
    report.write_html(judge(fails="bcd", strays=[1])[0], tmp_path / "report.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "link", "a", "iframe"} & {name for name, _ in tags}
    assert [dict(values)["src"][:22] for name, values in tags if name == "img"] == ["data:image/png;base64,"]
    assert sum(text.startswith(MARKUP + "[") for text in texts) >= 8


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "你好\r\n\r\nb, c\r\n"),
        ("a.csv", "id;Prompt\n1;你好\n2;b, c\n"),
        ("a.json", '[{"question": "你好"}, {"question": "b, c"}]'),
    ],
)
def test_users_prompts(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("gbk"))
    assert prompts.read_prompts(tmp_path / name, "gbk") == ["你好", "b, c"]
