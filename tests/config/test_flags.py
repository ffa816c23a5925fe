import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from halimede import cli
from halimede.config.engine import EngineConfig
from halimede.config.flags import engine_config
from halimede.protocol.errors import LoadError
from tests.servers import ROOT

CARDS = ROOT.parent / "shared/samples/cards.jsonl"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("MAX_MODEL_LEN", "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "HALIMEDE_HOST"):
        monkeypatch.delenv(name, raising=False)


def settings(line):
    return engine_config(cli.parse(["serve", *shlex.split(line)])).model_dump(exclude_unset=True)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--served-model-name llm --max-model-len 4096", {"served_model_name": "llm", "max_model_len": 4096}),
        ("--dtype half --kv-cache-dtype int8", {"dtype": "float16", "kv_cache_dtype": "int8"}),
        ("--gpu-memory-utilization 0.95 --enforce-eager", {"gpu_memory_utilization": 0.95, "enforce_eager": True}),
        ("--trust-remote-code --load-format dummy", {"trust_remote_code": True, "load_format": "dummy"}),
        ("-tp 2 -pp 3 -dp 4", {"tensor_parallel_size": 2, "pipeline_parallel_size": 3, "data_parallel_size": 4}),
        ("--tensor-parallel-size=2 --data-parallel-size 3", {"tensor_parallel_size": 2, "data_parallel_size": 3}),
        ("--max-num-seqs 8 --max-num-batched-tokens 2K", {"max_num_seqs": 8, "max_num_batched_tokens": 2048}),
        ("--max_model_len 1.5k --pipeline_parallel_size=2", {"max_model_len": 1500, "pipeline_parallel_size": 2}),
        ("--no-enable-prefix-caching --block-size 32", {"enable_prefix_caching": False, "block_size": 32}),
        ("--enable-prefix-caching --quantization int8", {"enable_prefix_caching": True, "quantization": "int8"}),
        ("--chat-template t.jinja --api-key k", {"chat_template": "t.jinja"}),
        ("--device cpu --tp 2 --pp 2", {"device": "cpu", "tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("--node-rank 1 --master-addr a --master-port 9", {"node_rank": 1, "master_addr": "a", "master_port": 9}),
        ("--max-batch-size 4 --max-new-tokens 7", {"max_num_seqs": 4, "max_new_tokens": 7}),
        ("--temperature 0 --top-p 0.8 --top-k 1", {"temperature": 0, "top_p": 0.8, "top_k": 1}),
        ("--attn flash-attn --enable-paged-attn --backend cpp --warmup", {"attn": "flash-attn", "block_size": 256}),
        ("--enable-graph", {"enforce_eager": False}),
        ("--num-blocks 10", {"num_blocks": 160}),  # InfiniLM's 256 tokens each
        ("--num-blocks 10 --block-size 16", {"num_blocks": 10, "block_size": 16}),
        ("--device-ids '0,1;10,11'", {"device_ids": ((0, 1), (10, 11))}),
    ],
)
def test_flags_state_their_settings(line, expected):
    assert settings(f"m {line}") == settings(f"{line} --model m") == {"model": "m", **expected}


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("", "model: give"),
        ("m --model n", "given twice"),
        ("m --max-model-len many", "max_model_len"),
        ("m --gpu-memory-utilization nan", "gpu_memory_utilization"),
        ("m --block-size 24", "block_size"),
        ("m --quantization bitsandbytes", "quantization.*int8"),
        ("m -tp 0", "tensor_parallel_size"),
        ("m --device-ids 0-3", "device_ids"),
    ],
)
def test_a_bad_value_is_named(line, named):
    with pytest.raises(LoadError, match=named):
        settings(line)


@pytest.mark.parametrize("line", ["--max-num 5", "--enable-magic", "--port 70000"])
def test_an_unknown_or_ambiguous_flag_is_refused(line, capsys):
    with pytest.raises(SystemExit):
        settings(f"m {line}")
    assert line.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_environment_gives_defaults(monkeypatch):
    assert cli.parse(["serve", "m"]).host == "127.0.0.1"
    for name, value in {"MAX_MODEL_LEN": "99", "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "HALIMEDE_HOST": "::1"}.items():
        monkeypatch.setenv(name, value)
    assert settings("m") == {"model": "m", "max_model_len": 99, "allow_long_max_model_len": True}
    assert settings("m --max-model-len 50")["max_model_len"] == 50
    assert cli.parse(["serve", "m"]).host == "::1"


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as end:
        cli.main([command, "--help"])
    assert end.value.code == 0 and f"halimede {command}" in capsys.readouterr().out


@pytest.mark.skipif(not CARDS.exists(), reason="needs the sample cards")
def test_every_card_line_parses_to_what_it_states(monkeypatch):
    cards = [json.loads(line) for line in CARDS.read_text(encoding="utf-8").splitlines()]
    assert cards
    for launch in (card[side] for card in cards for side in ("sut", "ref")):
        words = launch["command"][launch["command"].index("/model") :]
        with monkeypatch.context() as patch:
            for name, value in launch.get("env", {}).items():
                patch.setenv(name, value)
            args = cli.parse(["serve", *words])
            config = engine_config(args)
        stated = dict(zip(words, [*words[1:], ""], strict=True))
        assert args.port == int(stated["--port"])
        assert config.model_dump() == dict(
            EngineConfig(model="/model").model_dump(),
            served_model_name=stated["--served-model-name"],
            max_model_len=int(stated["--max-model-len"]),
            dtype=stated.get("--dtype", "auto"),
            gpu_memory_utilization=float(stated.get("--gpu-memory-utilization", 0)) or None,
            tensor_parallel_size=launch["gpu_num"],
            enforce_eager="--enforce-eager" in stated,
            trust_remote_code="--trust-remote-code" in stated,
            allow_long_max_model_len="VLLM_ALLOW_LONG_MAX_MODEL_LEN" in launch.get("env", {}),
        )


def test_a_command_logs_in_the_same_format_as_its_backend(tmp_path):
    command = [sys.executable, "-m", "halimede.cli", "repository", "m", tmp_path, "--async-scheduling"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("LOGURU")}
    log = subprocess.run(command, capture_output=True, text=True, env=plain, check=True).stderr
    assert re.match(r"[\d-]+ [\d:]+ INFO These flags have no effect", log), log
