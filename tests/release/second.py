"""What version 0.2 added to the first release's surface.

`python -m tests.release.second`, with that version on the import path, rewrites the files in `stored_0_2/`.
"""

import json
import random
import re
import runpy
import shutil
import tempfile
from pathlib import Path

from tests.release import surface
from tests.release.surface import _HELLO, _arguments, _steady, halimede, shape
from tests.servers import fetch, halimede_serve, tritonserver

STORED = Path(__file__).with_name("stored_0_2")
GREEDY = {"model": "tiny", "temperature": 0}
TOOL = {"name": "now", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
FORCED = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required", "parallel_tool_calls": False}
PAIRS = {"query": "the sea", "documents": ["hello there", "the sea"], "top_n": 1}
GENERATING = {  # in this order
    **dict.fromkeys(("/live", "/ping", "/version", "/load", "/get_load")),
    "/v1/chat/completions": {"messages": _HELLO, "include_reasoning": True, "max_tokens": 60, **FORCED, **GREEDY},
    "/v1/responses": {"input": "hello", "max_output_tokens": 4, **GREEDY},
    "/v1/messages": {"messages": _HELLO, "max_tokens": 4, **GREEDY},
    "/v1/messages/count_tokens": {"model": "tiny", "messages": _HELLO},
    "/v1/completions/render": {"prompt": "hello", **GREEDY},
    "/v1/chat/completions/render": {"messages": _HELLO, **GREEDY},
    "/v1/responses/render": {"input": "hello", **GREEDY},
    "/v1/load_lora_adapter": {"lora_name": "tuned", "lora_path": "tuned"},
    "/v1/models": None,
    "/v1/completions": {"prompt": "hello", "max_tokens": 6, "logprobs": 0, **GREEDY, "model": "tuned"},
    "/v1/unload_lora_adapter": {"lora_name": "tuned"},
}
EMBEDDING = {
    **{route: {"input": ["hello there"]} for route in ("/v1/embeddings", "/embeddings")},
    **{route: {"text_1": "the sea", "text_2": ["hello there"]} for route in ("/score", "/v1/score")},
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), PAIRS),
}
_VARYING = ("created_at", "completed_at", "request_id", "version")
BATCH = ["run-batch", "-i", STORED / "requests.jsonl", "--model", "tiny", "-o"]


def write_files(folder):
    """The first release's tiny model, and an adapter for it."""
    import torch
    from safetensors.torch import save_file

    surface.write_model(folder / "tiny")
    draw, module = random.Random(1).random, "base_model.model.model.layers.0.self_attn.o_proj"
    a, b = torch.tensor([draw() - 0.5 for _ in range(256)]).chunk(2)
    (folder / "tuned").mkdir()
    tensors = {f"{module}.lora_A.weight": a.view(2, 64).clone(), f"{module}.lora_B.weight": b.view(64, 2).clone()}
    save_file(tensors, folder / "tuned/adapter_model.safetensors")
    (folder / "tuned/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    return folder


def programs():
    return surface.programs() | {c: _arguments(runpy.run_module, "halimede.cli", c) for c in ("split", "run-batch")}


def steady(value):
    if isinstance(value, dict):
        return {name: shape(each) if name in _VARYING else steady(each) for name, each in value.items()}
    return list(map(steady, value)) if isinstance(value, list) else value


def answers(server, routes):
    found = {route: fetch(server.url + route, body) for route, body in routes.items()}
    assert all(status == 200 for status, _ in found.values()), found
    return {route: steady(_steady(json.loads(text or "null"))) for route, (_, text) in found.items()}


def served(folder):
    """Each kind of model's answers, and the metrics."""

    def serve(*flags):
        return halimede_serve("tiny", "--served-model-name=tiny", "--kv-cache-dtype=float32", *flags, cwd=folder)

    with serve("--enable-lora", "--allow-runtime-lora-updating") as server:
        found = {"generating": answers(server, GENERATING)}
        found["metrics"] = dict(re.findall(r"^# TYPE ((?!nv_)\S+) (\w+)", fetch(f"{server.url}/metrics")[1], re.M))
    with serve("--no-triton", "--convert=embed") as server:
        found["embedding"] = answers(server, EMBEDDING)
    with serve("--no-triton", "--convert=classify", "--hf-overrides.classifier_from_token+", "a,b") as server:
        return found | {"classifying": answers(server, {"/classify": {"input": "hello"}, "/rerank": PAIRS})}


def repository(folder):
    """The stored repository's tensors, and its answer through the adapter that it lists."""
    with tritonserver(STORED / "repository", cwd=folder, env={"PYTHONDONTWRITEBYTECODE": "1"}) as triton:
        found = {}
        for name in ("tiny", "ensemble", "tensorrt_llm"):
            model = json.loads(fetch(f"{triton.http}/v2/models/{name}")[1])
            for side in ("inputs", "outputs"):
                found |= {f"{name} {side} {t['name']}": f"{t['datatype']} {t['shape']}" for t in model[side]}
        request = {"prompts": ["hello"], "lora_name": "tuned", "sampling": {"max_tokens": 6, "temperature": 0}}
        return found | {"answer": _steady(surface.call(triton, "tiny", op="generate", **request))}


def _store(folder):
    shutil.rmtree(STORED, ignore_errors=True)
    flags = ["--enable-lora", "--tensorrt-llm=batched", "--kv-cache-dtype=float32"]
    halimede("repository", "tiny", STORED / "repository", *flags, cwd=folder)  # before the folder exists: no path
    (STORED / "repository/tiny/1/multi_lora.json").write_text('{"tuned": "tuned"}\n')
    write_files(folder)
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "hi", "max_tokens": 3}}
    (STORED / "requests.jsonl").write_text(json.dumps(line) + "\n")
    halimede(*BATCH, STORED / "results.jsonl", cwd=folder)
    found = {"programs": programs(), "python": surface.python_names(), "repository": repository(folder)}
    (STORED / "surface.json").write_text(json.dumps(found | {"served": served(folder)}, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _store(Path(scratch))
