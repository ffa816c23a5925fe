"""Finding, checking, evicting and unloading adapters, and the ways in which a request names one."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from halimede import LLM, InvalidRequest, LoadError, LoRARequest, RequestError, SamplingParams
from halimede.kernels.weights.lora import Lora
from tests.adapters import make_adapter
from tests.checkpoints import edit_json, make_checkpoint
from tests.llm.test_neighbours import Stall
from tests.servers import fetch, halimede_serve, tritonserver, wait_until, write_repository
from tests.serving.triton.streams import LONG_CONTEXT, Failed, ask

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

GREEDY, TEXT = (
    SamplingParams(temperature=0, max_tokens=10, ignore_eos=True),
    "a tale of two tiny adapters, told at length " * 2,
)
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("abcd"):
        make_adapter(root / name, tiny_model, seed, **{"target_modules": ["o_proj", "lm_head"]} if name == "d" else {})
    return {name: root / name for name in "abcd"}


@pytest.fixture(scope="module")
def llm(tiny_model, folders):
    with LLM(tiny_model, num_blocks=128, lora_modules=folders, max_loras=2) as llm:
        yield llm


def text_of(llm, **options):
    return llm.generate(TEXT, GREEDY, **options)[0].outputs[0].text


@pytest.fixture(scope="module")
def wanted(llm):
    texts = {name: text_of(llm, lora_name=name) for name in (*"abcd", None)}
    assert len(set(texts.values())) == 5
    return texts


def test_more_adapters_than_slots_take_turns(llm, wanted):
    names = [*"abcd", None, *"dcab", *"aadb"] * 3
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(lambda name: text_of(llm, lora_name=name), names)) == [wanted[name] for name in names]


def test_a_busy_adapter_cannot_keep_its_slot_from_an_earlier_request(tiny_model, folders, wanted):
    stop = threading.Event()

    def keep_busy():
        while not stop.is_set():
            text_of(llm, lora_name="a")

    with LLM(tiny_model, num_blocks=64, lora_modules=folders, max_loras=1) as llm, ThreadPoolExecutor(4) as threads:
        for _ in range(4):
            threads.submit(keep_busy)
        try:
            wait_until(lambda: llm.engine.stats().running)
            assert text_of(llm, lora_name="b", timeout=30) == wanted["b"]
        finally:
            stop.set()


def test_a_slow_load_holds_up_no_other_request(llm, wanted, monkeypatch):
    text_of(llm, lora_name="a"), text_of(llm, lora_name="b")
    with ThreadPoolExecutor(2) as threads:
        with Stall(monkeypatch, Lora, "store") as stall:
            waiting, hasty = (threads.submit(text_of, llm, lora_name="c", **more) for more in ({}, {"timeout": 0.3}))
            assert stall.reached.acquire(timeout=20)
            assert (text_of(llm), text_of(llm, lora_name="b")) == (wanted[None], wanted["b"]) and not waiting.done()
            assert "deadline_exceeded" in str(hasty.exception())
        assert waiting.result() == wanted["c"]


def test_the_cache_knows_an_adapter_by_its_contents(llm, folders, wanted, tmp_path):
    def run(**options):
        (output,) = llm.generate(TEXT, GREEDY, lora_request=LoRARequest("copy", 9, tmp_path, **options))
        return output.outputs[0].text, output.num_cached_tokens > 0

    shutil.copytree(folders["a"], tmp_path, dirs_exist_ok=True)
    assert run() == (wanted["a"], True)
    edit_json(tmp_path / "adapter_config.json", lora_alpha=30)
    text, cached = run()
    assert text != wanted["a"] and not cached
    assert run(load_inplace=True) == (text, True)


def test_files_that_change_behind_a_name_fail_its_requests_alone(llm, folders, wanted, tmp_path):
    shutil.copytree(folders["b"], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", lora_alpha=5)
    text_of(llm, lora_request=LoRARequest("changing", 9, tmp_path))
    shutil.copy(folders["c"] / WEIGHTS, tmp_path)
    assert [text_of(llm, lora_name=name) for name in "abcd"] == [wanted[name] for name in "abcd"]
    with pytest.raises(RequestError, match=r"'changing': .* its files have changed"):
        text_of(llm, lora_name="changing")
    assert text_of(llm, lora_name="a") == wanted["a"]


def change_tensors(change):
    def spoil(folder):
        change(tensors := load_file(folder / WEIGHTS))
        save_file(tensors, folder / WEIGHTS)

    return spoil


def change_config(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


FIRST = "base_model.model.model.layers.0.self_attn.o_proj."


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        ({"use_dora": True, "target_modules": ["embed_tokens"]}, "lacks DoRA on an embedding"),
        ({"modules_to_save": ["norm"]}, "no part of LoRA or of a classifier's head"),
        ({"r": 32}, "its rank, 32, is above max_lora_rank, which is 16"),
        ({"init_lora_weights": "pissa"}, "'pissa' changes the base"),
        ({"hidden_size": 32}, r"another base model .* there and \[\d+, 64\] here"),
        ({"num_hidden_layers": 6}, "another base model, .* it has layers.5"),
        (change_config(peft_type="IA3"), "peft_type"),
        (change_config(bias="all"), "bias"),
        (change_config(r=2), "of rank 2, as its config says"),
        (change_config(rank_pattern={"(": 2}), "the pattern '\\(' cannot be used"),
        (change_tensors(lambda t: t.pop(FIRST + "lora_B.weight")), "needs a lora_A and a lora_B"),
        (change_tensors(lambda t: t[FIRST + "lora_B.weight"].fill_(torch.nan)), "not finite"),
        (
            change_tensors(lambda t: t.update({FIRST + "lora_magnitude_vector": torch.ones(64)})),
            "lora_magnitude_vector tensors do not fit use_dora",
        ),
        (change_tensors(lambda t: t["base_model.model.lm_head.base_layer.weight"][7].add_(1)), "lm_head that is not"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"version https://git-lfs"), "truncated"),
        (lambda folder: (folder / WEIGHTS).unlink(), "has no adapter_model.safetensors"),
        (lambda folder: shutil.rmtree(folder), "is not a folder"),
    ],
    ids=range(17),
)
def test_an_adapter_that_cannot_be_served_is_refused_by_name(llm, tiny_model, folders, wanted, tmp_path, spoil, cause):
    folder = tmp_path / "adapter"
    if callable(spoil):
        spoil(shutil.copytree(folders["d"], folder))
    elif spoil.keys() & {"hidden_size", "num_hidden_layers"}:
        make_adapter(folder, make_checkpoint(tmp_path / "other", **spoil))
    else:
        make_adapter(folder, tiny_model, **spoil)
    with pytest.raises(InvalidRequest, match=f"the adapter 'bad' is refused: .*{cause}"):
        text_of(llm, lora_request=LoRARequest("bad", 1, folder))
    assert text_of(llm, lora_name="d") == wanted["d"]


def test_an_older_bin_file_gives_the_same_text(llm, folders, wanted, tmp_path):
    shutil.copy(folders["a"] / "adapter_config.json", tmp_path)
    torch.save(load_file(folders["a"] / WEIGHTS), tmp_path / "adapter_model.bin")
    assert text_of(llm, lora_request=LoRARequest("bin", 1, tmp_path)) == wanted["a"]


@pytest.mark.parametrize(("with_base", "stages"), [(False, 1), (True, 1), (False, 2)])
def test_a_folder_that_holds_an_adapter_serves_the_adapted_model(
    tiny_model, folders, wanted, tmp_path, with_base, stages
):
    for source in [folders["a"]] + [tiny_model] * with_base:
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    with LLM(tmp_path, num_blocks=16, pipeline_parallel_size=stages) as llm:
        assert text_of(llm) == wanted["a"]
        with pytest.raises(InvalidRequest, match="enable_lora"):
            text_of(llm, lora_request=LoRARequest("b", 1, folders["b"]))
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="./gone")
    (tmp_path / "config.json").unlink(missing_ok=True)
    with pytest.raises(LoadError, match=r"its base model cannot be had .*gone"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora_modules": ["no-path"]}, "must be NAME=PATH"),
        ({"lora_modules": ["a=./x", "a=./y"]}, "given twice"),
        ({"lora_modules": ["a=./gone"]}, "lora_modules: the adapter 'a' is refused"),
        ({"enable_lora": True, "model_impl": "transformers"}, "LoRA: needs a native family"),
    ],
    ids=range(4),
)
def test_bad_settings_stop_the_start(tiny_model, settings, cause):
    with pytest.raises(LoadError, match=cause):
        LLM(tiny_model, num_blocks=8, **settings)


def test_the_gateway_lists_chooses_loads_and_unloads(tiny_model, folders, wanted):
    modules = f"a={folders['a']}", json.dumps({"name": "b", "path": str(folders["b"]), "base_model_name": "x"})
    flags = "--enable-lora", "--max-model-len=131072", "--allow-long-max-model-len", "--lora-modules", *modules
    with halimede_serve(tiny_model, *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as server:
        client, base = openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0), str(tiny_model)

        def complete(model, max_tokens=10, **options):
            more = {"temperature": 0, "max_tokens": max_tokens, "extra_body": {"ignore_eos": True}, **options}
            return client.completions.create(model=model, prompt=TEXT, **more)

        def post(action, **body):
            return fetch(f"{server.url}/v1/{action}_lora_adapter", body)

        assert [(card.id, card.parent) for card in client.models.list()] == [(base, None), ("a", base), ("b", base)]
        assert (complete("b").model, complete("b").choices[0].text) == ("b", wanted["b"])
        assert complete(base).choices[0].text == wanted[None]
        with pytest.raises(openai.NotFoundError, match="'a', 'b'"):
            complete("c")
        assert post("load", lora_name="c", lora_path=str(folders["c"]))[0] == 200
        assert complete("c").choices[0].text == wanted["c"]
        assert "load_inplace" in post("load", lora_name="c", lora_path=str(folders["d"]))[1]
        assert post("load", lora_name="c", lora_path=str(folders["d"]), load_inplace=True)[0] == 200
        assert complete("c").choices[0].text == wanted["d"]
        assert post("load", lora_name="e", lora_path="/nowhere")[0] == post("unload", lora_name="e")[0] == 400

        with ThreadPoolExecutor(1) as thread:
            with complete("c", 10**5, stream=True) as chunks:
                next(chunks)
                assert 'running_lora_adapters="c"' in fetch(f"{server.url}/metrics")[1]
                unloading = thread.submit(post, "unload", lora_name="c")
                wait_until(lambda: "c" not in [card.id for card in client.models.list()])
                assert all(next(chunks) for _ in range(20)) and not unloading.done()
            assert unloading.result()[0] == 200
        with pytest.raises(openai.NotFoundError):
            complete("c")


def test_tritons_own_files_and_parameter(tiny_model, folders, wanted, tmp_path):
    repository = write_repository(tmp_path, model=tiny_model, enable_lora="true", **LONG_CONTEXT)
    shutil.copytree(folders["b"], version := repository / "tiny/1/beside")
    (version.parent / "multi_lora.json").write_text(json.dumps({"a": str(folders["a"]), "b": "beside"}))
    with tritonserver(repository) as server:

        def text(name):
            parameters = {"temperature": 0, "max_tokens": 10, "ignore_eos": True, "lora_name": name}
            (response,) = ask(server, text_input=TEXT, exclude_input_in_output=True, sampling_parameters=parameters)
            return response["text_output"][0].decode()

        assert [text(name) for name in ("a", "b", None)] == [wanted["a"], wanted["b"], wanted[None]]
        with pytest.raises(Failed, match="lora_name: there is no adapter 'z'"):
            text("z")
        with pytest.raises(Failed, match="allow_runtime_lora_updating"):
            ask(server, halimede_request={"version": 1, "op": "adapter", "lora_name": "a"})


def test_a_training_loop_always_samples_the_policy_that_it_saved_last(llm, folders, wanted, tmp_path):
    for number, name in ((1, "a"), (2, "b"), (2, "c")):  # with a new id, and without
        shutil.copytree(folders[name], tmp_path, dirs_exist_ok=True)
        assert text_of(llm, lora_request=LoRARequest("policy", number, tmp_path)) == wanted[name]
    steps = [LoRARequest("policy", number, folders[name]) for number, name in enumerate("ab", 3)]
    outputs = llm.generate([TEXT] * 2, GREEDY, lora_request=steps)
    assert [output.outputs[0].text for output in outputs] == [wanted["a"], wanted["b"]]


def test_an_upgrade_keeps_what_clients_have_added_or_replaced(tiny_model, folders, wanted):
    settings = {"num_blocks": 16, "lora_modules": [f"first={folders['a']}"]}
    with LLM(tiny_model, **settings) as old, LLM(tiny_model, **settings) as new:
        old.frontend.adapters.add("first", str(folders["b"]), replace=True)
        old.frontend.adapters.add("second", str(folders["a"]))
        new.frontend.adapters.take_over(old.frontend.adapters)
        assert [text_of(new, lora_name=name) for name in ("first", "second")] == [wanted["b"], wanted["a"]]
