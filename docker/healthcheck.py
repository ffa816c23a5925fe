"""Succeeds while `halimede serve` answers /health, on whichever address its launch line chose.

The argument is the process at or under which to look for it; by default 1, the container's first.
"""

import http.client
import ssl
import sys
from pathlib import Path

import psutil

from halimede.cli import parse


def main(first: psutil.Process) -> str | None:
    for process in (first, *first.children()):
        words = process.cmdline()
        if words[2:3] == ["serve"] and Path(words[1]).name == "halimede":  # after the interpreter
            args = parse(words[2:])
            break
    else:
        return "halimede serve is not running"
    if args.node_rank and int(args.node_rank):
        return None  # only node 0 has a gateway
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host, args.host)
    connection = http.client.HTTPConnection(host, args.port, timeout=12)
    if args.ssl_certfile:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # it is this container's own server
        context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile)  # in case it asks clients for one
        connection = http.client.HTTPSConnection(host, args.port, timeout=12, context=context)
    try:
        connection.request("GET", "/health")
        response = connection.getresponse()
    except OSError as error:
        return f"port {args.port}: {error}"
    return None if response.status == 200 else response.read().decode()


if __name__ == "__main__":
    sys.exit(main(psutil.Process(int(sys.argv[1]) if sys.argv[1:] else 1)))
