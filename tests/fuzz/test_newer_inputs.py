"""Tenants' files, tuning caches, heads' configs, cached pages and control calls are read, or refused by name."""

import json
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halimede import LLM, InvalidRequest, LoadError
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.speculation import open_draft, read_speculation, with_verifier
from halimede.kernels.gpu.card import find_card
from halimede.llm.rollouts.remote import answer_control
from halimede.protocol import schema
from halimede.runner.offload.disk import DiskTier
from halimede.runner.tuning import record
from halimede.runner.tuning.outcomes import Outcome
from halimede.serving.gateway.tenants import MAX_FILE_BYTES, Tenants, digest_of
from tests.fuzz.test_files import refused_or_read, written
from tests.fuzz.test_settings import files
from tests.fuzz.values import damaged, fuzz, mutants
from tests.heads import write_head

TENANTS = (
    "- name: search\n  keys: [sk-one, '007']\n  weight: 2\n  models: [llm]\n- name: ops\n  keys: k\n  admin: true\n"
)


def test_tenants_files(tmp_path):
    read = written(file := tmp_path / "tenants.yaml", lambda: Tenants(file=file))
    entry = {"name": "a", "keys": ["k"], "weight": 2, "models": ["m"], "admin": False, "tokens_per_minute": 5}
    refused_or_read(files([[entry]]) | damaged(TENANTS.encode()), read, 250)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", " \n\n"])
def test_a_tenants_file_as_people_save_it(tmp_path, encoding, ending):
    (file := tmp_path / "tenants.yaml").write_bytes(TENANTS.replace("\n", ending).rstrip().encode(encoding))
    tenants = Tenants(file=file)
    assert (tenants.find(digest_of(b"007")).weight, tenants.find(digest_of(b"k")).admin) == (2, True)


def test_a_tenants_file_at_its_limit(tmp_path):
    text = "".join(f"- name: t{number}\n  keys: k{number}\n" for number in range(5000))
    (file := tmp_path / "tenants.yaml").write_text(text + "#" * (MAX_FILE_BYTES - len(text)))
    assert Tenants(file=file).find(digest_of(b"k4999")).name == "t4999"
    file.write_text(text + "#" * (MAX_FILE_BYTES - len(text) + 1))
    with pytest.raises(LoadError, match="larger than the limit"):
        Tenants(file=file)


def test_tuning_caches(tmp_path, monkeypatch):
    import torch

    card, file = find_card(torch.device("cpu")), tmp_path / "card.json"
    monkeypatch.setattr(record, "record_path", lambda _: file)
    monkeypatch.setattr(record, "describe", lambda _: "a card")
    kept = record.TuningRecord("a card", {"case": {"1": {"x": Outcome(seconds=1e-6)}}}, {"case": {"1": "x"}})
    kept.write(card)
    whole, read = file.read_text(), written(file, lambda: list(record.TuningRecord.read(card).lines()))
    for saved in (whole.encode("utf-8-sig"), whole.replace("\n", "\r\n").encode(), whole.encode("utf-16")):
        file.write_bytes(saved)
        assert record.TuningRecord.read(card) == kept
    refused_or_read(files([msgspec.to_builtins(kept)]), read, 150)


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_heads_configs(tiny_model, tmp_path, method):
    file, target = (
        write_head(tmp_path, tiny_model, method) / "config.json",
        open_checkpoint(EngineConfig(model=str(tiny_model))),
    )
    config = EngineConfig(model=str(tiny_model), speculative_config={"model": str(tmp_path)})

    def read():
        with_verifier(EngineConfig(model=str(tmp_path)))
        return open_draft(config, target, read_speculation(config))

    assert read()
    more = ["speculators_config", "speculators_model_type", "transformer_layer_config", "target_hidden_size"]
    refused_or_read(files([json.loads(file.read_text())], more), written(file, read), 200)


def test_cached_pages(tmp_path):
    tier, page = DiskTier(str(tmp_path), 1 << 20, b"a" * 32), np.arange(200, dtype=np.uint8)
    tier.write(b"key", [page])
    (file,) = tmp_path.rglob("*.kv")
    whole = file.read_bytes()

    @fuzz(100)
    @given(damaged(whole))
    def check(data):
        file.write_bytes(data)
        assert tier.read(b"key", [np.empty_like(page)]) == (data == whole)

    check()


def test_control_calls(tiny_model):
    """Nothing here joins a trainer, since the engine has no weight_transfer_config."""
    calls = {
        "sleep": {"level": 0, "mode": "keep"},
        "wake_up": {"tags": ["weights"]},
        "pause": {"mode": "wait", "clear_cache": True},
        "reload_weights": {"weights_path": "absent", "weight_version": "a"},
        "update_weight_version": {"new_version": "a"},
        "init_weight_transfer_engine": {"init_info": {"master_address": "", "master_port": 1, "world_size": 2}},
        "receive_weights": {"update_info": {"names": ["a"], "dtype_names": ["float32"], "shapes": [[2]]}},
    }
    with LLM(tiny_model, enable_rollout_api=True, num_blocks=16) as llm:

        @fuzz(300)
        @given(st.sampled_from(list(calls)).flatmap(lambda name: st.tuples(st.just(name), mutants([calls[name]]))))
        def check(call):
            with suppress(InvalidRequest):
                request = schema.ControlRequest(action=call[0], arguments=call[1])
                answer_control(llm.frontend.rollouts, llm.engine.config, request)

        check()
        llm.wake_up()
        llm.resume()
        assert llm.generate([5], None, timeout=60)[0].finished
