"""Embeds GSM8K's questions through the gateway, against sentence-transformers in process.

    python -m halimede.benchmarks.embedding [MODEL] [--peer-python PYTHON] [--onnx FILE ...]

The peer's Python needs sentence-transformers[onnx]. Each --onnx file is one more contender, and the first is the one to
beat with int8. The rates are texts a second. The exit status is 0 only if every target is met.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import httpx
import numpy as np

from halimede.benchmarks.alternating import compare
from halimede.measure.commands import number, run_script
from halimede.measure.datasets import GSM8K_NAME, find_dataset, read_prompts
from halimede.measure.machine import describe_machine
from halimede.measure.processes import Child, Failed, HalimedeServer
from halimede.protocol.errors import LoadError
from halimede.protocol.schema import read_vector

BATCH, CLIENTS = 32, 4
_PEER = """
import json, sys
from sentence_transformers import SentenceTransformer
onnx = {"backend": "onnx", "model_kwargs": {"file_name": sys.argv[2]}} if sys.argv[2:] else {}
model = SentenceTransformer(sys.argv[1], device="cpu", **onnx)
for line in sys.stdin:
    print(len(model.encode(json.loads(line))), flush=True)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--dataset", type=Path, default=Path(GSM8K_NAME))
    parser.add_argument("--texts", type=number(int), default=512)
    parser.add_argument("--runs", type=number(int), default=5)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--onnx", nargs="*", default=[], metavar="FILE", help="within the model's folder")
    args = parser.parse_args()
    texts = read_prompts(find_dataset(args.dataset), None)[: args.texts]
    print(describe_machine())
    try:
        with ExitStack() as stack:
            clients = {}
            for name, flags in (("float32", []), ("int8", ["--quantization=int8"])):
                server = stack.enter_context(closing(HalimedeServer(args.model, ["--device=cpu", *flags])))
                server.connect()
                clients[name] = stack.enter_context(
                    httpx.Client(base_url=f"http://127.0.0.1:{server.port}", trust_env=False, timeout=600)
                )
            exact, rounded = (np.array(list(map(read_vector, _embed(client, texts)))) for client in clients.values())
            cosine = ((exact * rounded).sum(1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(rounded, axis=1)).min()
            print(f"The lowest cosine of int8 to float32 is {cosine:.5f}; the target is 0.99")
            sides = {
                name: partial(lambda client: len(_embed(client, texts)), client) for name, client in clients.items()
            }
            for name, more in (("sentence-transformers", []), *((file, [file]) for file in args.onnx)):
                peer = Child([args.peer_python if more else sys.executable, "-c", _PEER, args.model, *more], piped=True)
                sides[name] = partial(_ask, stack.enter_context(closing(peer)), texts)
            targets = [("float32", "sentence-transformers", 1.3)]
            targets += [("int8", file, float(file is args.onnx[0])) for file in args.onnx]
            return 0 if compare(sides, targets, args.runs) and cosine > 0.99 else 1
    except Failed as error:
        raise LoadError(str(error)) from None


def _embed(client: httpx.Client, texts: list[str]) -> list[str]:
    def ask(start: int) -> list[str]:
        body = {"input": texts[start : start + BATCH], "encoding_format": "base64"}
        return [
            each["embedding"] for each in client.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
        ]

    with ThreadPoolExecutor(CLIENTS) as threads:
        return [vector for batch in threads.map(ask, range(0, len(texts), BATCH)) for vector in batch]


def _ask(peer: Child, texts: list[str]) -> int:
    assert peer.process.stdin and peer.process.stdout
    print(json.dumps(texts), file=peer.process.stdin, flush=True)
    if not (line := peer.process.stdout.readline()):
        raise peer.failure("the peer ended")
    return int(line)


if __name__ == "__main__":
    run_script(main)
