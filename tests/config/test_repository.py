import json

import pytest

from halimede.config.engine import parse_device_groups
from halimede.config.repository import read_model
from halimede.protocol.errors import LoadError
from tests.servers import ROOT

EXAMPLE = ROOT / "configs/mindie/tritonModels/smollm2"
SAMPLE = ROOT.parent / "shared/samples/mindie-config.json"


def read_mindie(folder, parameters=(), **keys):
    (folder / "mindie.json").write_text(json.dumps({"Any": {"ModelConfig": [{"modelWeightPath": "m"}], **keys}}))
    return read_model(folder / "1", {"engine_config_path": "mindie.json", **dict(parameters)})


def read_model_json(folder, text, encoding="utf-8", **parameters):
    (folder / "model.json").write_text(text, encoding=encoding)
    return read_model(folder, parameters)


def test_the_mindie_example():
    config, idle = read_model(EXAMPLE / "1", {"engine_config_path": "config.json", "colour": "red"})
    assert config.model_dump(exclude_defaults=True) == {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "served_model_name": "smollm2",
        "max_model_len": 1024,
        "max_input_len": 896,
        "max_output_len": 256,
        "max_new_tokens": 256,
        "kv_cache_memory_bytes": 2**30,
        "block_size": 32,
        "max_num_seqs": 64,
        "max_num_prefills": 16,
        "max_swaps_per_step": 0,
    }
    assert idle == ["supportSelectBatch", "colour"]


@pytest.mark.skipif(not SAMPLE.exists(), reason="needs the MindIE sample")
def test_the_mindie_sample(tmp_path):
    config, idle = read_model(tmp_path, {"engine_config_path": str(SAMPLE), "npu_device_ids": "01;"})
    assert (config.tensor_parallel_size, config.device_ids, config.block_size) == (2, ((0, 1),), 128)
    assert (config.max_model_len, config.max_input_len, config.max_output_len) == (2560, 2048, 512)
    assert (config.max_num_seqs, config.max_num_prefills, config.max_num_batched_tokens) == (200, 50, 8192)
    assert {"interNodeTLSEnabled", "supportSelectBatch", "port"} <= set(idle) and "worldSize" not in idle


@pytest.mark.parametrize(
    ("value", "meaning"), [(False, "refuse"), (0, "refuse"), (True, "cut_end"), (-1, "cut_end"), (1, "cut_start")]
)
def test_truncation(tmp_path, value, meaning):
    assert read_mindie(tmp_path, truncation=value)[0].truncation == meaning


def test_parameters_win_over_the_file(tmp_path):
    parameters = {"model_instance_number": "2", "device_ids": "0;1;"}
    config, _ = read_mindie(tmp_path, parameters, modelInstanceNumber=1, npuDeviceIds=[[7]])
    assert (config.data_parallel_size, config.device_ids) == (2, ((0,), (1,)))
    assert read_mindie(tmp_path, npuDeviceIds=[[7]])[0].device_ids == ((7,),)


def test_the_working_directory_is_searched_first(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"modelWeightPath": "here"}')
    monkeypatch.chdir(tmp_path)
    assert read_model(EXAMPLE / "1", {"engine_config_path": "config.json"})[0].model == "here"


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"httpsEnabled": True}, "httpsEnabled"),
        ({"httpsEnabled": "true"}, "httpsEnabled"),
        ({"multiNodesInferEnabled": True, "interNodeTLSEnabled": True}, "interNodeTLSEnabled"),
        ({"multiNodesInferEnabled": True}, "multiNodesInferEnabled"),
        ({"inferMode": "dmi", "interCommTLSEnabled": True}, "interCommTLSEnabled"),
        ({"decodePolicyType": 2}, "decodePolicyType"),
        ({"cacheBlockSize": 256}, "cacheBlockSize"),
        ({"cacheBlockSize": 24}, "cacheBlockSize"),
        ({"maxIterTimes": 0}, "maxIterTimes"),
        ({"maxSeqLen": "long"}, "maxSeqLen"),
        ({"worldSize": True}, "worldSize"),
        ({"npuMemSize": 0}, "npuMemSize"),
        ({"npuDeviceIds": [["x"]]}, "npuDeviceIds"),
        ({"truncation": 2}, "truncation"),
        ({"modelWeightPath": "another"}, "modelWeightPath"),
        ({"ModelConfig": [{}, {}]}, "ModelConfig"),
        ({"ModelConfig": [{}]}, "modelWeightPath"),
    ],
)
def test_a_bad_mindie_key_is_named_with_its_file(tmp_path, keys, named):
    with pytest.raises(LoadError, match=rf"mindie\.json: {named}: "):
        read_mindie(tmp_path, **keys)


@pytest.mark.parametrize(
    ("text", "groups"),
    [("01;", ((0, 1),)), ("01;23", ((0, 1), (2, 3))), ("0, 1; 10,11;", ((0, 1), (10, 11))), ("10,;11", ((10,), (11,)))],
)
def test_device_groups(text, groups):
    assert parse_device_groups(text) == groups


@pytest.mark.parametrize("name", ["npu_device_ids", "model_instance_number", "engine_config_path"])
@pytest.mark.parametrize("value", ["", "-1", "0;;1"])
def test_a_bad_parameter_is_named(tmp_path, name, value):
    with pytest.raises(LoadError, match=f"config.pbtxt: {name}"):
        read_mindie(tmp_path, {name: value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_model_json_written_for_vllm(tmp_path, encoding):
    text = '{"model": "模型", "disable_log_requests": true, "enforce_eager": "true", "max_model_len": null}'
    config, idle = read_model_json(tmp_path, text, encoding, EXECUTION_ENV_PATH="x")
    assert config.model_dump(exclude_unset=True) == {"model": "模型", "enforce_eager": True}
    assert idle == ["disable_log_requests"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("{}", "model: is required"),
        ('{"model": "m", "enable_prompt_embeds": true}', "enable_prompt_embeds: Halimede lacks embeddings"),
        ('{"model": "m", "max_num_seqs": 0}', "max_num_seqs"),
        ('{"model": "m",}', "not valid JSON"),
    ],
)
def test_a_bad_model_json_is_named(tmp_path, text, named):
    with pytest.raises(LoadError, match=rf"model\.json: {named}"):
        read_model_json(tmp_path, text)


def test_no_settings_at_all(tmp_path):
    with pytest.raises(LoadError, match=r"model\.json is missing.*engine_config_path"):
        read_model(tmp_path, {})
