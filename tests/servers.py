"""Starts the real Triton server on free loopback ports: bare, or under `halimede serve`.

with halimede_serve(tiny_model, "--api-key", "k") as server:   # server.url, .grpc, .http, .metrics
with tritonserver(write_repository(tmp_path, model=str(tiny_model))) as server:
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from halimede.measure.processes import reserve_port
from halimede.serving.client import Client
from halimede.serving.launcher.router import router_command
from halimede.serving.triton import programs

ROOT = Path(__file__).parents[1]
START_SECONDS = 300  # the very first start compiles the kernels, maybe on a busy machine
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_RESERVATIONS = deque()


def free_ports(count):
    """The ports of the latest calls stay reserved: Triton binds only after loading, while other tests open sockets."""
    _RESERVATIONS.append(held := ExitStack())
    if len(_RESERVATIONS) > 8:
        _RESERVATIONS.popleft().close()
    return [reserve_port(held) for _ in range(count)]


def wait_until(condition, seconds=60, what=None):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what or condition}"
        time.sleep(0.05)
    return value


def fetch(url, body=None, timeout=60):
    """(status, text) of a GET, or of a POST of `body` as JSON. The status is None if nothing answers."""
    data = None if body is None else json.dumps(body).encode()
    try:
        with _DIRECT.open(urllib.request.Request(url, data, {"Content-Type": "application/json"}), None, timeout) as r:
            return r.status, r.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return None, str(error)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    """A process and its addresses. Leaving the `with` block ends it and all that it started."""

    def __init__(self, command, ports, *ready_urls, wait=True, env=None, cwd=None):
        self.port, self.grpc_port, self.http_port, self.metrics_port = ports
        self.url = f"http://127.0.0.1:{self.port}"  # the gateway
        self.grpc = f"127.0.0.1:{self.grpc_port}"
        self.http = f"http://127.0.0.1:{self.http_port}"
        self.metrics = f"http://127.0.0.1:{self.metrics_port}/metrics"
        self._ready_urls = ready_urls
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": self._folder.name} | (env or {}),
                cwd=cwd,
            )
        try:
            if wait:
                self.wait_ready()
        except BaseException:
            self.close()
            raise

    def log(self):
        return self._log.read_text(errors="replace")

    def ready(self):
        return all(fetch(url, timeout=5)[0] == 200 for url in self._ready_urls)

    def wait_ready(self, seconds=START_SECONDS):
        with suppress(AssertionError):
            wait_until(lambda: self.process.poll() is not None or self.ready(), seconds)
        assert self.process.poll() is None and self.ready(), f"the server did not become ready:\n{self.log()}"

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        return []

    def stub(self):
        """The process in which Triton runs the backend, or None."""
        for process in self.descendants():
            with suppress(psutil.Error):
                if process.name().startswith("triton_python") and alive(process):
                    return process
        return None

    def metric(self, name):
        """The sum of a Prometheus sample over its labels, from Triton's port."""
        lines = fetch(self.metrics)[1].splitlines()
        values = [float(line.rpartition(" ")[2]) for line in lines if line.startswith((f"{name}{{", f"{name} "))]
        assert values, f"Triton has no metric {name}"
        return sum(values)

    def settled_metric(self, name):
        """The same, once all that has happened so far has been published, which the backend does each second."""
        for _ in range(2):  # a call's response is counted, so its count shows that a later publication has begun
            sent = self.metric("halimede_responses_total")
            with Client(self.grpc) as client:
                client.describe()
            wait_until(lambda sent=sent: self.metric("halimede_responses_total") > sent)
        return self.metric(name)

    def close(self):
        """Kills, which is quick. Tests of an orderly end send SIGTERM to `process` first."""
        started = set()
        self.process.send_signal(signal.SIGSTOP)
        while running := set(self.descendants()) - started:  # or a child forked after the listing would outlive us
            started |= running
            for process in running:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
        self.process.kill()
        self.process.wait()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not any(map(alive, started)), what="the server's processes to end")
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print(self.log()[-20000:], file=sys.stderr)
        self.close()


def halimede_serve(model, *flags, **options):
    """`halimede serve MODEL FLAGS`. With model=None, the flags alone. Options: wait, env, cwd."""
    ports = free_ports(4)
    command = [sys.executable, "-m", "halimede.cli", "serve", *([model] if model else []), "--port", ports[0]]
    if not {"--no-triton", "--triton-url"} & set(flags):
        command += ["--grpc-port", ports[1], "--http-port", ports[2], "--metrics-port", ports[3]]
    return Server([*command, *flags], ports, f"http://127.0.0.1:{ports[0]}/health", **options)


def tritonserver(repository, *flags, **options):
    """A bare `tritonserver` on a model repository. Options: wait, env, cwd."""
    ports, program = free_ports(4), programs.find("tritonserver")
    assert program, "there is no tritonserver: run `make install`"
    command = [program, f"--model-repository={repository}"]
    for name, port in zip(("grpc", "http", "metrics"), ports[1:], strict=True):
        command += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
    ready = [f"http://127.0.0.1:{ports[2]}/v2/health/ready"]
    if "--allow-metrics=false" not in flags:
        ready.append(f"http://127.0.0.1:{ports[3]}/metrics")  # Triton opens this port last
    return Server([*command, *flags], ports, *ready, **options)


def vllm_router(*workers):
    ports = free_ports(4)
    return Server(router_command("127.0.0.1", *ports[:2], workers), ports, f"http://127.0.0.1:{ports[0]}/health")


def write_repository(folder, name="tiny", pbtxt='backend: "python"\n', **settings):
    """Add a model whose model.json holds `settings` to the repository in `folder`."""
    version = Path(folder, name, "1")
    version.mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(pbtxt)
    (version / "model.py").write_text((ROOT / "backend/model.py").read_text())
    (version / "model.json").write_text(json.dumps(settings, default=str))
    return Path(folder)
