"""What LoRA costs a Llama: eight adapters of rank 16 on every layer's matrices, and none with LoRA enabled.

    python -m halimede.benchmarks.lora [MODEL] [--runs N]

The rates are output tokens a second, in process. The exit status is 0 only if every target is met.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from halimede.benchmarks.alternating import compare
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.llm.adapters import LoRARequest
from halimede.llm.llm import LLM
from halimede.measure.commands import number, run_script
from halimede.measure.machine import describe_machine
from halimede.measure.prompts import random_requests
from halimede.models.weights.files import TensorFiles
from halimede.protocol.params import SamplingParams

ADAPTERS, RANK, INPUT_LEN, OUTPUT_LEN = 8, 16, 32, 64


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=number(int), default=10)
    args = parser.parse_args()
    print(describe_machine())
    settings = {"kv_cache_memory_bytes": 1 << 28}
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(args.model, **settings) as plain,
        LLM(args.model, enable_lora=True, max_loras=ADAPTERS, **settings) as enabled,
    ):
        base = open_checkpoint(EngineConfig(model=args.model)).path
        adapters = [write_adapter(Path(folder, str(index)), base) for index in range(ADAPTERS)]
        sides: dict[str, Callable[[], int]] = {}
        targets = []
        choices: list[tuple[LLM, Sequence[LoRARequest | None]]] = [
            (enabled, adapters),
            (enabled, [None]),
            (plain, [None]),
        ]
        for streams, least in ((32, 0.8), (1, 0)):
            names = [f"{name}, {streams} streams" for name in ("adapters", "enabled", "base")]
            sides |= {name: partial(_run, streams, *choice) for name, choice in zip(names, choices, strict=True)}
            targets += [(names[0], names[2], least), (names[1], names[2], 0.97)]
        return 0 if compare(sides, targets, args.runs) else 1


def write_adapter(folder: Path, base: Path, size: float = 0.02) -> LoRARequest:
    """Random weights, as PEFT lays them out."""
    tensors = {}
    for name, stored in TensorFiles(base).stored.items():
        if name.endswith("_proj.weight"):
            module, (outputs, inputs) = "base_model.model." + name.removesuffix(".weight"), stored.shape
            tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, inputs) * inputs**-0.5
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, RANK) * size
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return LoRARequest(folder.name, 1, folder)


def _run(streams: int, llm: LLM, adapters: Sequence[LoRARequest | None]) -> int:
    requests = random_requests(streams, INPUT_LEN, OUTPUT_LEN, llm.engine.checkpoint.vocab_size)
    prompts, params = [{"prompt_token_ids": each.prompt} for each in requests], SamplingParams(**requests[0].sampling)
    outputs = llm.generate(prompts, params, lora_request=(list(adapters) * streams)[:streams])
    return sum(len(each.outputs[0].token_ids) for each in outputs)


if __name__ == "__main__":
    run_script(main)
