import pytest

from tests.servers import tritonserver, write_repository
from tests.serving.triton.streams import LONG_CONTEXT


@pytest.fixture(scope="session")
def triton(tiny_model, tmp_path_factory):
    """A bare Triton with the model "tiny". Its text defaults are odd, to show that the token form has its own."""
    settings = {"kv_cache_dtype": "float32", "response_rate": 20, "top_k": 2, "repetition_penalty": 1.5, **LONG_CONTEXT}
    with tritonserver(write_repository(tmp_path_factory.mktemp("models"), model=tiny_model, **settings)) as server:
        yield server
