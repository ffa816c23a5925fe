import importlib.util
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from halimede import EndpointHandler, InvalidRequest, SamplingParams
from halimede.config.engine import EngineConfig
from halimede.runner.runner import ModelRunner
from halimede.serving import handler as module
from tests.checkpoints import edit_json
from tests.servers import ROOT, wait_until


@pytest.fixture(scope="module")
def handler(tiny_model):
    with closing(EndpointHandler(tiny_model, num_blocks=256)) as loaded:
        yield loaded


def ask(handler, text="a ferry", **parameters):
    return handler({"inputs": text, "parameters": parameters})["generated_text"]


def continuation(handler, **params):
    return handler.llm.generate("a ferry", SamplingParams(**params))[0].outputs[0].text


def test_defaults_are_the_four_of_the_handler_and_transformers_top_k(handler):
    expected = continuation(handler, temperature=0.7, top_p=0.9, top_k=50, max_tokens=512, min_tokens=512, seed=1)
    assert ask(handler, seed=1, min_new_tokens=512) == "a ferry" + expected
    assert handler({"inputs": "a ferry"}) != handler({"inputs": "a ferry"})


def test_parameters_override_them(handler):
    greedy = continuation(handler, temperature=0, max_tokens=20)
    assert ask(handler, do_sample=False, max_new_tokens=20, return_full_text=False, num_beams=1) == greedy
    stop = next(greedy[at : at + 2] for at in range(4, len(greedy)) if greedy[at : at + 2].isalnum())
    assert ask(handler, do_sample=False, stop=[stop]) == "a ferry" + greedy.partition(stop)[0]


def test_a_list_gives_a_list(handler):
    parameters = {"seed": 3, "max_new_tokens": 5}
    expected = [{"generated_text": ask(handler, text, **parameters)} for text in ("one", "two")]
    assert handler({"inputs": ["one", "two"], "parameters": parameters}) == expected


def test_eight_threads_share_batches_and_get_their_own_text(handler, monkeypatch):
    def call(number):
        return ask(handler, f"ferry {number}", seed=number, max_new_tokens=24, min_new_tokens=24)

    alone, sizes, submit, gate = [call(number) for number in range(8)], [], ModelRunner.submit, threading.Event()
    monkeypatch.setattr(
        ModelRunner, "submit", lambda r, plan, masks: (gate.wait(60), sizes.append(len(plan)), submit(r, plan, masks))
    )
    with ThreadPoolExecutor(8) as pool:
        together = pool.map(call, range(8))
        wait_until(lambda: (stats := handler.llm.engine.stats()).running + stats.waiting == 8)
        gate.set()
        assert list(together) == alone
    assert max(sizes) == 8 and sum(map(bool, sizes)) <= 25


@pytest.mark.parametrize(
    ("data", "field"),
    [
        ("text", "inputs"),
        ({}, "inputs"),
        ({"inputs": 5}, "inputs"),
        ({"inputs": []}, "inputs"),
        ({"inputs": ""}, "inputs"),
        ({"inputs": "x " * 2000}, "inputs"),
        ({"inputs": "x", "stream": True}, "stream"),
        ({"inputs": "x", "parameters": []}, "parameters"),
        ({"inputs": "x", "parameters": {"max_new_tokens": -1}}, "max_new_tokens"),
        ({"inputs": "x", "parameters": {"temperature": "hot"}}, "temperature"),
        ({"inputs": "x", "parameters": {"do_sample": "false"}}, "do_sample"),
        ({"inputs": "x", "parameters": {"num_beams": 4}}, "num_beams"),
        ({"inputs": "x", "parameters": {"max_tokens": 4}}, "max_tokens"),
        ({"inputs": "x", "parameters": {"stop": "a", "stop_strings": "b"}}, "stop_strings"),
    ],
)
def test_bad_input_is_refused_by_name(handler, data, field):
    with pytest.raises(InvalidRequest) as caught:
        handler(data)
    assert caught.value.field == field


def test_the_ready_file_works_from_a_model_folder_and_reads_its_generation_config(handler, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "generation_config.json", top_k=3, temperature=5.0)
    spec = importlib.util.spec_from_file_location("handler", shutil.copy(ROOT / "handler.py", folder))
    ready = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(ready)
    with closing(ready.EndpointHandler(path=str(folder))) as loaded:
        assert loaded.llm.engine.config.trust_remote_code
        assert ask(loaded, seed=2, max_new_tokens=40) == ask(handler, seed=2, max_new_tokens=40, top_k=3)


@pytest.mark.parametrize(("devices", "stages"), [(1, None), (4, 4), (8, 5)])
def test_every_visible_device_gets_layers(tiny_model, monkeypatch, devices, stages):
    monkeypatch.setattr(module, "find_devices", lambda name: ("cuda", devices))
    assert module._over_all_devices(EngineConfig(model=str(tiny_model))).get("pipeline_parallel_size") == stages
