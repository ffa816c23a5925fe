import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from halimede import cli
from tests.checkpoints import edit_json, make_checkpoint
from tests.servers import halimede_serve


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=3, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def server(model):
    with halimede_serve(model, "--kv-cache-dtype", "float32", "--repetition-penalty", "3", "--api-key", "k") as server:
        yield server


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verify(*words):
    """The exit status, the result, and the checks that failed."""
    status = cli.main(["verify", *map(str, words)])
    with open("verify.json", encoding="utf-8") as file:
        result = json.load(file)
    return status, result, {check["name"] for check in result["checks"] if check["passed"] is False}


def test_a_server_passes_against_transformers_and_its_recording(model, server):
    status, result, _ = verify(model, "--sut", server.grpc, "--max-tokens", 6, "--record", "ref.json")
    assert (status, result["precision"], result["plan"]["api"]) == (0, "float32", "chat")
    assert result["summary"]["identical_under_load"] == result["summary"]["prompts"] == 12
    status, again, _ = verify("--ref", "ref.json", "--sut", server.url, "--sut-api-key", "k", "--precision", "float32")
    assert status == 0 and again["checks"] == result["checks"]


@pytest.mark.long
def test_a_card_launches_two_ranks_that_pass_against_one(model, server, tmp_path):
    (tmp_path / "card.yaml").write_text(
        "api: completion\nlang: zh\nmax_tokens: 4\ntemperature: 0.7\n"
        "sut_config: {values: {command: [vllm, serve, /model, --port, '80', -tp, '2', --api-key, secret]}}\n"
    )
    status, result, _ = verify(model, "--card", "card.yaml", "--ref", server.grpc, "--sut=--no-triton")
    assert (status, result["summary"]["prompts"], result["plan"]["sampling"]) == (0, 5, {"temperature": 0.7})
    assert "-tp 2" in result["sut"]["source"] and set(result["summary"]["speed_ratio"]) == {"alone", "loaded"}
    assert "secret" not in (tmp_path / "verify.html").read_text() + (tmp_path / "verify.json").read_text()


def wrong_rope_base(model):
    edit_json(model / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 20000.0})


def damaged_layer(model):
    weights = load_file(model / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"][:, :16] = 0
    save_file(weights, model / "damaged.safetensors", {"format": "pt"})
    (model / "damaged.safetensors").replace(model / "model.safetensors")


@pytest.mark.parametrize("spoil", [wrong_rope_base, damaged_layer])
def test_another_checkpoint_fails_even_the_loosest_thresholds(model, server, tmp_path, spoil):
    spoil(shutil.copytree(model, tmp_path / "other"))
    flags = ["--max-tokens", 2, "--lang", "zh", "--precision", "int8"]
    status, result, failed = verify("--sut", server.grpc, "--ref", "transformers other", *flags)
    assert (status, result["verdict"]) == (1, "fail") and {"top1_agreement", "mean_error"} <= failed


def test_a_prompt_that_is_too_long_leaves_no_verdict(server, tmp_path):
    (tmp_path / "prompts.txt").write_text("short\n" + "长" * 800, encoding="utf-8")
    status, result, failed = verify("--sut", server.grpc, "--ref", server.grpc, "--prompts", "prompts.txt")
    assert (status, failed) == (2, set()) and "fill the context of 2048" in result["problems"][0]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "--sut: model: give a checkpoint"),
        (["m", "--sut=--tensor-paralel-size=2"], "does not take --tensor-paralel-size=2"),
        (["m", "--sut=--dtype int4"], "--sut: dtype: "),
        (["m", "--sut", "transformers"], "only the reference can be"),
        (["m", "--ref", "transformers -tp 2"], "does not apply to transformers"),
        (["m", "--ref", "gone.json"], "gone.json: No such file"),
        (["m", "--ref", "gone.json", "--lang", "en"], "already recorded"),
        (["m", "--ref", "verify.json"], "must name different files"),
    ],
)
def test_mistakes_show_before_anything_starts(capsys, words, cause):
    assert cli.main(["verify", *words]) == 2
    assert cause in capsys.readouterr().err
