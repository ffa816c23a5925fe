"""`halimede repository` and build/build.sh, for a Triton that is already there."""

import json
import shutil
import subprocess

import pytest

from halimede.cli import main
from halimede.protocol.errors import LoadError
from halimede.serving.triton import programs
from tests.servers import ROOT, fetch, tritonserver

SECRET = "my-secret-prompt"


def build(home):
    return subprocess.run([ROOT / "build/build.sh", "-n", "-p", home], capture_output=True, text=True)


@pytest.fixture
def home(tmp_path):
    """A Triton folder with nothing but the Python backend."""
    server = programs.find("tritonserver")
    own = server.resolve().parents[1] / "backends/python"
    shutil.copytree(own if own.exists() else programs.BACKENDS / "python", tmp_path / "triton/backends/python")
    return tmp_path / "triton"


def test_a_written_repository_loads_from_anywhere_and_logs_no_prompt(tiny_model, tmp_path, home, monkeypatch):
    monkeypatch.chdir(tiny_model.parent)
    arguments = ["repository", tiny_model.name, str(tmp_path / "models"), "--served-model-name", "org/llm"]
    assert main([*arguments, "--max-model-len", "64", "--threads", "1"]) == 0
    assert build(home).returncode == 0
    (tmp_path / "models/llm/config.pbtxt").write_text('backend: "mindie"\n')
    (tmp_path / "models/llm/1/model.py").unlink()

    flags = [f"--backend-directory={home / 'backends'}", "--allow-metrics=false"]
    with tritonserver(tmp_path / "models", *flags, cwd="/") as server:
        url = f"{server.http}/v2/models/llm/generate"
        status, text = fetch(url, {"text_input": SECRET, "max_tokens": 2})
        assert status == 200 and json.loads(text)["text_output"].startswith(SECRET)
        assert "the limit is 63" in fetch(url, {"text_input": SECRET * 9})[1]
        assert SECRET in fetch(url, {"text_input": SECRET, "top_p": SECRET})[1]
        assert "deadline" in fetch(url, {"text_input": SECRET, "sampling_parameters": '{"timeout": 1e-9}'})[1]
        assert SECRET not in server.log()


def test_a_model_is_rewritten_only_with_force(tmp_path, capsys):
    file, command = tmp_path / "m/1/model.json", ["repository", "org/m", str(tmp_path)]
    assert main(command) == 0
    assert main([*command, "-tp", "2"]) == 1 and "--force" in capsys.readouterr().err
    assert json.loads(file.read_text()) == {"model": "org/m"}
    assert main([*command, "-tp", "2", "--force"]) == 0
    assert json.loads(file.read_text()) == {"model": "org/m", "tensor_parallel_size": 2}
    assert (tmp_path / "m/1/model.py").read_text() in (ROOT / "backend/model.py").read_text()


def test_build_changes_nothing_where_it_cannot_work(home, tmp_path):
    assert "needs a Triton with the Python backend" in build(tmp_path).stderr
    (home / "backends/mindie").mkdir()
    (home / "backends/mindie/libtriton_mindie.so").touch()
    assert (result := build(home)).returncode == 1 and "MindIE's own backend" in result.stderr
    assert not list(home.rglob("model.py"))


def test_a_folder_that_would_hang_triton_is_refused(tmp_path):
    with pytest.raises(LoadError, match="TMPDIR"):
        programs.find_server(tmp_path / "two words")
