import pytest

from tests.checkpoints import make_checkpoint

# Two ranks cannot halve the MLP between groups of 128, nor its three groups evenly.
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "head_dim": 32, "initializer_range": 0.1}


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("source"), **SHAPE)
