import sys
from types import SimpleNamespace

import pytest
import torch

from halimede.cli import main
from halimede.config.devices import VENDORS, collectives, find_devices
from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError
from halimede.runner.loading.platform import choose_device

PLUGINS = {
    "ascend": ("torch_npu", "npu", "hccl"),
    "cambricon": ("torch_mlu", "mlu", "cncl"),
    "moore": ("torch_musa", "musa", "mccl"),
    "biren": ("torch_br", "supa", "sccl"),
    "vastai": ("torch_vacc", "vacc", "vccl"),
    "sunrise": ("torch_ptpu", "ptpu", "pccl"),
}
CUDA_NAMES = ["nvidia", "cuda", "amd", "metax", "kunlunxin", "iluvatar", "hygon", "ali", "qy"]
TWO_CARDS = "import torch, types\ntorch.{} = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 2)"


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """A machine with no GPU, and a function that installs a plug-in on it."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("halimede.cli.doctor.shutil", SimpleNamespace(which=lambda name: None))
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda package, text: (tmp_path / f"{package}.py").write_text(text)
    for package, kind, _ in PLUGINS.values():
        if sys.modules.pop(package, None):
            vars(torch).pop(kind, None)


@pytest.mark.parametrize("name", PLUGINS)
def test_a_missing_plug_in_is_named(name):
    with pytest.raises(LoadError, match=f"{name} needs the package {PLUGINS[name][0]}"):
        find_devices(name)


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plug_in_is_imported_and_found_by_auto(name, install, monkeypatch):
    package, kind, backend = PLUGINS[name]
    install(package, TWO_CARDS.format(kind))
    assert find_devices("auto") == find_devices(name) == (kind, 2)
    monkeypatch.delattr(torch.distributed, "get_default_backend_for_device")
    assert collectives(SimpleNamespace(type=kind)) == backend


@pytest.mark.parametrize("name", CUDA_NAMES)
def test_cuda_s_names_bind_the_rank_s_device(name, monkeypatch):
    config, bound = EngineConfig(model="m", device=name), []
    with pytest.raises(LoadError, match=f"finds no {name} device"):
        choose_device(config)
    for attribute, value in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "set_device": bound.append,
    }.items():
        monkeypatch.setattr(torch.cuda, attribute, value)
    assert choose_device(config, 1) == torch.device("cuda", 1) and bound == [1]
    assert find_devices("auto") == ("cuda", 2) and collectives(torch.device("cuda")) == "nccl"
    with pytest.raises(LoadError, match="needs device 2, but this machine has cuda 0 to 1"):
        choose_device(config, 2)


def test_an_unknown_name_is_given_the_choices():
    assert set(VENDORS) == {"cpu", *PLUGINS, *CUDA_NAMES}
    with pytest.raises(LoadError, match=r"'tpu' is not supported; the choices are auto, cpu, .*sunrise"):
        find_devices("tpu")


def test_doctor_reports_versions_devices_and_kernels(capsys):
    assert main(["doctor"]) == 0
    lines = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert torch.__version__.startswith(lines["torch"]) and lines["device"] == lines["kernels"] == "cpu"
    assert lines["tritonserver"].endswith("tritonserver") and lines["triton"][0].isdigit()


def test_auto_passes_over_a_broken_plug_in_and_doctor_reports_it(install, capsys):
    install("torch_npu", "raise OSError('libhccl.so: no such file')")
    assert find_devices("auto") == ("cpu", 1)
    assert main(["doctor"]) == main(["doctor", "--device", "ascend"]) == 1
    assert (
        capsys.readouterr().out.count("PROBLEM: ascend needs the package torch_npu, which failed to load: libhccl") == 2
    )


def test_doctor_reports_a_card_whose_kernels_fail(monkeypatch, capsys):
    card = {"is_available": True, "device_count": 1, "mem_get_info": (1 << 30, 2 << 30), "get_device_name": "Card"}
    for attribute, value in card.items():
        monkeypatch.setattr(torch.cuda, attribute, lambda *_, value=value: value)
    monkeypatch.setattr(
        "halimede.runner.selftest.fault.find_fault", lambda kernels, *_: "wrong sums" * (kernels == "gpu")
    )
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert "Card, 1.0 of 2.0 GiB free" in out and "PROBLEM: wrong sums" in out and "reference kernels match" in out
