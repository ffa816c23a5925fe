"""Times the steps of a tiny random model through `LLM`: `python steps.py RANKS`.

A line of input is {"streams": n, "context": n, "sampling": {...}}, and its answer the {"seconds": s, "bytes": b} of a
mean step in which all of them decode. The bytes are those sent to ranks.
"""

import json
import random
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

TINY = {
    **{"model_type": "llama", "vocab_size": 1000, "max_position_embeddings": 4096, "num_hidden_layers": 2},
    **{"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2},
}
_FIRST, _LAST = 48, 176  # all the prompts have been read by the first of these steps


def main() -> None:
    from halimede import LLM, SamplingParams, __version__
    from halimede.engine.scheduler import Scheduler

    marks: list[tuple[float, int]] = []
    sent, update, sendall = 0, Scheduler.update, socket.socket.sendall

    def marked(*arguments: Any) -> None:
        update(*arguments)
        marks.append((time.perf_counter(), sent))

    def counted(link: socket.socket, data: bytes) -> None:
        nonlocal sent
        sent += len(data)
        sendall(link, data)

    Scheduler.update, socket.socket.sendall = marked, counted  # type: ignore[method-assign, assignment]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(TINY))
        settings = {"load_format": "dummy", "max_num_batched_tokens": 16384, "tensor_parallel_size": int(sys.argv[1])}
        with LLM(folder, num_blocks=40000, **settings) as llm:
            # The first call sets things up while its first request already runs, alone.
            llm.generate([{"prompt_token_ids": [1]}] * 2, SamplingParams(max_tokens=2))
            print(json.dumps({"version": __version__}), flush=True)
            for call in map(json.loads, sys.stdin):
                marks.clear()
                prompts = [
                    {"prompt_token_ids": random.choices(range(1000), k=call["context"])} for _ in range(call["streams"])
                ]
                llm.generate(prompts, SamplingParams(max_tokens=_LAST + 8, ignore_eos=True, **call["sampling"]))
                seconds, size = ((b - a) / (_LAST - _FIRST) for a, b in zip(marks[_FIRST], marks[_LAST], strict=True))
                print(json.dumps({"seconds": seconds, "bytes": size}), flush=True)


if __name__ == "__main__":
    main()
