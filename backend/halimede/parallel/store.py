"""The store through which torch.distributed's ranks meet."""

import socket
from datetime import timedelta

import torch.distributed as dist


def serve_store(address: str, timeout: timedelta) -> tuple[dist.TCPStore, int]:
    """It, and its port. It gets a socket of our own, since it would listen on every address."""
    listener = socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0])
    port = listener.getsockname()[1]
    return dist.TCPStore(address, port, None, True, timeout, master_listen_fd=listener.detach()), port
