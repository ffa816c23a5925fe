"""llama.cpp as the producer of GGUF files, and as their oracle."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import fetch, free_ports, wait_until

SOURCE = Path(os.environ.get("HALIMEDE_LLAMA_CPP", "/nonexistent"))
SERVER = Path(os.environ.get("HALIMEDE_LLAMA_SERVER", "/nonexistent"))
needs_source = pytest.mark.skipif(not SOURCE.exists(), reason="needs llama.cpp's source in HALIMEDE_LLAMA_CPP")
needs_server = pytest.mark.skipif(not SERVER.exists(), reason="needs HALIMEDE_LLAMA_SERVER")


@contextlib.contextmanager
def converter():
    """Gives a function of the converter's arguments. One process serves all calls, since it is slow to start."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], **pipes) as process:

        def convert(source, file, *flags):
            print(json.dumps([str(source), "--outfile", str(file), *flags]), file=process.stdin, flush=True)
            assert not (error := json.loads(process.stdout.readline())), error
            return file

        yield convert


def quantize(file, kind):
    out = file.with_name(f"model-{kind}.gguf")
    subprocess.run([SERVER.with_name("llama-quantize"), file, out, kind, "1"], check=True, capture_output=True)
    return out


@contextlib.contextmanager
def llama_server(file, *flags):
    """Gives a function that posts to it."""
    port, exact = free_ports(1)[0], ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-np", "1", "-t", "1", "--no-warmup"]
    with (
        file.with_suffix(".log").open("w") as log,
        subprocess.Popen([SERVER, "-m", file, "--port", str(port), "-c", "256", *exact, *flags], stderr=log) as process,
    ):

        def ready():
            assert process.poll() is None, file.with_suffix(".log").read_text()[-1500:]
            with contextlib.suppress(OSError):
                return fetch(f"http://127.0.0.1:{port}/health")[0] == 200

        try:
            wait_until(ready)
            yield lambda route, body: json.loads(fetch(f"http://127.0.0.1:{port}/{route}", body)[1])
        finally:
            process.kill()


def _convert_on_request():
    """The converter knows only published tokenizers, so it is told that the tests' one cuts words as GPT-2's does."""
    import logging
    import traceback

    sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]
    import convert_hf_to_gguf as program
    from conversion.base import TextModel
    from conversion.bert import NomicBertModel

    def write_vocabulary(model):
        try:
            model.own_vocabulary()
        except Exception:  # a family whose tokenizer is of another kind
            model._set_vocab_gpt2()

    def find_class(*arguments, find=program.get_model_class, **options):
        found = find(*arguments, **options)
        own = (
            {"model_arch": found.model_arch, "own_vocabulary": found.set_vocab, "set_vocab": write_vocabulary}
            if issubclass(found, TextModel)
            else {}
        )
        return type(found.__name__, (found,), own) if own else found

    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    NomicBertModel._is_tokenizer_xlmroberta = lambda _: False
    program.get_model_class = find_class
    logging.basicConfig(level=logging.ERROR)
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        sys.argv[1:], error = json.loads(line), None
        try:
            program.main()
        except (Exception, SystemExit):
            error = traceback.format_exc()[-1500:]
        print(json.dumps(error), file=answers, flush=True)


if __name__ == "__main__":
    _convert_on_request()
