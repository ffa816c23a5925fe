"""A draft model behind the real Triton server: what callers and operators see of it."""

import json
from contextlib import closing

import pytest

from halimede.cli import main
from halimede.measure.endpoints import TritonEndpoint
from halimede.measure.load import run_load
from halimede.measure.trace import LoadRequest
from tests.servers import fetch, halimede_serve

# One token over and over is always worth drafting, whatever this machine's timings are.
REPEATS = {"temperature": 0, "max_tokens": 60, "logit_bias": {500: 100}}


@pytest.fixture(scope="module")
def server(tiny_model):
    with halimede_serve(tiny_model, "--draft-model", tiny_model.name, cwd=tiny_model.parent) as server:
        complete(server, max_tokens=1)
        yield server


def complete(server, **fields):
    status, text = fetch(f"{server.url}/v1/completions", {"prompt": "the ferry leaves", **fields})
    assert status == 200, text
    return json.loads(text)


def test_the_usage_and_the_metrics_count_the_same_draft_tokens(server, tiny_server):
    def totals():
        names = "drafts", "drafted_tokens", "accepted_tokens"
        return [server.settled_metric(f"halimede_{name}_total") for name in names]

    before, reply, plain = totals(), complete(server, **REPEATS), complete(tiny_server, **REPEATS)
    drafts, drafted, accepted = (after - earlier for earlier, after in zip(before, totals(), strict=True))
    assert reply["usage"].pop("completion_tokens_details") == {
        "accepted_prediction_tokens": accepted,
        "rejected_prediction_tokens": drafted - accepted,
    }
    assert 0 < drafts < accepted < 60
    assert (reply["choices"], reply["usage"]) == (plain["choices"], plain["usage"])


def test_a_load_test_reports_acceptance_only_where_there_were_drafts(server, tiny_server):
    def accepted(server):
        with closing(TritonEndpoint(server.grpc)) as endpoint:
            sampling = {"temperature": 0, "max_tokens": 300, "repetition_penalty": 0.01}  # so that it repeats itself
            return run_load(endpoint, [LoadRequest([5, 6, 7] * 9, sampling)], 1).accepted_share

    assert 0 < accepted(server) <= 1
    assert accepted(tiny_server) is None


@pytest.mark.parametrize("flag", ["--draft-model={}", '--speculative-config={{"model": "{}"}}'])
def test_a_repository_names_its_draft_by_an_absolute_path(tiny_model, tmp_path, monkeypatch, flag):
    monkeypatch.chdir(tiny_model.parent)
    assert main(["repository", str(tiny_model), str(tmp_path), flag.format(tiny_model.name)]) == 0
    settings = json.loads(next(tmp_path.rglob("model.json")).read_text())
    assert (settings.get("draft_model") or settings["speculative_config"]["model"]) == str(tiny_model)
