"""With several models behind one gateway, no name leads to the wrong one."""

import pytest

from halimede.config.engine import EngineConfig
from halimede.llm.assemble import start_engine
from halimede.serving.gateway.local import LocalClient
from tests.adapters import make_adapter
from tests.serving.gateway.test_callers import post
from tests.serving.gateway.test_faults import serve


class Repository:
    """Engines in this process, under the names that Triton would give them."""

    fixed = False

    def __init__(self, **engines):
        self._clients = {name: LocalClient(engine) for name, engine in engines.items()}

    async def models(self):
        return self._clients

    async def close(self):
        pass


@pytest.fixture(scope="module")
def gateway(tiny_model, tmp_path_factory):
    make_adapter(adapter := tmp_path_factory.mktemp("adapter"), tiny_model)
    shared = {"model": str(tiny_model), "allow_runtime_lora_updating": True, "num_blocks": 64, "kernels": "reference"}
    adapters = {"small": ["twice"], "large": ["twice", "tiny"]}
    engines = {
        f"triton_{name}": start_engine(
            EngineConfig(
                served_model_name=name,
                served_model_aliases=["tiny"] * (name == "small"),
                lora_modules=dict.fromkeys(names, adapter),
                **shared,
            )
        )
        for name, names in adapters.items()
    }
    with serve(Repository(**engines)) as gateway:
        gateway.load = lambda model, name: post(
            gateway, "/v1/load_lora_adapter", model=model, lora_name=name, lora_path=str(adapter)
        )
        yield gateway
    for engine in engines.values():
        engine.close()


def test_an_adapter_cannot_take_a_name_that_leads_to_another_model(gateway):
    assert gateway.load("small", "tuned").status_code == 200
    for name in ("tuned", "small", "triton_small"):
        reply = gateway.load("large", name)
        assert reply.status_code == 400 and "is taken by the model 'triton_small'" in reply.text
    assert post(gateway, model="tuned", prompt="hi", max_tokens=1).json()["model"] == "tuned"


@pytest.mark.parametrize("name", ["twice", "tiny"])
def test_a_name_that_two_models_were_given_reaches_neither(gateway, name):
    reply = post(gateway, model=name, prompt="hi", max_tokens=1)
    assert reply.status_code == 400 and "'triton_small' and 'triton_large'" in reply.text
    assert post(gateway, model="large", prompt="hi", max_tokens=1).status_code == 200
