"""Blocks that come back from host memory or from disk give the same bits, and a tier's faults cost only time."""

import errno
import os
import random
import shutil
import stat
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

from halimede import LLM, LoadError, SamplingParams
from halimede.engine import offload
from halimede.protocol.jobs import Page
from halimede.runner.offload import copies, disk, worker
from halimede.runner.offload.disk import DiskTier
from halimede.runner.offload.tier import HostTier
from tests.checkpoints import trained

PARAMS = SamplingParams(temperature=0, max_tokens=8, logprobs=2, ignore_eos=True)
SMALL = {"max_model_len": 700, "num_blocks": 60}


def prompt(seed, length=600):
    return random.Random(seed).choices(range(3, 1000), k=length)


@pytest.fixture(autouse=True)
def fetching_pays(monkeypatch, request):
    """These models compute as fast as a disk reads."""
    if "slower" not in request.node.name:
        monkeypatch.setattr(offload.OffloadGate, "_pays", lambda *_: True)


def ask(llm, seed=0, **options):
    (output,) = llm.generate(prompt(seed), PARAMS, **options)
    while any(replica.busy for replica in llm.engine._replicas):
        time.sleep(0.002)
    return output.outputs, output.num_cached_tokens


def restarted(model, folder, *seeds, **settings):
    with LLM(model, kv_offloading_path=str(folder), **SMALL | settings) as llm:
        return [ask(llm, seed) for seed in seeds or [0]][-1]


def pages(folder):
    return sorted(folder.rglob("*.kv"), key=os.path.getmtime)


def test_host_memory_keeps_what_has_left_the_device(tiny_model):
    with LLM(tiny_model, kv_offloading_size=0.1, **SMALL) as llm:
        first = [ask(llm, seed) for seed in range(3)]
        assert [ask(llm, seed) for seed in range(3)] == [(outputs, 592) for outputs, _ in first]
        assert llm.engine.stats().fetched_pages > 80
        llm.reset_prefix_cache()
        together = llm.generate([prompt(0)] * 3, PARAMS)
        assert [(each.outputs, each.num_cached_tokens) for each in together] == [(first[0][0], 592)] * 3
        llm.reset_prefix_cache(reset_connector=True)
        assert ask(llm) == first[0]
        assert llm.engine.stats().blocks_used == 0


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tensor_parallel_size": 2}),
        ("gemma3_text", {"kv_cache_dtype": "int8"}),
        ("qwen3_5_text", {}),
        ("deepseek_v3", {"swap_space": 0.01}),
    ],
)
def test_a_folder_outlives_the_engine(family, kind, settings, tmp_path):
    model = family(kind)[0]
    computed, cached = restarted(model, tmp_path, **settings)
    fetched, cached_later = restarted(model, tmp_path, 1, 0, **settings)
    assert (fetched, cached) == (computed, 0)
    assert cached_later >= 512
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_the_key_covers_all_that_a_block_depends_on(tiny_model, tmp_path):
    folder, model = tmp_path / "kv", shutil.copytree(tiny_model, tmp_path / "model")
    first, _ = restarted(tiny_model, folder)
    assert restarted(model, folder) == (first, 592)
    others = {"quantization": "int8", "kv_cache_dtype": "float32", "block_size": 32, "dtype": "float16"}
    for name, value in (others | {"hf_overrides": {"rms_norm_eps": 0.01}}).items():
        assert restarted(model, folder, **{name: value})[1] == 0, name
    new = trained(tiny_model, tmp_path / "new")
    with LLM(model, kv_offloading_path=str(folder), kv_offloading_size=0.1, **SMALL) as llm:
        assert [ask(llm, cache_salt="a")[1], ask(llm)[1]] == [0, 592]
        llm.update_weights(new)
        updated = ask(llm)
    shutil.copyfile(new / "model.safetensors", model / "model.safetensors")
    assert restarted(model, folder) == updated
    assert updated[1] == 0


@pytest.mark.parametrize("damage", ["flip", "cut", "grow", "swap", "remove"])
def test_a_damaged_file_costs_only_its_tokens(tiny_model, tmp_path, damage):
    first, _ = restarted(tiny_model, tmp_path)
    other, file = pages(tmp_path)[-12:-10]  # the start of a prompt is the newest
    data = file.read_bytes()
    spoilt = {"flip": data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "cut": data[:99], "grow": data + b"0"}
    file.write_bytes(spoilt.get(damage, other.read_bytes()))
    if damage == "remove":
        file.unlink()
    assert restarted(tiny_model, tmp_path) == (first, 160)
    assert restarted(tiny_model, tmp_path) == (first, 592)


def test_a_full_disk_and_a_folder_that_is_gone(tiny_model, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with LLM(tiny_model, kv_offloading_path=str(tmp_path / "kv"), **SMALL) as llm:
        with monkeypatch.context() as patched:
            patched.setattr(disk, "_stamp", full)
            first = ask(llm)
        assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
        shutil.rmtree(tmp_path / "kv")
        assert ask(llm)[0] == first[0]
        assert len(pages(tmp_path)) > 30


def test_a_tier_that_hangs_holds_up_no_step(tiny_model, tmp_path, monkeypatch):
    first, _ = restarted(tiny_model, tmp_path)
    reading, go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(DiskTier, "read", lambda *_: reading.set() or (go_on.wait() and False))
    monkeypatch.setattr(offload, "FETCH_SECONDS", 1.0)
    with LLM(tiny_model, kv_offloading_path=str(tmp_path), **SMALL | {"num_blocks": 100}) as llm:
        found = []
        (waiting := threading.Thread(target=lambda: found.append(ask(llm)))).start()
        reading.wait()
        assert len(llm.generate([5, 6], PARAMS)[0].outputs[0].token_ids) == 8
        waiting.join()
        go_on.set()
    assert found == [(first, 0)]


def test_a_tier_that_is_slower_than_computing_is_passed_over(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(DiskTier, "seconds_per_byte", 1.0)
    restarted(tiny_model, tmp_path)
    assert restarted(tiny_model, tmp_path, 1, 0)[1] == 0


def test_the_folder_is_bounded_and_only_our_files_go(tmp_path):
    tiers = [DiskTier(str(tmp_path), 100_000, name * 32) for name in (b"a", b"b")]
    (folder,) = tmp_path.iterdir()
    theirs = [tmp_path / f"{'0' * 64}.kv", folder / f"{'1' * 64}.kv", folder / "notes.txt"]
    stale = folder / f"{'2' * 32}.halimede-part"
    for file in (*theirs, stale):
        file.write_text("mine")
        os.utime(file, (0, 0))
    for number in range(200):
        tiers[number % 2].write(b"%d" % number, [np.full(2000, number, np.uint8)])
        tiers[0].touch(b"0")
        assert sum(file.stat().st_size for file in folder.iterdir()) <= 110_000
    assert [tiers[0].has(key) for key in (b"0", b"2", b"198")] == [True, False, True]
    tiers[0].clear()
    assert (tiers[0].has(b"198"), tiers[1].has(b"199"), stale.exists()) == (False, True, False)
    assert [file.read_text() for file in theirs] == ["mine"] * 3


def test_host_memory_is_bounded():
    tier = HostTier(1000)
    for key in (b"a", b"b", b"c"):
        tier.write(key, [np.ones(200, np.uint8)] * 2)
        tier.touch(b"a")
    assert [tier.has(key) for key in (b"a", b"b", b"c")] == [True, False, True]


def test_a_devices_copies_go_in_batches(monkeypatch):
    monkeypatch.setattr(copies, "BATCH_BYTES", 200)
    monkeypatch.setattr(worker, "PageCopies", copies.StagedCopies)
    caches = [torch.randint(256, (20, width), dtype=torch.uint8) for width in (16, 24)]
    before, done = [cache.clone() for cache in caches], []
    config = type("Settings", (), {"kv_offloading_size": 1, "kv_offloading_path": None})
    config.tensor_parallel_size = config.pipeline_parallel_size = config.data_parallel_size = 1
    own = worker.OffloadWorker(config, caches, b"", 1)
    places = [[3], [1, 7], [9], [4, 0], [5]]
    done.append(own._store(worker.StorePages([Page(b"%d" % n, each) for n, each in enumerate(places)]), []))
    later = [Page(b"%d" % n, [block + 10 for block in each]) for n, each in enumerate([*places, [8]])]
    done.append(own._fetch(worker.FetchPages(later), []))
    own.close()
    blocks = torch.tensor([3, 1, 7, 9, 4, 0, 5])
    assert done == [5, 5]
    for cache, old in zip(caches, before, strict=True):
        old[blocks + 10] = old[blocks]
        assert torch.equal(cache, old)


def test_settings_that_cannot_work_are_refused(tiny_model, tmp_path):
    (tmp_path / f"halimede-kv-{os.getuid()}").symlink_to(tiny_model)
    cases = [
        ({"kv_offloading_path": str(tmp_path)}, "is a link"),
        ({"kv_offloading_path": str(tiny_model / "config.json")}, "cannot be used"),
        ({"kv_offloading_size": 1e6}, "more than the"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "need enable_prefix_caching"),
    ]
    for settings, cause in cases:
        with pytest.raises(LoadError, match=cause):
            LLM(tiny_model, **settings)


WRITER = """
import itertools, random, sys
from halimede import LLM, SamplingParams
llm = LLM(sys.argv[1], kv_offloading_path=sys.argv[2], max_model_len=700, num_blocks=600)
for seed in itertools.count(int(sys.argv[3])):
    llm.generate(random.Random(seed).choices(range(3, 1000), k=600), SamplingParams(max_tokens=1))
    print(seed, flush=True)
"""


@pytest.mark.parametrize("kills", [1, pytest.param(12, marks=pytest.mark.long)])
def test_kills_in_the_middle_of_writes(tiny_model, tmp_path, kills):
    seeds = []
    for first in range(0, 100 * kills, 100):
        with subprocess.Popen([sys.executable, "-c", WRITER, tiny_model, tmp_path, str(first)], stdout=-1) as writer:
            seeds += [int(writer.stdout.readline()) for _ in range(3)]
            parts = set(tmp_path.rglob("*-part"))
            while writer.poll() is None and not {*next(tmp_path.iterdir()).glob("*-part")} - parts:
                pass
            writer.kill()
            seeds += [int(line) for line in writer.stdout][-2:]
    with LLM(tiny_model, kv_offloading_path=str(tmp_path), **SMALL) as llm, LLM(tiny_model, **SMALL) as plain:
        found = [ask(llm, seed) for seed in seeds]
        assert [outputs for outputs, _ in found] == [ask(plain, seed)[0] for seed in seeds]
    assert any(cached for _, cached in found)
