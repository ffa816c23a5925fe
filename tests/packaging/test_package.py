"""What the wheel holds, and what each extra is enough for."""

import re
import subprocess
import sys
import zipfile
from email import message_from_bytes
from importlib.metadata import packages_distributions, requires

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import halimede
from halimede.config.extras import MODULES
from tests.servers import ROOT

PACKAGE = ROOT / "backend/halimede"
_BROUGHT_BY_OTHERS = {"grpc", "llvmlite", "pydantic_core", "starlette", "triton"}  # the last by torch for a GPU
_NEVER_REQUIRED = {"halimede", "openvino", "openvino_genai", "sentence_transformers", "triton_python_backend_utils"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    with zipfile.ZipFile(path) as archive:
        yield archive


def requirements(wheel, extra):
    metadata = message_from_bytes(wheel.read(f"halimede-{halimede.__version__}.dist-info/METADATA"))
    listed = [Requirement(line) for line in metadata.get_all("Requires-Dist")]
    return {canonicalize_name(r.name) for r in listed if r.marker is None or r.marker.evaluate({"extra": extra})}


def without(extras, code):
    """Runs Python as if these extras were not installed."""
    hidden = [module for extra in extras for module in MODULES[extra]]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n{code}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_the_wheel_has_the_data_files(wheel):
    cards = {f"halimede/config/profiles/{card.name}" for card in (ROOT / "configs/cards").glob("*.yaml")}
    assert cards and {*cards, "halimede/py.typed", "halimede/measure/verify/report.html"} <= set(wheel.namelist())


def test_only_the_extras_bring_torch_and_a_server(wheel):
    assert not {"torch", "numba", "fastapi", "nvidia-pytriton"} & requirements(wheel, "")
    assert {"fastapi", "uvicorn"} <= requirements(wheel, "gateway") and "torch" not in requirements(wheel, "gateway")
    assert "torch" in requirements(wheel, "engine") and "nvidia-pytriton" not in requirements(wheel, "engine")
    assert {"torch", "fastapi", "nvidia-pytriton"} <= requirements(wheel, "server")


def test_every_import_is_a_requirement(wheel):
    sources = "\n".join(file.read_text() for file in PACKAGE.rglob("*.py"))
    found = re.findall(r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?$)", sources, re.MULTILINE)
    modules = {"".join(names) for names in found} - sys.stdlib_module_names - _BROUGHT_BY_OTHERS - _NEVER_REQUIRED
    homes = packages_distributions()
    assert {"torch", "yaml"} <= modules
    for module in modules:
        extra = next((extra for extra in MODULES if module in MODULES[extra]), "")
        extra += "-cpu" * (extra == "mooncake")  # the build that is installed here
        assert requirements(wheel, extra) & {canonicalize_name(name) for name in homes[module]}, module


def test_every_command_and_client_starts_without_any_extra():
    code = f"""
import contextlib, runpy
from halimede.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        sys.exit(print("failed:", name, main([name, "--help"]), file=sys.stderr))
for name in ("client_stream", "submit", "infer_client"):
    runpy.run_path(f"{ROOT}/client/{{name}}.py")
"""
    result = without(["engine", "gateway"], code)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [("serve m --no-triton", "engine"), ("serve --triton-url 127.0.0.1:1", "gateway"), ("generate m", "engine")],
)
def test_a_command_names_the_extra_that_it_lacks(arguments, extra):
    result = without(["engine", "gateway"], f"from halimede.cli import main; sys.exit(main({arguments.split()}))")
    assert result.returncode == 1 and f"pip install '.[{extra}]'" in result.stderr and "Traceback" not in result.stderr


def test_an_import_names_the_extra_that_it_lacks():
    assert "pip install '.[engine]'" in without(["engine"], "from halimede import LLM").stderr


def test_pandas_comes_with_the_package_for_mindies_clients():
    assert any(requirement.startswith("pandas") and "extra" not in requirement for requirement in requires("halimede"))
