"""Holds main to version 0.2, which wrote all of `stored_0_2/`. As for the first release, leave those files alone."""

import json
import shutil

import pytest

from tests.release import second, surface
from tests.release.second import STORED
from tests.release.surface import halimede, lost

RELEASE = json.loads((STORED / "surface.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return second.write_files(tmp_path_factory.mktemp("release"))


def test_commands_and_python_names_take_the_same_arguments():
    assert not lost(RELEASE["programs"], second.programs())
    assert not lost(RELEASE["python"], json.loads(json.dumps(surface.python_names())))


def test_servers_have_the_same_metrics_and_answers(folder):
    assert not lost(RELEASE["served"], second.served(folder))


def test_a_stored_repository_has_the_same_tensors_and_adapter(folder):
    assert not lost(RELEASE["repository"], second.repository(folder))


def test_a_stored_batch_is_resumed_and_not_run_again(folder):
    halimede(*second.BATCH, results := shutil.copy(STORED / "results.jsonl", folder), cwd=folder)
    assert (folder / results).read_text() == (STORED / "results.jsonl").read_text()
