"""Where the other nodes meet node 0. A node opens one link for each of its ranks, and says hello on it."""

import contextlib
import socket
import threading
import time

from loguru import logger

from halimede.config.engine import EngineConfig
from halimede.config.layout import Layout
from halimede.engine.fuse import Fuse
from halimede.protocol.errors import LoadError
from halimede.protocol.facts import differences
from halimede.workers.connection import Connection, keep_alive
from halimede.workers.messages import PROTOCOL, Admission, FromRank, Hello

HELLO_BYTES = 1 << 20
HELLO_SECONDS = 10.0


class Rendezvous:
    def __init__(self, config: EngineConfig, layout: Layout, identity: dict[str, str]) -> None:
        self._config, self._layout, self._identity = config, layout, identity
        self._address = f"{config.master_addr}:{config.master_port}"
        self._waiting: dict[tuple[int, int], tuple[str, Connection]] = {}  # (replica, rank): (its node's attempt, link)
        self._changed = threading.Condition()
        self._closed = False
        try:
            family, *_, address = socket.getaddrinfo(config.master_addr, config.master_port, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            raise LoadError(f"master_addr and master_port: node 0 cannot listen on {self._address}: {error}") from None
        threading.Thread(target=self._accept, name="halimede-rendezvous", daemon=True).start()

    def take(self, replica: int, fuse: Fuse) -> dict[int, Connection]:
        """Wait for the links of all of a replica's ranks on other nodes."""
        nodes, reminder = self._layout.nodes[replica], 0.0
        ranks = [rank for rank, node in enumerate(nodes) if node]
        with self._changed:
            while not fuse.reason:
                self._drop_lost()
                missing = sorted({nodes[rank] for rank in ranks if (replica, rank) not in self._waiting})
                if not missing:
                    return {rank: self._waiting.pop((replica, rank))[1] for rank in ranks}
                if time.monotonic() > reminder:
                    logger.info("Waiting on {} for node {}", self._address, ", ".join(map(str, missing)))
                    reminder = time.monotonic() + 30
                self._changed.wait(0.5)
        raise LoadError(fuse.reason)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
            while self._waiting:
                self._waiting.popitem()[1][1].close()

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.1)
            else:
                threading.Thread(target=self._greet, args=(connection,), daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        try:
            keep_alive(connection, self._config.rank_timeout).settimeout(HELLO_SECONDS)
            hello = Connection(connection, Hello, HELLO_BYTES).receive()
            connection.settimeout(None)
            if self._admit(Connection(connection, FromRank), hello):
                return
        except (OSError, ValueError, LookupError):
            logger.warning("A connection to {} did not come from a Halimede node, and was closed", self._address)
        connection.close()

    def _admit(self, link: Connection, hello: Hello) -> bool:
        node, replica, rank, attempt = hello.node, hello.replica, hello.rank, hello.attempt
        problems = differences(self._identity, hello.identity, "on node 0", f"on node {node}")
        if hello.protocol != PROTOCOL:
            problems = [f"it speaks {hello.protocol!r:.40}, and node 0 speaks {PROTOCOL!r}"]
        if problems:
            reason = f"node {node} was refused: {'; '.join(problems[:8])}"
            logger.error(reason)
            link.send(Admission(reason, final=True))
            return False
        ranks = self._layout.ranks(replica, node)
        if node == 0 or replica < 0 or rank not in ranks:
            raise ValueError("no such rank")
        with self._changed:
            self._drop_lost()
            # The ranks of a node share memory, so they must all be of one attempt.
            rivals = [self._waiting[replica, one][0] for one in ranks if (replica, one) in self._waiting]
            if self._closed or (replica, rank) in self._waiting or set(rivals) - {attempt}:
                link.send(Admission(f"node 0 already has a node {node} waiting"))
                return False
            link.send(Admission())
            self._waiting[replica, rank] = attempt, link
            self._changed.notify_all()
        return True

    def _drop_lost(self) -> None:
        for key in [key for key, (_, link) in self._waiting.items() if link.hung_up()]:
            self._waiting.pop(key)[1].close()
