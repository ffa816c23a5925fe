"""The images' scripts, run outside a container."""

import json
import os
import subprocess
import sys

import pytest

from tests.servers import ROOT, Server, free_ports, wait_until

CARDS = ROOT.parent / "shared/samples/cards.jsonl"


def passed_on(tmp_path, words):
    """The arguments that the entry point gives to `halimede`."""
    (tmp_path / "halimede").write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
    (tmp_path / "halimede").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    return subprocess.check_output([ROOT / "docker/entrypoint.sh", *words], env=env, text=True).split("\0")[:-1]


@pytest.mark.parametrize("program", ["", "vllm serve", "/opt/conda/bin/vllm serve", "/opt/entrypoint.sh"])
def test_the_entry_point_passes_a_launch_line_on_word_for_word(tmp_path, program):
    words = ["/my model", "--port", "80", "--chat-template", '{{ "$HOME" }} *']
    assert passed_on(tmp_path, [*program.split(), *words]) == ["serve", *words]


@pytest.mark.skipif(not CARDS.exists(), reason="needs the cards' launch lines")
def test_the_entry_point_takes_every_cards_line(tmp_path):
    for card in map(json.loads, CARDS.read_text().splitlines()):
        for words in (card["sut"]["command"], card["ref"]["command"]):
            assert passed_on(tmp_path, words) == ["serve", *words[words.index("/model") :]]


def test_the_health_check_finds_the_port_of_the_launch_line():
    ports = free_ports(4)
    command = [ROOT / "docker/entrypoint.sh", "--triton-url", f"127.0.0.1:{ports[1]}", f"--port={ports[0]}"]
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}
    with Server(command, ports, wait=False, env=path) as server:
        wait_until(lambda: "Waiting" in server.log())
        check = [sys.executable, ROOT / "docker/healthcheck.py", str(server.process.pid)]
        result = subprocess.run(check, capture_output=True, text=True)
    assert result.returncode == 1 and f"Triton at 127.0.0.1:{ports[1]}" in result.stderr
