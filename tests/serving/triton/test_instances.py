"""Hosts with GPUs, where Triton makes the instances. No GPU is needed: the engine runs on the CPU under each id."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from halimede import LoadError, cli
from halimede.config.engine import EngineConfig
from tests.release.surface import call
from tests.servers import ROOT, fetch, halimede_serve, tritonserver, wait_until, write_repository
from tests.serving.triton.streams import LONG_CONTEXT

LINE = "instance_group [{ kind: KIND_MODEL }]"

# The real Triton makes two instances, and each is told what it would be told on a host with the GPUs 1 and 3.
TWO_GPUS = """
import json
from halimede.serving.triton.model import TritonPythonModel as Real

class TritonPythonModel(Real):
    def initialize(self, args):
        config = json.loads(args["model_config"])
        config["instance_group"][0] |= {"kind": "KIND_GPU", "count": 1, "gpus": [1, 3]}
        gpu = [1, 3][int(args["model_instance_name"][-1])]
        told = {"model_config": json.dumps(config), "model_instance_kind": "GPU", "model_instance_device_id": str(gpu)}
        super().initialize(args | told)
"""


def settings_on(groups, own=0, **settings):
    from halimede.serving.triton.instances import for_instance, instance_gpus

    model = {"instance_group": [{"kind": "KIND_GPU", "count": 1, "gpus": [], **group} for group in groups]}
    return for_instance(EngineConfig(model="m", **settings), instance_gpus(model), own)


def test_every_repository_of_ours_asks_for_one_instance(tmp_path):
    assert cli.main(["repository", "someone/tiny", str(tmp_path)]) == 0
    shipped = [ROOT / "model_repository/smollm2", ROOT / "configs/mindie/tritonModels/smollm2"]
    for folder in (tmp_path / "tiny", *shipped):
        assert LINE in (folder / "config.pbtxt").read_text().splitlines()


@pytest.mark.parametrize(
    ("groups", "own", "settings", "devices"),
    [
        ([{"gpus": [1]}], 1, {}, ((1,),)),
        ([{"gpus": [0, 1]}], 1, {}, ((1,),)),
        ([{"gpus": [2]}, {"gpus": [5]}], 5, {}, ((5,),)),
        ([{"gpus": [0, 1]}], 1, {"data_parallel_size": 2, "device_ids": "0;1"}, ((1,),)),
        ([{"gpus": [0]}], 0, {"tensor_parallel_size": 2}, None),
        ([{"gpus": [0]}], 0, {"device_ids": "1"}, ((1,),)),
        ([{"kind": "KIND_MODEL"}], 0, {"tensor_parallel_size": 2, "device_ids": "23"}, ((2, 3),)),
        ([{"kind": "KIND_CPU"}], 0, {}, None),
    ],
)
def test_an_instance_runs_on_its_own_gpu(groups, own, settings, devices):
    config = settings_on(groups, own, **settings)
    assert config.device_ids == devices and config.data_parallel_size == 1


@pytest.mark.parametrize(
    ("groups", "own", "settings"),
    [
        ([{"gpus": [0, 1]}], 0, {"tensor_parallel_size": 2}),
        ([{"gpus": [0, 1]}], 0, {"data_parallel_size": 3}),
        ([{"gpus": [0, 1]}], 0, {"device_ids": "0"}),
        ([{"gpus": [3]}], 3, {"pipeline_parallel_size": 2}),
        ([{"gpus": [0], "count": 2}], 0, {}),
        ([{"kind": "KIND_MODEL", "count": 2}], 0, {}),
    ],
)
def test_a_contradiction_names_the_line_to_add(groups, own, settings):
    with pytest.raises(LoadError) as caught:
        settings_on(groups, own, **settings)
    assert str(caught.value).endswith(LINE)


def test_two_instances_serve_as_replicas_and_a_cancel_finds_its_own(tiny_model, tmp_path):
    pbtxt = 'backend: "python"\ninstance_group [{ kind: KIND_CPU count: 2 }]'
    write_repository(tmp_path, pbtxt=pbtxt, model=tiny_model, **LONG_CONTEXT)
    (tmp_path / "tiny/1/model.py").write_text(TWO_GPUS)
    with tritonserver(tmp_path) as triton, ThreadPoolExecutor(4) as threads:
        seen = set()

        def both_answered():
            replies = threads.map(lambda _: call(triton, "tiny", op="describe")["description"], range(4))
            seen.update(json.dumps(reply["settings"]["device_ids"]) for reply in replies)
            return len(seen) == 2

        wait_until(both_answered)
        assert seen == {"[[1]]", "[[3]]"}
        wait_until(lambda: triton.metric("halimede_ready") == 2)
        assert 'halimede_ready{gpu="3"' in fetch(triton.metrics)[1]

        with halimede_serve(None, "--triton-url", triton.grpc) as gateway:
            client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)
            endless = {"prompt": "a", "stream": True, "max_tokens": 10**5, "extra_body": {"ignore_eos": True}}
            streams = [client.completions.create(model="tiny", **endless) for _ in range(6)]
            wait_until(lambda: triton.metric("halimede_requests_running") == 6)
            for stream in streams:
                stream.close()
            wait_until(lambda: triton.metric("halimede_requests_running") == 0)
