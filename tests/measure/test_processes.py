"""Ports for the servers that a measurement starts."""

import socket
from contextlib import ExitStack

from halimede.measure.processes import reserve_port


def test_a_reserved_port_goes_to_no_one_but_the_server_that_names_it():
    with ExitStack() as held:
        reserved = {reserve_port(held) for _ in range(100)}
        assert len(reserved) == 100
        for _ in range(3000):  # about ten of these would get one of the ports if they were free
            with socket.create_server(("127.0.0.1", 0)) as other:
                assert other.getsockname()[1] not in reserved
        with socket.create_server(("127.0.0.1", port := reserved.pop())):
            socket.create_connection(("127.0.0.1", port)).close()
