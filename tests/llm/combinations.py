"""Draws features together, and holds each request to its solo run."""

import functools
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from halimede import LoadError, SamplingParams
from halimede.engine import offload
from halimede.protocol.cache import blocks_needed
from tests.adapters import make_adapter
from tests.checkpoints import load_oracle, make_checkpoint, trained
from tests.heads import write_head
from tests.models.ranks import llm_on_threads, open_ranks
from tests.pictures import conversation, load_image_oracle, make_image_checkpoint, noise

STORED, SEEING = (
    ["gguf", "W4A16", "NVFP4A16"],
    ["qwen3_5", "gemma3", "idefics3"],
)  # recurrent, windowed and full, with images
LATER = ["nemotron_h", "glm_moe_dsa", "gemma4_text", "llama4_text", "granitemoehybrid", "deepseek_v32", "minimax_m2"]
LATER += ["glm4_moe_lite", "deepseek_v4"]
CHOICES = {
    "model": ["llama", "gemma3_text", "deepseek_v3", "qwen3_next", "gpt_oss", *STORED, *SEEING, *LATER],
    "quantization": [None, "int8", "int4", "fp8"],
    "kv_cache_dtype": ["auto", "int8"],  # both go with the host's matrix unit, if it has one
    "adapters": [False, True, True],
    "draft": [None, "ngram", "model", "self", "eagle3", "dflash"],
    "tp": [1, 2],
    "pp": [1, 2],
    "enable_expert_parallel": [False, True],
    "swap_space": [0, 0.01],
    "max_num_batched_tokens": [19, 64, 512],
    "tier": [None, "host", "disk"],
    "update": [False, True],
    "sleep": [None, 1, 2],
    "tenants": [False, True],
    "products": ["auto", "auto", "float32"],
}
LONGEST = 200
GRAMMARS = [{"regex": "(ab|cd ){30}"}, {"json": {"type": "array", "items": {"enum": [1, "x"]}, "minItems": 20}}]
WORDS = ["moon", "sea", "of", "far", "blue"]


def file_maker(family, tmp_path_factory):
    """A model, and two adapters for it."""

    @functools.cache
    def make(kind):
        folder, load, targets = tmp_path_factory.mktemp(kind), load_oracle, r".*\.(o_proj|out_proj|q_proj|q_b_proj)"
        # PEFT refuses the first for Mamba-2, and DeepSeek-V4 has other names
        targets = {"nemotron_h": r".*\.[oq]_proj", "deepseek_v4": "lm_head"}.get(kind, targets)
        if kind in SEEING:
            model = base = make_image_checkpoint(folder, kind)
            load, targets = load_image_oracle, rf".*(language|text)_model{targets}"
        elif kind in STORED:
            from tests.models.quantized.conftest import SHAPE  # a GPU machine may lack these producers
            from tests.models.quantized.producers import compressed_tensors, write_gguf

            base = make_checkpoint(folder / "base", **SHAPE)
            model = (
                write_gguf(base, folder / "q", "Q4_0") if kind == "gguf" else compressed_tensors(base, folder, kind)
            )[0]
        else:
            model = base = family(kind)[0]
        adapters = {name: tmp_path_factory.mktemp("adapter") for name in "ab"}
        for seed, path in enumerate(adapters.values()):
            make_adapter(path, base, seed, load=load, target_modules=targets)
            tensors = load_file(
                file := path / "adapter_model.safetensors"
            )  # a copy of the head rules out other weights
            save_file({name: each.clone() for name, each in tensors.items() if "lora_" in name}, file)
        return model, adapters

    return make


def draw(seed, count, choices=CHOICES):
    """Each choice comes up equally often, and they are shuffled apart."""
    rng = random.Random(seed)
    columns = [rng.sample((values * count)[:count], count) for values in choices.values()]
    return [dict(zip(choices, row, strict=True)) for row in zip(*columns, strict=True)]


def refusal(drawn):
    if drawn["draft"] == "self" and (drawn["model"] in STORED or drawn["quantization"] == "int4"):
        return "self_draft: the model is quantized already"
    if drawn["draft"] in ("eagle3", "dflash") and drawn["model"] == "nemotron_h":
        return "Nemotron-H takes no draft head"
    return "quantization: .* contradicts" if drawn["model"] in STORED and drawn["quantization"] else None


def make_request(rng, drawn, opening, tokens):
    parts = [opening * rng.randrange(2) + " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))]
    parts += [noise(40, 8, rng.randrange(2))] * (drawn["model"] in SEEING and rng.random() < 0.6)
    sampling = {"max_tokens": tokens, "logprobs": 1, "seed": rng.randrange(99), "temperature": rng.choice([0, 0.8])}
    repeating = {"ignore_eos": True, "logit_bias": {5: 30, 6: 28}}  # so that drafts are right
    penalised = {"ignore_eos": True, "repetition_penalty": 1.2}
    sampling |= rng.choice([repeating, repeating, penalised, {"structured_outputs": rng.choice(GRAMMARS)}])
    adapter = rng.choice([None, "a", "b"]) if drawn["adapters"] else None
    return conversation(*rng.sample(parts, len(parts))), SamplingParams(**sampling), adapter


def ask(llm, request, most=LONGEST, **options):
    """Each token with its logprobs. It cancels the request once it has `most`."""
    (messages, sampling, adapter), found = request, []
    with closing(llm.stream_chat(messages, sampling, lora_name=adapter, **options)) as pieces:
        for piece in pieces:
            found += zip(piece.outputs[0].token_ids, piece.outputs[0].logprobs or (), strict=True)
            if len(found) >= most:
                break
    return found[:most]


def run(drawn, made, draft, rng, settings=(), count=8, tokens=40):
    """What happened under load, as counts. `made` is the model's files, and `draft` those of a Llama."""
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(offload, "LEAST_TOKENS", 16):
        return _run(drawn, made, draft, rng, settings, count, tokens, scratch)


def disturb(llm, drawn, model):
    """While requests run. An update is to the weights of the solo runs."""
    if drawn.get("sleep"):
        llm.sleep(drawn["sleep"], "keep")
        llm.wake_up()
    if drawn.get("update") and drawn["model"] == "gguf":
        with pytest.raises(LoadError, match="a GGUF model takes no new weights"):
            llm.update_weights(model)
    elif drawn.get("update"):
        llm.update_weights(model)


def _run(drawn, made, draft, rng, settings, count, tokens, scratch):
    model, adapters = made
    same = {name: drawn[name] for name in ("quantization", "kv_cache_dtype", "tp")} | {"max_model_len": LONGEST}
    same |= {"lora_modules": adapters, "max_loras": rng.randint(1, 2)} if drawn["adapters"] else {}
    same |= {"enable_expert_parallel": drawn.get("enable_expert_parallel", False), **dict(settings)}
    drafts = {"ngram": {"num_draft_tokens": 4}, "self": {"self_draft": True}}
    drafts["model"] = {"draft_model": str(draft[0])}
    same |= {"cpu_products": drawn["products"]} if "products" in drawn else {}
    if drawn["draft"] in ("eagle3", "dflash"):
        head = write_head(Path(scratch, "head"), model, drawn["draft"])
        drafts[drawn["draft"]] = {"speculative_config": {"model": str(head), "adaptive_length": False}}
    more = {name: drawn[name] for name in ("pp", "swap_space", "max_num_batched_tokens")}
    more |= drafts.get(drawn["draft"], {})
    more |= {"host": {"kv_offloading_size": 0.05}, "disk": {"kv_offloading_path": scratch}}.get(drawn.get("tier"), {})
    if cause := refusal(drawn):
        with pytest.raises(LoadError, match=cause):
            llm_on_threads(model, **same, **more)
        return Counter(refusals=1)

    opening = " ".join(rng.choices(WORDS, k=14)) + " "
    requests = [make_request(rng, drawn, opening, tokens) for _ in range(count)]
    with llm_on_threads(model, num_blocks=512, enable_prefix_caching=False, **same) as llm:
        solos = [ask(llm, request) for request in requests]
    shaping = drafts.get(drawn["draft"], {}) | {"kernels": "reference"}
    if drawn["draft"] == "self":  # its quantizing is slow, and changes no group
        shaping = {"kernels": "reference", "draft_model": str(model)}
    with open_ranks(model, max_model_len=LONGEST, **shaping) as ranks:
        groups = ranks.capabilities.groups
    lengths = [rng.choice([LONGEST, LONGEST, rng.randint(1, 9)]) for _ in requests * 2]
    blocks = blocks_needed(groups, LONGEST) * 3 // 2
    tenants = [{"tenant": rng.choice("xyz")} if drawn.get("tenants") else {} for _ in lengths]
    changes = drawn.get("update") and drawn["model"] not in STORED
    first = trained(model, Path(scratch, "other")) if changes else model
    with llm_on_threads(first, num_blocks=blocks, **same, **more) as llm, ThreadPoolExecutor(count) as threads:
        if changes:  # so that every cache holds what other weights made of these prompts
            list(threads.map(functools.partial(ask, llm, most=2), requests))
            llm.update_weights(model)
        llm.is_sleeping = lambda: False  # requests then wait, as a server's do
        asked = zip(requests * 2, lengths, tenants, strict=True)
        answers = [threads.submit(ask, llm, request, most, **options) for request, most, options in asked]
        answers[0].result()
        disturb(llm, drawn, model)
        found = [answer.result() for answer in answers]
        for request, own, solo, most in zip(requests * 2, found, solos * 2, lengths, strict=True):
            assert own and own == solo[:most], request
        deadline = time.monotonic() + 60
        while llm.engine.stats().blocks_used:
            assert time.monotonic() < deadline, "some blocks never came back"
            time.sleep(0.01)
        stats = llm.engine.stats()
    assert stats.restarts == 0
    return Counter(
        {name: getattr(stats, name) for name in ("preemptions", "cached_tokens", "accepted_tokens", "stored_pages")}
    )
