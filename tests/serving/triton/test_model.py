"""Loading and unloading on a bare Triton."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException

from halimede.serving.client import Client
from tests.checkpoints import edit_json
from tests.servers import ROOT, alive, fetch, tritonserver, wait_until, write_repository
from tests.serving.triton.streams import ENDLESS, LONG_CONTEXT, Failed, Stream, ask, joined

SAMPLES = ROOT.parent / "shared/samples"
CYCLES = int(os.environ.get("HALIMEDE_TEST_RELOADS", 2))
HELD_IN_AUTO_COMPLETE = """
import pathlib, time
from halimede.serving.triton import model

class TritonPythonModel(model.TritonPythonModel):
    @staticmethod
    def auto_complete_config(config):
        model.TritonPythonModel.auto_complete_config(config)
        pathlib.Path({mark!r}).touch()
        time.sleep(60)
"""
AS_UNDER_NUMPY_2 = """
import triton_python_backend_utils as pb
from halimede.serving.triton import model

class TritonPythonModel(model.TritonPythonModel):
    def initialize(self, args):
        sound = pb.Tensor.as_numpy
        pb.Tensor.as_numpy = lambda tensor: sound(tensor) * 0 + sound(tensor).flat[0]
        super().initialize(args)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(repository):
    with tritonserver(repository, "--model-control-mode=explicit") as server:
        yield server


@pytest.fixture
def control(server):
    with InferenceServerClient(server.grpc) as client:
        yield client


def shared_memory(processes):
    """The named shared memory that these processes have mapped."""
    paths = {region.path for process in processes for region in process.memory_maps()}
    return {path for path in paths if path.startswith("/dev/shm/") and Path(path).exists()}


@pytest.mark.parametrize(
    ("name", "pbtxt", "settings", "named"),
    [
        ("key", "", {"max_num_seqs": 0}, r"key/1/model\.json: max_num_seqs"),
        ("twins", "instance_group {count: 2 kind: KIND_CPU}", {}, "instance_group"),
        ("typed", 'input {name: "TOP_K" data_type: TYPE_FP32 dims: 1}', {}, "TOP_K must be TYPE_INT32"),
    ],
)
def test_bad_settings_stop_the_load_by_name(repository, control, tiny_model, name, pbtxt, settings, named):
    write_repository(repository, name, f'backend: "halimede"\n{pbtxt}', model=tiny_model, **settings)
    with pytest.raises(InferenceServerException, match=named):
        control.load_model(name)


def test_a_stub_that_corrupts_tensors_is_refused(repository, control, tiny_model):
    entry = write_repository(repository, "corrupt", model=tiny_model) / "corrupt/1/model.py"
    entry.write_text(AS_UNDER_NUMPY_2)
    with pytest.raises(InferenceServerException, match="corrupts tensors under numpy"):
        control.load_model("corrupt")


def test_the_mindie_example(repository, server, control, tiny_model):
    folder = shutil.copytree(ROOT / "configs/mindie/tritonModels/smollm2", repository / "mindie")
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(
        text.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', json.dumps(str(tiny_model)))
    )
    control.load_model("mindie")
    assert "no effect: supportSelectBatch" in server.log()

    def end(length, max_tokens):
        responses = ask(server, ENDLESS | {"max_tokens": max_tokens}, "mindie", INPUT_IDS=[7] * length, TOP_K=5)
        return len(joined(responses)), responses[-1]["IBIS_EOS_ATTR"][0]

    assert end(3, 5000) == (256, 6)  # maxIterTimes is a cap
    assert end(768, 256) == (256, 6)  # both limits at once
    assert end(800, 256) == (224, 5)
    with pytest.raises(Failed, match=r"INPUT_IDS: .*896"):
        end(897, 1)
    with pytest.raises(Failed, match="INPUT_IDS: must have shape"):
        ask(server, model="mindie", INPUT_IDS=np.ones((2, 3), np.int64))
    with Client(server.grpc, "mindie") as client:  # the other forms are served too, behind the batch dimension
        assert client.detokenize(client.tokenize(["hello"])[0]) == "hello"
    status, body = fetch(f"{server.http}/v2/models/mindie/generate", {"text_input": "hello", "max_tokens": 2})
    assert status == 200 and json.loads(body)["text_output"].startswith("hello")
    control.unload_model("mindie")
    wait_until(lambda: not server.descendants())


@pytest.mark.long
def test_unloading_a_sharded_model_drains_and_returns_everything(repository, server, control, tiny_model):
    write_repository(repository, model=tiny_model, tensor_parallel_size=2, shutdown_timeout=1, **LONG_CONTEXT)
    process, sizes, outputs = psutil.Process(server.process.pid), [], []
    for cycle in range(CYCLES):
        control.load_model("tiny")
        outputs.append(joined(ask(server, {"max_tokens": 8}, INPUT_IDS=[7])))
        started = server.descendants()
        assert len(started) >= 3 and not shared_memory([process, *started])
        with Stream(server) as stream:
            if cycle == 0:
                stream.send(ENDLESS, INPUT_IDS=[7]).receive()
            control.unload_model("tiny")
            if cycle == 0:
                with pytest.raises(Failed, match=r"^unavailable: the model is shutting down"):
                    stream.responses()
        wait_until(lambda started=started: not any(map(alive, started)))
        wait_until(lambda: "halimede_ready{" not in fetch(server.metrics)[1])
        sizes.append(process.memory_info().rss)
    assert outputs == outputs[:1] * CYCLES
    assert sizes[-1] - sizes[0] < 32 << 20


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the MindIE samples")
def test_the_mindie_samples_serve_on_two_ranks(tmp_path, tiny_model):
    model = tmp_path / "tritonModels/llama3_8b"
    (model / "1").mkdir(parents=True)
    shutil.copy(SAMPLES / "mindie-config.pbtxt", model / "config.pbtxt")
    text = (SAMPLES / "mindie-config.json").read_text()
    weights = shutil.copytree(tiny_model, tmp_path / "weights")
    edit_json(weights / "config.json", max_position_embeddings=4096)
    (model.parent / "config.json").write_text(text.replace("/path/to/weights/LLaMA3-8B", str(weights)))
    flags = ["--backend-config=mindie,shm-default-byte-size=134217728", "--log-verbose=1", "--log-file", "./t.log"]
    with tritonserver("tritonModels", *flags, cwd=tmp_path) as server:
        responses = ask(server, {"ignore_eos": True}, "llama3_8b", INPUT_IDS=[5, 6], DO_SAMPLE=True, SEED=0)
        assert len(joined(responses)) == 512 and responses[-1]["IBIS_EOS_ATTR"][0] == 6
        assert len(server.stub().children()) == 2
        assert (tmp_path / "t.log").read_text().count("have no effect") == 1


def test_a_plug_in_on_the_python_path_is_found(tiny_model, tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise OSError('this one has no driver')")
    repository = write_repository(tmp_path / "models", model=tiny_model)
    with tritonserver(repository, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert "torch_npu, which failed to load: this one has no driver" in server.log()


def test_the_stub_that_completes_a_configuration_leaves_no_shared_memory(tiny_model, tmp_path):
    """Triton removes that stub's region by itself, unless it is killed first."""
    entry = write_repository(tmp_path, model=tiny_model) / "tiny/1/model.py"
    entry.write_text(HELD_IN_AUTO_COMPLETE.format(mark=str(tmp_path / "completed")))
    with tritonserver(tmp_path, wait=False) as server:
        wait_until((tmp_path / "completed").exists)
        assert "/dev/shm/" in Path(f"/proc/{server.stub().pid}/maps").read_text()
        left = shared_memory([server.stub()])
    for path in left:
        Path(path).unlink(missing_ok=True)
    assert not left
