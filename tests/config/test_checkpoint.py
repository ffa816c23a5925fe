import json

import pytest

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError


def opened(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return open_checkpoint(EngineConfig(model=str(folder)))


def test_other_families_names_for_the_sizes(tmp_path):
    checkpoint = opened(tmp_path, padded_vocab_size=300, seq_length=77)
    assert (checkpoint.vocab_size, checkpoint.max_model_len) == (300, 77)
    assert opened(tmp_path, vocab_size=300).max_model_len == 2048


def test_a_sparse_text_config_takes_transformers_defaults(tmp_path):
    checkpoint = opened(tmp_path, model_type="gemma3", eos_token_id=[106], text_config={"hidden_size": 64})
    assert checkpoint.vocab_size == 262208 and checkpoint.max_model_len == 131072
    assert checkpoint.text_config["hidden_size"] == 64 and 106 in checkpoint.eos_token_ids


@pytest.mark.parametrize("text_config", [["wide"], {"hidden_size": 64}])
def test_a_text_config_that_cannot_be_completed_is_named(tmp_path, text_config):
    with pytest.raises(LoadError, match="text_config"):
        opened(tmp_path, model_type="nobody", text_config=text_config)
