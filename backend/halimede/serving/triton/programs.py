"""Finds tritonserver and perf_analyzer, and supplies them from NVIDIA's wheels where the machine has none.

Only the wheels' binaries are needed. So those that are not installed already are just unpacked.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path

from halimede.protocol.errors import LoadError

SERVER_WHEEL = "nvidia-pytriton==0.7.0"  # Triton 2.51
PERF_ANALYZER_WHEEL = "tritonclient==2.51.0"  # the perf-analyzer wheels need a newer glibc than the server does
MODEL_PY = "from halimede.serving.triton.model import TritonPythonModel\n"
BACKEND_NAMES = ("halimede", "mindie")

_SCRIPTS = Path(sysconfig.get_path("scripts"))
_HOME = Path(sys.prefix, "share", "halimede")
BACKENDS = _HOME / "backends"
_SERVER = _HOME / SERVER_WHEEL.replace("==", "-")
_LIBRARIES = "nvidia_pytriton.libs"
_MARK = "# Written by `halimede setup`."

_SERVER_SCRIPT = """#!/bin/sh
{mark}
root={root}
backends={backends}
export PATH={scripts}:"$PATH"  # the stub takes its packages from the first python3
export LD_LIBRARY_PATH={libraries}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
if ldd "$backends/python/triton_python_backend_stub" | grep 'not found' >&2; then  # the server would hang
    echo "tritonserver: the Python backend lacks the libraries above; on Debian, install libpython{python}" >&2
    exit 127
fi
exec "$root/bin/tritonserver" --backend-directory="$backends" \\
    --http-address=127.0.0.1 --grpc-address=127.0.0.1 --metrics-address=127.0.0.1 "$@"
"""
_PERF_ANALYZER_SCRIPT = """#!/bin/sh
{mark}
root={root}
export LD_LIBRARY_PATH="$root${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
exec "$root/perf_analyzer" "$@"
"""


def find(name: str) -> Path | None:
    """A program of this environment, of the PATH, or of NVIDIA's container images."""
    found = shutil.which(name, path=os.pathsep.join([str(_SCRIPTS), *os.get_exec_path(), "/opt/tritonserver/bin"]))
    return Path(found) if found else None


def find_server(scratch: Path) -> Path:
    """The machine's tritonserver, else that of the extra [server], set up in the private folder `scratch`."""
    _check_path(scratch, "set TMPDIR to another folder")
    if found := find("tritonserver"):
        return found
    if not installed_wheel():
        raise LoadError(
            "there is no tritonserver here: install Halimede's extra [server], run `halimede setup`, or use --no-triton"
        )
    return _set_up_server(scratch / "backends", scratch / "tritonserver")


def supply_server(force: bool = False) -> Path:
    if not force and (own := _machines_own("tritonserver")):
        return own
    _check_path(BACKENDS, "make the Python environment in another folder")
    return _set_up_server(BACKENDS, _SCRIPTS / "tritonserver")


def supply_perf_analyzer(force: bool = False) -> Path | None:
    """None where NVIDIA publishes no binary that would run."""
    if not force and (own := _machines_own("perf_analyzer")):
        return own
    if platform.machine() != "x86_64":
        return None
    root = _HOME / PERF_ANALYZER_WHEEL.replace("==", "-")
    if not root.exists():
        libraries = _server_wheel() / _LIBRARIES
        with _unpacking(PERF_ANALYZER_WHEEL, root) as (wheel, folder):
            (member,) = (name for name in wheel.namelist() if name.endswith("/bin/perf_analyzer"))
            (folder / "perf_analyzer").write_bytes(wheel.read(member))
            (folder / "perf_analyzer").chmod(0o755)
            for name, hashed in (("libb64.so.0d", "libb64-*"), ("libcudart.so.12", "libcudart-*")):
                (folder / name).symlink_to(next(libraries.glob(hashed)))
    return _write_script(_SCRIPTS / "perf_analyzer", _PERF_ANALYZER_SCRIPT, root=root)


def _machines_own(name: str) -> Path | None:
    found = find(name)
    if found is None:
        return None
    with found.open("rb") as file:
        return None if _MARK.encode() in file.read(100) else found


def _set_up_server(backends: Path, script: Path) -> Path:
    """Writes a backend directory with the stub of this Python, and the script that starts the server on it."""
    wheel, python = _server_wheel(), sysconfig.get_python_version()
    root, stub = wheel / "pytriton/tritonserver", "triton_python_backend_stub"
    (backends / "python").mkdir(parents=True, exist_ok=True)
    shared = (root / "backends/python" / name for name in ("libtriton_python.so", "triton_python_backend_utils.py"))
    for file in (*shared, root / "python_backend_stubs" / python / stub):
        shutil.copy(file, backends / "new")
        (backends / "new").replace(backends / "python" / file.name)  # a server may be running on the old one
    (backends / "python" / stub).chmod(0o755)
    for name in BACKEND_NAMES:
        (backends / name).mkdir(exist_ok=True)
        (backends / name / "model.py").write_text(MODEL_PY)
    libraries = f"{wheel / _LIBRARIES}:{sysconfig.get_config_var('LIBDIR')}"
    _write_script(
        script, _SERVER_SCRIPT, root=root, backends=backends, scripts=_SCRIPTS, libraries=libraries, python=python
    )
    trial = subprocess.run([script, "--help"], capture_output=True, text=True)
    if "--model-repository" not in trial.stdout + trial.stderr:
        script.unlink()
        raise LoadError(f"the supplied tritonserver does not run here: {trial.stderr.strip()}")
    return script


def _check_path(folder: Path, remedy: str) -> None:
    """Triton starts its stub through a shell, with the paths of the backend and the model unquoted, and then hangs."""
    if found := re.search(r"""[\s"'`$&;|<>()\\*?]""", str(folder)):
        raise LoadError(f"Triton cannot run from {folder}, whose path has {found[0]!r}: {remedy}")


def installed_wheel() -> Path | None:
    name, _, wanted = SERVER_WHEEL.partition("==")
    with suppress(PackageNotFoundError):
        if (found := distribution(name)).version == wanted:
            return Path(str(found.locate_file("")))
    return None


def _server_wheel() -> Path:
    """The folder with the files of Triton's wheel, which is downloaded unless the extra [server] has installed it."""
    if sys.platform != "linux" or sys.version_info >= (3, 13) or not version("numpy").startswith("1."):
        raise LoadError(
            "the supplied tritonserver needs Linux, Python 3.10 to 3.12 and numpy 1 (pip install numpy==1.26.4); "
            "elsewhere use one of NVIDIA's Triton images, or `halimede serve --no-triton`"
        )
    if installed := installed_wheel():
        return installed
    if not _SERVER.exists():
        with _unpacking(SERVER_WHEEL, _SERVER) as (wheel, folder):
            wanted = ("pytriton/tritonserver/", "nvidia_pytriton")
            wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith(wanted)])
            (folder / "pytriton/tritonserver/bin/tritonserver").chmod(0o755)
    return _SERVER


@contextmanager
def _unpacking(requirement: str, target: Path) -> Iterator[tuple[zipfile.ZipFile, Path]]:
    """The downloaded wheel, and a folder that becomes `target` once it is filled, so that none is left half made."""
    _HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_HOME) as scratch:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        if subprocess.run([*download, "--dest", scratch, requirement]).returncode:
            raise LoadError(f"pip could not download {requirement}; Triton's wheel needs glibc 2.35 or newer")
        folder = Path(scratch, "unpacked")
        folder.mkdir()
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            yield wheel, folder
        folder.rename(target)


def _write_script(script: Path, template: str, **values: object) -> Path:
    draft = script.with_name(f".{script.name}.new")
    draft.write_text(template.format(mark=_MARK, **{key: shlex.quote(str(value)) for key, value in values.items()}))
    draft.chmod(0o755)
    return draft.replace(script)
