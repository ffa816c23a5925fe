"""The soak of a team's fleet: tenants, stored responses, a shared disk tier, weight updates and upgrades."""

import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from tests.checkpoints import trained
from tests.servers import halimede_serve, vllm_router, wait_until
from tests.soak.fleet import CROWDED, Fleet, make_cases, send
from tests.soak.soak import Troubles

KEYS = ["one", "two", "three"]
TENANTS = [{"name": key, "keys": key, "weight": 1 + index} for index, key in enumerate(KEYS)]
DISK_BYTES = 64 << 20
FLAGS = ["--served-model-name=soak", "--max-model-len=256", "--threads=1"]


class Team(Fleet):
    """Each answer is that of one of two sets of weights. Only the second server is killed, and both are upgraded."""

    def __init__(self, stack, model, seed):
        Troubles.__init__(self, seed)
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        base = open_checkpoint(EngineConfig(model=model)).path
        self.weights, self.cases, self.changes = (
            [base, trained(base, self.folder / "new", 0.02)],
            make_cases(self.rng),
            0,
        )
        self.versions = []
        for weights in self.weights:
            with halimede_serve(weights, *FLAGS, "--no-triton", "--no-enable-prefix-caching") as plain:
                self.versions.append([send(plain.port, *case, stream=False).tokens for case in self.cases])
        assert self.versions[0] != self.versions[1]

        (tenants := self.folder / "tenants.yaml").write_text(json.dumps(TENANTS))
        flags = [*FLAGS, *CROWDED, f"--tenants={tenants}", "--admin-key=boss", "--enable-rollout-api"]
        flags += [f"--kv-offloading-path={self.folder}", f"--kv-offloading-disk-size={DISK_BYTES / 2**30}"]
        self.servers = [stack.enter_context(halimede_serve(base, *flags, "--response-store-mib=1")) for _ in range(2)]
        workers = "--worker-urls", *(server.url for server in self.servers)
        self.router = stack.enter_context(vllm_router(*workers, "--api-key=one"))  # it drops some routes' own keys

    def holdings(self):
        wait_until(
            lambda: all(each.log().count("is unloaded") >= each.log().count("now go to") for each in self.servers)
        )
        return super().holdings()

    def solos_of(self, index):
        return [solos[index] for solos in self.versions]

    def send(self, route, body, stream=True, leave=False):
        return send(self.router.port, route, body, stream, leave, random.choice(KEYS))

    def _request(self, rng, index):
        route, body = self.cases[index]
        if route == "/v1/responses" and rng.random() < 0.5:
            self._check_store(rng, body)
        return super()._request(rng, index)

    def _check_store(self, rng, body):
        own, other = ({"authorization": f"Bearer {key}"} for key in rng.sample(KEYS, 2))
        with httpx.Client(base_url=self.servers[0].url, timeout=300) as client:
            if (made := client.post("/v1/responses", json=body, headers=own)).status_code == 429:
                return
            path = f"/v1/responses/{made.json().get('id')}"
            stored, hidden = client.get(path, headers=own), client.get(path, headers=other)
        self.outcomes["stored"] += 1
        if stored.json().get("output") != made.json().get("output", ()) or hidden.status_code != 404:
            self.faults.append(f"a stored response: {made.text}, then {stored.text} and {hidden.text}")

    def _kill(self):
        super()._kill()
        self.changes += 1
        for server in self.servers:
            self._update(server, self.weights[self.changes % 2])
        self._upgrade(self.servers[self.changes % 2], self.weights[self.changes // 2 % 2])
        for server in self.servers:
            self._update(server, self.weights[1 - self.changes % 2])
        if (size := sum(_size(file) for file in self.folder.glob("halimede-kv-*/*"))) > 1.15 * DISK_BYTES:
            self.faults.append(f"the disk tier holds {size} bytes")

    def _update(self, server, weights):
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}
        reply = httpx.post(
            f"{server.url}/collective_rpc", json=body, headers={"authorization": "Bearer boss"}, timeout=300
        )
        self.outcomes["updates"] += 1
        if not reply.is_success:
            self.faults.append(f"an update: {reply.text}")
        time.sleep(1)

    def _upgrade(self, server, weights):
        command = [sys.executable, "-m", "halimede.cli", "upgrade", f"--port={server.port}", weights]
        self.outcomes["upgrades"] += 1
        if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            self.faults.append(f"an upgrade: {done.stderr}")


def _size(file):
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def soak_team(model, warm_up_seconds, seconds, seed=0):
    with ExitStack() as stack:
        return Team(stack, str(model), random.Random(seed).random()).report(warm_up_seconds, seconds)
