"""After an update, an engine gives the bits of a fresh load of the same weights."""

import os
import shutil
import signal
import time

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from halimede import LLM, LoadError, RequestError, SamplingParams
from halimede.models.weights.files import TensorFiles
from halimede.runner import runner
from tests.checkpoints import edit_json, make_checkpoint, trained
from tests.models.ranks import llm_on_threads
from tests.servers import wait_until

PROMPTS = [list(range(3, 90)), [7, 8, 9] * 15]
PARAMS = SamplingParams(seed=1, max_tokens=12, logprobs=2, ignore_eos=True)
SMALL = {"max_model_len": 256, "num_blocks": 64}


def answers(llm, **options):
    return [output.outputs for output in llm.generate(PROMPTS, PARAMS, **options)]


def fresh(model, **settings):
    with LLM(model, **SMALL | settings) as llm:
        return answers(llm)


def trainer(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model)


@pytest.fixture(scope="module")
def new(tiny_model, tmp_path_factory):
    return trained(tiny_model, tmp_path_factory.mktemp("new") / "model")


@pytest.fixture(scope="module")
def wanted(tiny_model, new):
    found = {"old": fresh(tiny_model), "new": fresh(new)}
    assert found["old"] != found["new"]
    return found


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"quantization": "int4", "tensor_parallel_size": 2},
        {"quantization": "int8", "kernels": "reference"},
        {"self_draft": True},
        {"model_impl": "transformers"},
        pytest.param({"pipeline_parallel_size": 2, "data_parallel_size": 2}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_an_update_equals_a_fresh_load(tiny_model, new, settings):
    with LLM(tiny_model, **SMALL | settings) as llm:
        before = answers(llm)
        assert llm.update_weights(trainer(new).named_parameters()) == "1"
        after = answers(llm)
        assert llm.update_weights(tiny_model, "back") == llm.weight_version == "back"
        again = answers(llm)
    assert before == again != after == fresh(new, **settings)
    assert [each[0][0].weight_versions[0].version for each in (before, after, again)] == ["default", "1", "back"]


IN_PLACE = ["qwen2", "mixtral", "qwen3_moe", "gpt2", "gemma3_text", "deepseek_v3", "qwen3_5_text", "nemotron_h"]


@pytest.mark.parametrize("kind", IN_PLACE)
def test_a_family_takes_its_trainers_tensors_without_a_new_step(family, kind, tmp_path, monkeypatch):
    model = family(kind)[0]
    changed = trained(model, tmp_path / "new")
    with LLM(model, **SMALL) as llm:
        answers(llm)
        with monkeypatch.context() as patched:
            patched.setattr(runner, "compile_step", None)
            llm.update_weights(trainer(changed).state_dict())
        assert answers(llm) == fresh(changed)


def test_some_tensors_in_float32(tiny_model, new, tmp_path):
    old, later = load_file(tiny_model / "model.safetensors"), load_file(new / "model.safetensors")
    first, second = ({name: later[name].float() for name in later if f".{layer}." in name} for layer in (1, 3))
    mixed = shutil.copytree(tiny_model, tmp_path / "mixed")
    save_file(old | first | second, mixed / "model.safetensors")
    with LLM(tiny_model, **SMALL) as llm:
        llm.update_weights(first)
        buffer = torch.empty(1 << 16)
        llm.update_weights((name, buffer[: x.numel()].view(x.shape).copy_(x)) for name, x in second.items())
        for each in second.values():
            each.zero_()  # the trainer goes on
        llm.sleep(2)
        llm.wake_up()
        assert answers(llm) == fresh(mixed, dtype="bfloat16")


def test_random_weights_take_a_whole_update(tiny_model, new, wanted):
    tensors = dict(trainer(new).named_parameters())
    with LLM(tiny_model, load_format="dummy", **SMALL) as llm:
        with pytest.raises(LoadError, match=r"has no tensor model\.layers\.4"):
            llm.update_weights({name: each for name, each in tensors.items() if ".4." not in name})
        llm.update_weights(tensors)
        assert answers(llm) == wanted["new"]


def test_a_bad_update_changes_nothing(tiny_model, new, wanted, tmp_path):
    good = load_file(new / "model.safetensors")
    norm = "model.norm.weight"
    other = shutil.copytree(new, tmp_path / "other")
    edit_json(other / "config.json", rms_norm_eps=0.5)
    short = shutil.copytree(new, tmp_path / "short")
    os.truncate(short / "model.safetensors", 5000)
    lacking = shutil.copytree(new, tmp_path / "lacking")
    save_file({name: each for name, each in good.items() if "3.mlp.up" not in name}, lacking / "model.safetensors")
    cases = [
        (good | {"model.nrom.weight": good[norm]}, "no tensor 'model.nrom.weight'; did you mean model.norm.weight"),
        (good | {norm: torch.ones(3)}, r"model.norm.weight has shape \[3\]"),
        (good | {norm: good[norm].int()}, "is torch.int32"),
        ([(norm, good[norm])] * 2, "given twice"),
        ([(norm, [1.0])], "a name and a tensor"),
        ({}, "no tensors"),
        (tmp_path / "absent", "not a folder"),
        (other, "its rms_norm_eps is 0.5"),
        (short, "truncated"),
        (lacking, "no tensor model.layers.3.mlp.up_proj"),
        (make_checkpoint(tmp_path / "wider", intermediate_size=64), "its intermediate_size is 64"),
    ]
    with LLM(tiny_model, **SMALL) as llm:
        for weights, cause in cases:
            with pytest.raises(LoadError, match=cause):
                llm.update_weights(weights)
        assert (answers(llm), llm.weight_version) == (wanted["old"], "default")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_load_that_fails_half_way_brings_the_old_weights_back(tiny_model, new, ranks, monkeypatch):
    read = TensorFiles.read

    def failing(files, name, *parts):
        file, shape, _ = files.stored[name]
        if file.parent == new and "3.mlp.up_proj" in name and parts[0].stop == shape[0]:  # on the last rank alone
            raise LoadError("the disk has failed")
        return read(files, name, *parts)

    monkeypatch.setattr(TensorFiles, "read", failing)
    with llm_on_threads(tiny_model, tp=ranks, **SMALL) as llm:
        before = answers(llm)
        with pytest.raises(LoadError, match="the disk has failed"):
            llm.update_weights(new)
        assert (answers(llm), llm.weight_version) == (before, "default")


def test_a_replica_restarts_on_the_new_weights(tiny_model, new):
    with LLM(tiny_model, tensor_parallel_size=2, **SMALL) as llm:
        llm.update_weights(load_file(new / "model.safetensors"))
        after = answers(llm)
        rank = next(child for child in psutil.Process().children() if "rank=1" in child.cmdline())
        os.kill(rank.pid, signal.SIGKILL)
        while not llm.engine.stats().restarts:
            time.sleep(0.05)
        again = answers(llm)
    assert again == after
    assert again[0][0].weight_versions[0].version == "1"


def test_a_replica_whose_folder_is_gone_restarts_after_the_next_update(tiny_model, new, wanted, tmp_path):
    with LLM(tiny_model, **SMALL) as llm:
        llm.update_weights(folder := shutil.copytree(tiny_model, tmp_path / "step"))
        shutil.rmtree(folder)
        llm.engine._replicas[0]._fuse.blow("a test")
        wait_until(lambda: "changed or removed" in llm.engine._replicas[0].problem)
        llm.update_weights(new)
        wait_until(lambda: llm.engine._replicas[0].reached)
        assert [each[0].token_ids for each in answers(llm)] == [each[0].token_ids for each in fresh(new)]


def test_staged_files_do_not_pile_up(tiny_model, new, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with LLM(tiny_model, **SMALL) as llm:
        for model in (tiny_model, tiny_model, tiny_model, new):
            llm.update_weights(load_file(model / "model.safetensors"))
        assert len(list(tmp_path.glob("halimede-*"))) == 2
        assert answers(llm) == wanted["new"]
    assert not list(tmp_path.glob("halimede-*"))


@pytest.mark.parametrize("settings", [{}, {"tensor_parallel_size": 2, "self_draft": True}], ids=str)
def test_sleeping_and_waking(tiny_model, new, settings):
    with LLM(tiny_model, enable_sleep_mode=True, **SMALL | settings) as llm:
        before = answers(llm)
        for level in (0, 1, 2):
            llm.sleep(level)
            assert llm.is_sleeping()
            with pytest.raises(RequestError, match="asleep"):
                answers(llm)
            llm.wake_up()
            assert answers(llm) == before
        llm.sleep(2)
        llm.wake_up(["weights"])
        llm.update_weights(new)
        assert llm.is_sleeping()
        llm.wake_up(["kv_cache"])
        after = answers(llm)
        llm.sleep(1)
        llm.update_weights(tiny_model)
        llm.wake_up()
        assert answers(llm) == before != after == fresh(new, **settings)


def test_a_folder_that_is_written_over_during_a_sleep(tiny_model, new, wanted, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with LLM(model, **SMALL) as llm:
        llm.sleep(1)
        shutil.copyfile(new / "model.safetensors", model / "model.safetensors")
        llm.wake_up()
        assert answers(llm) == wanted["old"]
        llm.sleep(2)
        with pytest.raises(LoadError, match="have been changed or removed"):
            llm.wake_up()
        llm.update_weights(model)
        llm.wake_up()
        assert answers(llm) == wanted["new"]
