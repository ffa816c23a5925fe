"""Runs a peer that is a library: `python library.py {openvino,transformers,transformers-bfloat16} MODEL THREADS`.

A line of input is {"prompts": [[id, ...], ...], "tokens": n}, and its answer {"seconds": s, "tokens": all generated}.
This file imports nothing of Halimede's, because it runs in the peer's own environment.
"""

import json
import os
import sys
import time
from collections.abc import Callable

Generate = Callable[[list[list[int]], int], int]


def load_openvino(model: str, threads: int) -> tuple[Generate, str]:
    import numpy as np
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB, made at once and not grown during a run
    scheduler.max_num_batched_tokens = 1024
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads})

    def generate(prompts: list[list[int]], tokens: int) -> int:
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        return sum(len(result.m_generation_ids[0]) for result in pipeline.generate(inputs, [config] * len(inputs)))

    return generate, genai.__version__


def load_transformers(model: str, threads: int, dtype: str = "float32") -> tuple[Generate, str]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    network.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(prompts: list[list[int]], tokens: int) -> int:
        ids = torch.tensor(prompts)
        output = network.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=tokens)
        return output.numel() - ids.numel()

    return generate, transformers.__version__


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the libraries print their own notes
    name, model, threads = sys.argv[1:]
    if name == "openvino":
        generate, version = load_openvino(model, int(threads))
    else:
        generate, version = load_transformers(model, int(threads), *name.split("-")[1:])
    print(json.dumps({"version": version}), file=answers)
    for line in sys.stdin:
        call = json.loads(line)
        start = time.perf_counter()
        tokens = generate(call["prompts"], call["tokens"])
        print(json.dumps({"seconds": time.perf_counter() - start, "tokens": tokens}), file=answers)


if __name__ == "__main__":
    main()
