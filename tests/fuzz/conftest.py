import re
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from halimede import LLM
from halimede.serving.gateway.app import create_app
from halimede.serving.gateway.local import LocalClient
from tests.fuzz.values import TIMES
from tests.llm.scripted import scripted_engine, write_folder
from tests.pooling.models import make_pooling_model

MOST_SECONDS, MOST_GROWTH = 300 * TIMES, 2 << 30  # far above what any test here takes: they catch a blow-up


def peak_memory():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@pytest.fixture(autouse=True)
def capped():
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, earlier = peak_memory(), signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it ran past its time"))
    signal.alarm(MOST_SECONDS)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, earlier)
    assert peak_memory() - before < MOST_GROWTH


@pytest.fixture(scope="module")
def poolers(tmp_path_factory):
    """Gateways to a small embedder, and to a reranker that takes adapters."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("embedder", "reranker")}
    make_pooling_model(folders["embedder"], modes=["mean_tokens"], is_matryoshka=True, num_hidden_layers=1)
    make_pooling_model(
        folders["reranker"], head="AutoModelForSequenceClassification", num_labels=1, num_hidden_layers=1
    )
    settings = {"num_blocks": 256, "max_queue_size": 8192, "enable_lora": True, "allow_runtime_lora_updating": True}
    settings["scheduling_policy"] = "priority"
    with ExitStack() as stack:
        engines = {name: stack.enter_context(LLM(path, **settings)).engine for name, path in folders.items()}
        yield {name: stack.enter_context(TestClient(create_app(LocalClient(each)))) for name, each in engines.items()}
        assert not any(each.stats().restarts for each in engines.values())


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """The real engine, over a model that says three tokens."""
    engine, model = scripted_engine(write_folder(tmp_path_factory.mktemp("model")))
    model.script = [40, 41, 42]
    yield engine
    assert engine.stats().restarts == 0
    engine.close()


@pytest.fixture(scope="module")
def gateway(engine):
    with TestClient(create_app(LocalClient(engine))) as client:
        yield client
