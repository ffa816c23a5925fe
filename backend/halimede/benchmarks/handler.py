"""`python -m halimede.benchmarks.handler`: EndpointHandler against a handler that calls transformers' `generate`."""

import argparse
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch
import transformers

from halimede.config.devices import find_devices
from halimede.measure.commands import number
from halimede.serving.handler import EndpointHandler

Handler = Callable[[dict[str, Any]], Any]

_PROMPT = "{} is the number of the last ferry. It left the harbour at dusk with eleven passengers, and one of them"


class PlainHandler:
    """The usual handler.py, with the same sampling defaults as ours."""

    def __init__(self, model: str, dtype: str) -> None:
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self._model.to(find_devices("auto")[0])
        self._lock = threading.Lock()

    def __call__(self, data: dict[str, Any]) -> dict[str, str]:
        with self._lock, torch.inference_mode():
            inputs = self._tokenizer(data["inputs"], return_tensors="pt").to(self._model.device)
            ids = self._model.generate(**inputs, do_sample=True, temperature=0.7, top_p=0.9, **data["parameters"])
            return {"generated_text": self._tokenizer.decode(ids[0], skip_special_tokens=True)}


def throughput(handler: Handler, threads: int, requests: int, tokens: int) -> float:
    """Output tokens a second of wall time, after a warm-up. No two prompts share a prefix."""

    def ask(index: int, count: int = tokens) -> None:
        limits = {"max_new_tokens": count, "min_new_tokens": count}
        handler({"inputs": _PROMPT.format(index), "parameters": limits})

    ask(requests, 4)
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(ask, range(requests)))
        return requests * tokens / (time.perf_counter() - start)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=number(int), default=8, help="callers at once (default: 8)")
    parser.add_argument("--requests", type=number(int), default=8, help="for each handler (default: 8)")
    parser.add_argument("--tokens", type=number(int), default=64, help="output tokens of a request (default: 64)")
    args = parser.parse_args(argv)
    load = args.threads, args.requests, args.tokens

    # Which type is faster depends on the processor, so transformers gets the better of the two.
    plain = {dtype: throughput(PlainHandler(args.model, dtype), *load) for dtype in ("float32", "bfloat16")}
    with closing(EndpointHandler(args.model, trust_remote_code=False)) as handler:
        ours = throughput(handler, *load)
        steps = handler.llm.engine.stats().steps
    print(f"{args.model}: {args.requests} requests of {args.tokens} output tokens from {args.threads} threads")
    for dtype, speed in plain.items():
        print(f"generate, one request at a time, {dtype}: {speed:.1f} tokens/s")
    print(f"EndpointHandler: {ours:.1f} tokens/s in {steps} steps, {ours / max(plain.values()):.1f} times the faster")


if __name__ == "__main__":
    main()
