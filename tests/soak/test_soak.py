import subprocess
import sys

import psutil
import pytest

from tests.servers import halimede_serve
from tests.soak.fleet import soak_fleet
from tests.soak.holdings import grown, holdings
from tests.soak.soak import FLAGS, Soak, soak

# Each line is the name of a thread to start, or "file" for one to open.
LEAKY = """
import pathlib, sys, threading
kept = []
print(flush=True)
for name in map(str.strip, sys.stdin):
    if name == "file":
        kept.append(open(sys.executable))
    else:
        (thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
        pathlib.Path(f"/proc/self/task/{thread.native_id}/comm").write_text(name)
    print(flush=True)
"""


@pytest.mark.long
def test_ten_seconds_of_trouble_lose_no_request_and_change_no_token(tiny_model):
    with halimede_serve(tiny_model, *FLAGS) as server:
        run = Soak(server, seed=1)
        run.run(10)
        run.holdings()  # it waits for every block to come back
    assert run.faults == [] and run.outcomes["success"] and run.outcomes["overloaded"]


@pytest.mark.long
def test_a_minute_of_trouble_loses_no_request_and_changes_no_token(tiny_model):
    report = soak(tiny_model, warm_up_seconds=20, seconds=40)
    assert report["faults"] == []
    assert all(report["outcomes"][ending] for ending in ("success", "left", "invalid_argument", "overloaded"))
    assert report["engine"]["restarts"] == report["kills"] == 2
    assert report["engine"]["preemptions"] and report["engine"]["cached_tokens"]


@pytest.mark.long
def test_a_fleet_in_trouble_loses_no_request_and_changes_no_text(tiny_model):
    report = soak_fleet(tiny_model, tiny_model, warm_up_seconds=20, seconds=30)
    assert report["faults"] == [] and report["kills"] == 2
    assert all(report["outcomes"][ending] for ending in ("success", "left", "invalid_argument"))
    assert all(report["engine"][name] for name in ("preemptions", "cached_tokens", "drafted_tokens"))


@pytest.mark.parametrize("leaks", [["own"], ["file"], ["event_engine"], ["grpc_global_tim", "own"]])
def test_one_leak_is_seen(leaks):
    with subprocess.Popen([sys.executable, "-c", LEAKY], stdin=-1, stdout=-1, text=True) as child:
        child.stdout.readline()
        before = holdings([psutil.Process(child.pid)])
        for leak in leaks:
            print(leak, file=child.stdin, flush=True)
            child.stdout.readline()
        after = holdings([psutil.Process(child.pid)])
    assert all(any(leak in name for name in grown(before, after)) for leak in leaks)
