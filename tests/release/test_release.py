"""Holds main to the first release, commit 743bd746fc25b657aac58e59e9573907a1d68e83, which wrote all of `stored/`.

Additions pass. If one of these fails, a user's program or file would: mend the code, and leave the files alone.
"""

import json

import pytest

from tests.release import surface
from tests.release.surface import STORED, halimede, lost, shape
from tests.servers import tritonserver

RELEASE = json.loads((STORED / "surface.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return surface.write_model(tmp_path_factory.mktemp("release") / "tiny").parent


@pytest.fixture(scope="module")
def server(folder):
    with surface.serve(folder) as running:
        yield running


def test_a_break_is_noticed_and_an_addition_is_not():
    old = {"a": {"b": 1, "c": [1.0, "x"]}}
    assert not lost(old, {"a": {"b": 1, "c": [1.00001, "x"], "d": 2}, "e": 3})
    assert lost(old, {"a": {"c": [1.1, "x"]}}) == ["/a/b is gone", "/a/c/0 was 1.0, and is 1.1"]


def test_a_server_has_the_same_tensors_metrics_and_answers(server):
    now = surface.served(server)
    assert not lost({part: RELEASE[part] for part in ("routes", "calls", "tensors", "metrics")}, now)


def test_a_stored_repository_loads_with_all_its_settings(folder):
    written = json.loads((STORED / "repository/tiny/1/model.json").read_text())
    written["num_draft_tokens"] = written.pop("speculative_tokens")
    with tritonserver(STORED / "repository", cwd=folder, env={"PYTHONDONTWRITEBYTECODE": "1"}) as triton:
        assert not lost(written, surface.call(triton, "tiny", op="describe")["description"]["settings"])
        reply = surface.call(triton, "tiny", op="generate", prompts=["hello"], sampling={"max_tokens": 3, "seed": 0})
    assert len(reply["choices"][0]["token_ids"]) == 3


def test_a_stored_recording_gives_a_result_like_the_stored_one(server, tmp_path):
    halimede("verify", "--sut", server.url, "--ref", STORED / "recording.json", cwd=tmp_path)
    old, new = (json.loads(path.read_text()) for path in (STORED / "result.json", tmp_path / "verify.json"))
    assert new["verdict"] == old["verdict"] == "pass"
    assert not lost(shape(old), shape(new))


def test_a_trace_has_the_stored_fields(server, tmp_path):
    old, new = (json.loads(path.read_text()) for path in (STORED / "trace.json", surface.trace(server, tmp_path)))
    assert not lost(shape(old), shape(new))


def test_a_stored_card_means_the_same():
    assert halimede("cards", "card.yaml", cwd=STORED) == (STORED / "card.txt").read_text()
