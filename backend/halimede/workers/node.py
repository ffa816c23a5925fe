"""A node other than node 0: it offers its ranks to node 0, runs them, and offers them again when they are lost."""

import contextlib
import secrets
import signal
import socket
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from loguru import logger

from halimede.config.checkpoint import Checkpoint, open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.layout import Layout, plan_layout
from halimede.config.speculation import with_verifier
from halimede.protocol.errors import LoadError
from halimede.runner.loading.defaults import with_device_defaults
from halimede.runner.loading.select import check_loadable, needs_ranks
from halimede.workers.connection import Connection, keep_alive
from halimede.workers.identity import identity
from halimede.workers.messages import PROTOCOL, Admission, Hello
from halimede.workers.process import RankProcesses
from halimede.workers.rendezvous import HELLO_BYTES, HELLO_SECONDS

CONNECT_SECONDS = 3.0
POLL_SECONDS = 0.5


def serve_node(config: EngineConfig) -> int:
    """Run until SIGTERM or SIGINT. Raises LoadError if node 0 refuses this node."""
    config = with_verifier(config)
    layout, described = plan_layout(config), open_checkpoint(config, weights=False)
    check_loadable(config, described)
    needs_ranks(config, described, layout)  # refuses a layout that cannot work
    checkpoint = open_checkpoint(config)
    node = Node(with_device_defaults(config, checkpoint, layout), checkpoint, layout)
    replicas = {replica for replica, _ in layout.devices}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ThreadPoolExecutor(len(replicas)) as threads:
        try:
            ended, _ = wait([threads.submit(node.run, replica) for replica in replicas], return_when=FIRST_EXCEPTION)
            ended.pop().result()
        except KeyboardInterrupt:
            pass
        finally:
            node.stopping.set()
    return 0


class Node:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, layout: Layout) -> None:
        self.stopping = threading.Event()
        self._config, self._checkpoint, self._layout = config, checkpoint, layout
        self._identity = identity(config, checkpoint, layout)

    def run(self, replica: int) -> None:
        config, reminder = self._config, 0.0
        while not self.stopping.is_set():
            with contextlib.ExitStack() as undo:
                attempt, ranks = secrets.token_hex(8), self._layout.ranks(replica, self._layout.node)
                try:
                    links = {rank: self._offer(replica, rank, attempt, undo) for rank in ranks}
                except (OSError, UnicodeError) as error:
                    if time.monotonic() > reminder:
                        logger.info("Waiting for node 0 at {}:{} ({})", config.master_addr, config.master_port, error)
                        reminder = time.monotonic() + 30
                else:
                    processes = undo.enter_context(
                        contextlib.closing(RankProcesses(config, self._checkpoint, self._layout))
                    )
                    processes.start(replica, {rank: link.socket for rank, link in links.items()})
                    logger.info("Node {} runs ranks {} of replica {}", self._layout.node, ranks, replica)
                    self._watch(processes, links)
                    reminder = 0.0
            self.stopping.wait(POLL_SECONDS)

    def _offer(self, replica: int, rank: int, attempt: str, undo: contextlib.ExitStack) -> Connection:
        config = self._config
        connection = socket.create_connection((config.master_addr, config.master_port), CONNECT_SECONDS)
        link = undo.enter_context(
            contextlib.closing(Connection(keep_alive(connection, config.rank_timeout), Admission, HELLO_BYTES))
        )
        # Heartbeats keep this end from ever being idle, so it is their time-out that finds a cut link.
        milliseconds = min(int(1000 * config.rank_timeout) + 1, 2**31 - 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        connection.settimeout(HELLO_SECONDS)
        link.send(Hello(PROTOCOL, self._layout.node, replica, rank, attempt, self._identity))
        answer: Admission = link.receive()  # what follows it is for the rank
        connection.settimeout(None)
        if answer.refusal:
            raise (LoadError if answer.final else ConnectionError)(answer.refusal)
        return link

    def _watch(self, processes: RankProcesses, links: dict[int, Connection]) -> None:
        while not self.stopping.wait(POLL_SECONDS):
            for rank, link in links.items():
                if fate := "lost its link to node 0" if link.hung_up() else processes.fate(rank):
                    logger.warning("Rank {} {}", rank, fate)
                    return
