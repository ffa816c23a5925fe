"""Describes what a Halimede offers, by public means alone, so that the same code reads a release and main.

`python -m tests.release.surface`, with a release on the import path, rewrites the files in `stored/`.
"""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import io
import json
import os
import random
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.checkpoints import write_tokenizer
from tests.servers import ROOT, fetch, halimede_serve

STORED = Path(__file__).with_name("stored")
COMMANDS = ("serve", "generate", "chat", "bench", "eval", "verify", "cards", "doctor", "repository", "setup")
MODULES = ("halimede.benchmarks.sharding", "halimede.benchmarks.handler", "halimede.measure.gpu_check")
SCRIPTS = ("client/client_stream.py", "client/infer_client.py", "client/submit.py")

_HELLO = [{"role": "user", "content": "hello"}]
_SEEDED = {"max_tokens": 6, "seed": 7, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.1, "n": 2}
ROUTES = {
    "/health": None,
    "/models": None,
    "/v1/models": None,
    "/v1/models/tiny": None,
    "/v1/completions": {"prompt": "hello there", "logprobs": 2, "echo": True, **_SEEDED},
    "/v1/chat/completions": {"messages": _HELLO, "logprobs": True, "top_logprobs": 2, **_SEEDED},
    "/chat/completions": {"messages": _HELLO, "return_token_ids": True, **_SEEDED},
    "/tokenize": {"prompt": "hello there", "return_token_strs": True},
    "/detokenize": {"tokens": [300, 400]},
}
CALLS = {
    "describe": {"memory": True},
    "tokenize": {"messages": _HELLO, "return_pieces": True},
    "detokenize": {"token_ids": [300, 400], "skip_special_tokens": True},
    "cancel": {"call_id": "0123456789abcdef"},
    "generate": {
        "prompts": ["hello there", [5, 6, 7]],
        "sampling": {"logprobs": 1, "prompt_logprobs": 1, **_SEEDED},
        "return_prompt": True,
        "priority": 1,
        "timeout": 600,
        "cache_salt": "salt",
        "call_id": "fedcba9876543210",
    },
}
_VARYING = ("id", "created", "memory_bytes", "stats", "halimede_version", "prompt_tokens_details", "cached_tokens")


def write_model(folder):
    """A tiny Llama whose weights depend on no library's random numbers."""
    import torch
    from safetensors.torch import save_file

    parts = {"self_attn.q_proj": (64, 64), "self_attn.k_proj": (32, 64), "self_attn.v_proj": (32, 64)}
    parts |= {"self_attn.o_proj": (64, 64), "mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64)}
    parts |= {"mlp.down_proj": (64, 96), "input_layernorm": (64,), "post_attention_layernorm": (64,)}
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in parts.items()}
    shapes |= {"model.embed_tokens": (1000, 64), "lm_head": (1000, 64), "model.norm": (64,)}
    draw, weights = random.Random(0).random, {}
    for name, shape in shapes.items():
        values = torch.tensor([draw() - 0.5 for _ in range(torch.Size(shape).numel())]).view(shape)
        weights[f"{name}.weight"] = (values * 0.7 + (len(shape) == 1)).bfloat16()
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    sizes = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    config = {"model_type": "llama", "dtype": "bfloat16", "eos_token_id": 2, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def programs():
    """The arguments of every command, module and script."""
    found = {name: _arguments(runpy.run_module, "halimede.cli", name) for name in COMMANDS}
    found |= {name: _arguments(runpy.run_module, name) for name in MODULES}
    return found | {name: _arguments(runpy.run_path, str(ROOT / name)) for name in SCRIPTS}


def _arguments(run, program, *words):
    parsers, own = [], {name: value for name, value in os.environ.items() if not name.startswith("HALIMEDE_")}
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", lambda parser: parsers.append(parser)),
        mock.patch.object(sys, "argv", [program, *words, "--help"]),
        mock.patch.dict(os.environ, own, clear=True),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        sys.modules.pop(program, None)
        run(program, run_name="__main__")
    (parser,) = parsers
    found, places = {}, iter(range(100))
    for action in parser._actions:
        about = f"values {action.nargs}, default {action.default}" + ", required" * action.required
        for name in action.option_strings or [f"argument {next(places)}"]:
            found[name] = about
            found |= {f"{name} {choice}": "a choice" for choice in action.choices or ()}
    return found


def python_names():
    import halimede

    found = {name: _described(getattr(halimede, name)) for name in halimede.__all__}
    client = runpy.run_path(str(ROOT / "client/infer_client.py"))
    return found | {f"infer_client.{name}": _described(client[name]) for name in client["__all__"]}


def _described(thing):
    if not inspect.isclass(thing):
        return _parameters(thing)
    if issubclass(thing, enum.Enum):
        return {member.name: member.value for member in thing}
    found = {f"is a {base.__name__}": True for base in thing.__mro__[1:] if base.__module__ == "builtins"}
    for base in thing.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("halimede") else ():
            if name.startswith("_") and name not in ("__init__", "__call__", "__enter__", "__exit__"):
                continue
            if inspect.isfunction(member) or isinstance(member, property):
                found.setdefault(name, "property" if isinstance(member, property) else _parameters(member))
    if dataclasses.is_dataclass(thing):
        found["fields"] = {field.name: place for place, field in enumerate(dataclasses.fields(thing))}
    elif hasattr(thing, "model_fields"):
        found["fields"] = thing().model_dump()
    return found


def _parameters(function):
    found = {"required": []}
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = f"at {place}" if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else each.kind.name
        found[each.name] = where if each.default is each.empty else f"{where}, default {each.default!r}"
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            found["required"].append(each.name)
    return found


def serve(folder):
    """A server of `write_model`'s checkpoint, which lies in folder/tiny."""
    return halimede_serve("tiny", "--kv-cache-dtype", "float32", cwd=folder)


def served(server):
    """A server's tensors and metrics, and its answers on every route and to every call."""
    answers = {route: _steady(json.loads(fetch(server.url + route, body)[1])) for route, body in ROUTES.items()}
    calls = {op: _steady(call(server, "tiny", op=op, **fields)) for op, fields in CALLS.items()}
    model = json.loads(fetch(f"{server.http}/v2/models/tiny")[1])
    tensors = {
        f"{side} {t['name']}": f"{t['datatype']} {t['shape']}" for side in ("inputs", "outputs") for t in model[side]
    }
    text = fetch(f"{server.url}/metrics")[1]
    metrics = dict(re.findall(r"^# TYPE (halimede_\w+) (\w+)", text, re.MULTILINE))
    metrics |= {f"outcome {name}": "label" for name in re.findall(r'outcome="(\w+)"', text)}
    return {"routes": answers, "calls": calls, "tensors": tensors, "metrics": metrics}


def call(server, model, **fields):
    body = {"halimede_request": json.dumps({"version": 1, **fields})}
    status, text = fetch(f"{server.http}/v2/models/{model}/generate", body)
    assert status == 200, text
    return json.loads(json.loads(text)["halimede_response"])


def _steady(value):
    """Values that change from run to run give way to their shape."""
    if isinstance(value, list):
        return [_steady(each) for each in value]
    if not isinstance(value, dict):
        return value
    varies = {name for name in _VARYING if name != "id" or isinstance(value.get(name), str)}
    return {name: shape(each) if name in varies else _steady(each) for name, each in value.items()}


def shape(value):
    """The keys and types of some JSON."""
    if isinstance(value, dict):
        return {name: shape(each) for name, each in value.items()}
    if isinstance(value, list):
        return [shape(each) for each in value[:1]]
    return "number" if type(value) in (int, float) else type(value).__name__


def lost(old, new, path=""):
    """Where `new` breaks with `old`. Further keys are no break."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}/{name} is gone" for name in old if name not in new]
        return gone + [each for name in old if name in new for each in lost(old[name], new[name], f"{path}/{name}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [each for at, pair in enumerate(zip(old, new, strict=True)) for each in lost(*pair, f"{path}/{at}")]
    same = abs(old - new) < 1e-4 if isinstance(old, float) and isinstance(new, float) else old == new
    return [] if same else [f"{path} was {old!r:.80}, and is {new!r:.80}"]


def halimede(*words, cwd):
    command = [sys.executable, "-m", "halimede.cli", *map(str, words)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def trace(server, folder):
    flags = ["--url", server.grpc, "--req_num", "2", "--prompt_seed", "0", "--max_output_len", "8", "--ignore_eos"]
    subprocess.run([sys.executable, ROOT / "client/submit.py", *flags], cwd=folder, check=True, capture_output=True)
    return Path(folder, "trace.json")


def _store(folder):
    import halimede as package

    shutil.rmtree(STORED / "repository", ignore_errors=True)
    flags = ["--max-model-len", "256", "--quantization", "int8", "--speculative-tokens", "2", "--top-k", "5"]
    halimede("repository", "tiny", STORED / "repository", *flags, cwd=folder)  # before the folder exists: no path
    write_model(folder / "tiny")
    shutil.copy(Path(package.__file__).parents[2] / "configs/cards/MetaX_c-500.yaml", STORED / "card.yaml")
    (STORED / "card.txt").write_text(halimede("cards", "card.yaml", cwd=STORED))
    (folder / "prompts.txt").write_text("hello there\nthe sea\n")
    with serve(folder) as server:
        surface = served(server)
        plan = ["--prompts", "prompts.txt", "--max-tokens", "3", "--concurrency", "2"]
        halimede("verify", "tiny", *plan, "--record", STORED / "recording.json", cwd=folder)
        halimede("verify", "--sut", server.url, "--ref", STORED / "recording.json", cwd=folder)
        shutil.copy(folder / "verify.json", STORED / "result.json")
        shutil.copy(trace(server, folder), STORED / "trace.json")
    (STORED / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _store(Path(scratch))
