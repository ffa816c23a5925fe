"""Mooncake listens on every interface, so these tests run in a network namespace that has only loopback."""

import ctypes
import fcntl
import os
import socket
import struct

import pytest

from halimede.config.engine import EngineConfig
from halimede.config.hub import find_model

CLONE_NEWNET, SIOCSIFFLAGS, UP_AND_RUNNING = 0x40000000, 0x8914, 0x41


@pytest.fixture(scope="session")
def smollm2_folder(smollm2):
    """Of a wider scope than the namespace, so that it is fetched before."""
    return str(find_model(EngineConfig(model=smollm2)))


@pytest.fixture(scope="module", autouse=True)
def own_network(request):
    """It holds for this thread, and for the threads and processes that it starts.

    So these tests cannot use gRPC themselves: it connects from threads that earlier tests started outside.
    """
    pytest.importorskip("mooncake.engine", reason="Mooncake needs Debian's libibverbs1", exc_type=ImportError)
    if any("smollm2_folder" in item.fixturenames for item in request.session.items if item.module is request.module):
        request.getfixturevalue("smollm2_folder")
    libc, outer = ctypes.CDLL(None, use_errno=True), os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip("a network namespace needs root; `unshare --map-root-user --net pytest ...` gives one")
        with socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))
        assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
        yield
        libc.setns(outer, CLONE_NEWNET)
    finally:
        os.close(outer)
