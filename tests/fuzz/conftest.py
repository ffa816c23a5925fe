import pytest
from starlette.testclient import TestClient

from halimede.serving.gateway.app import create_app
from halimede.serving.gateway.local import LocalClient
from tests.llm.scripted import scripted_engine, write_folder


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
