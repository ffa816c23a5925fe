"""Holds main to version 0.2, which wrote all of `stored_0_2/`. As for the first release, leave those files alone."""

import json
import time

import pytest

from tests.release import second, surface
from tests.release.second import STORED
from tests.release.surface import halimede, lost

RELEASE = json.loads((STORED / "surface.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return second.write_files(tmp_path_factory.mktemp("release"))


def test_commands_and_python_names_take_the_same_arguments():
    now = second.programs()
    assert not lost(RELEASE["programs"], now)
    for program, arguments in RELEASE["programs"].items():
        assert not [name for name, about in now[program].items() if "required" in about and name not in arguments]
    assert not lost(RELEASE["python"], json.loads(json.dumps(surface.python_names())))


def test_servers_have_the_same_metrics_and_answers(folder):
    in_the_changelog = ["/generating//v1/responses/store was False, and is True"]
    assert lost(RELEASE["served"], second.served(folder)) == in_the_changelog


def test_a_stored_repository_has_the_same_tensors_and_adapter(folder):
    assert not lost(RELEASE["repository"], second.repository(folder))


def test_a_stored_batch_is_resumed_once_the_model_is_known_to_be_the_same(folder):
    """That version noted no checkpoint, and this model's files are younger than the stored answers."""
    results, stored = folder / "results.jsonl", (STORED / "results.jsonl").read_text()
    results.write_text(stored)
    with pytest.raises(AssertionError, match=r"from version 0\.2.*--same-model"):
        halimede(*second.BATCH, results, cwd=folder)
    halimede(*second.BATCH, results, "--same-model", cwd=folder)
    assert results.read_text() == stored


def test_its_answers_count_by_themselves_if_they_are_younger_than_the_model(folder):
    results = folder / "recent.jsonl"
    results.write_text(recent := (STORED / "results.jsonl").read_text().replace("1798519647", str(int(time.time()))))
    halimede(*second.BATCH, results, cwd=folder)
    assert results.read_text() == recent
