"""What happens when an HTTP client leaves, as docs/triton.md tells it."""

import json
from contextlib import closing
from http.client import HTTPConnection

from tests.servers import ROOT, fetch, wait_until
from tests.serving.triton.streams import ENDLESS


def leave(triton, route, **fields):
    """Waits for the work to end, and gives the counts of the outcomes that rose."""

    def outcomes():
        lines = fetch_lines(triton)
        return {line.split('outcome="')[1].split('"')[0]: float(line.split()[-1]) for line in lines}

    triton.settled_metric("halimede_requests_total")
    before = outcomes()
    with closing(HTTPConnection("127.0.0.1", triton.http_port)) as connection:
        connection.request("POST", f"/v2/models/tiny/{route}", json.dumps({"text_input": "a", **ENDLESS, **fields}))
        wait_until(lambda: triton.metric("halimede_requests_running") == 1)
    return wait_until(lambda: [name for name, count in outcomes().items() if count > before[name]])


def fetch_lines(triton):
    return [line for line in fetch(triton.metrics)[1].splitlines() if line.startswith("halimede_requests_total")]


def test_a_stream_stops_when_its_client_leaves(triton):
    assert leave(triton, "generate_stream", stream=True) == ["cancelled"]


def test_generate_runs_on_until_its_timeout_and_the_manual_says_so(triton):
    assert leave(triton, "generate", sampling_parameters=json.dumps({"timeout": 4})) == ["deadline_exceeded"]
    assert "cannot tell that a client of `/generate` has left" in " ".join(
        (ROOT / "docs/triton.md").read_text().split()
    )
