import pytest

from tests.workers.ranks import open_engine, results


@pytest.fixture(scope="session")
def one_rank(tiny_model):
    """The workload's results without sharding."""
    with open_engine(tiny_model) as engine:
        return results(engine)
