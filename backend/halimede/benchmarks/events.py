"""Counts a gateway's server-sent events on bare sockets, which take far less of the machine than an HTTP client."""

import json
import selectors
import socket
import time
from contextlib import ExitStack

from halimede.measure.processes import Failed


def events_per_second(port: int, streams: int, tokens: int) -> float:
    """Over all the streams, from when the last has begun until the first ends."""
    body = json.dumps({"prompt": [260] * 8, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(streams):
            link = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            link.sendall(f"{head}\r\n\r\n{body}".encode())
            selector.register(link, selectors.EVENT_READ, link)
        begun, events, start, end = set(), 0, 0.0, 0.0
        while selector.get_map():
            if not (ready := selector.select(60)):
                raise Failed("the streams were silent for a minute")
            for key, _ in ready:
                data, now = key.data.recv(1 << 16), time.perf_counter()
                if key.fd not in begun and not data.startswith(b"HTTP/1.1 200"):
                    raise Failed(f"a request was refused: {data[-300:]!r}")
                begun.add(key.fd)
                events += data.count(b"data: ") if start and not end else 0
                start = start or now * (len(begun) == streams)
                if not data:
                    selector.unregister(key.data)
                    end = end or now
            time.sleep(0.005)  # so that many are read at each waking
    if not 0 < start < end:
        raise Failed("a stream ended before the last began")
    return events / (end - start)
