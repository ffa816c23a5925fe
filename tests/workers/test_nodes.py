"""Several nodes on this machine's loopback: who is let in, and tensor parallelism over gloo."""

import contextlib
import pickle
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.layout import plan_layout
from halimede.engine.fuse import Fuse
from halimede.protocol.errors import LoadError
from halimede.workers.connection import pack
from halimede.workers.identity import identity
from halimede.workers.messages import Alive
from halimede.workers.node import Node
from halimede.workers.rendezvous import Rendezvous
from tests.checkpoints import edit_json
from tests.servers import free_ports
from tests.workers.ranks import assert_close, open_engine, ranks_of, results, settings


@pytest.fixture
def cluster():
    return {"tensor_parallel_size": 2, "nnodes": 2, "master_port": free_ports(1)[0]}


def parts(model, **changes):
    config = EngineConfig(**settings(model, **changes))
    return config, open_checkpoint(config), plan_layout(config)


@pytest.fixture
def rendezvous(tiny_model, cluster):
    config, checkpoint, layout = parts(tiny_model, **cluster)
    with contextlib.closing(Rendezvous(config, layout, identity(config, checkpoint, layout))) as rendezvous:
        yield rendezvous


def test_a_node_that_differs_is_refused_with_the_difference(tiny_model, tmp_path, cluster, rendezvous):
    def refusal(**changes):
        with pytest.raises(LoadError) as error:
            Node(*parts(folder, **cluster, node_rank=1, **changes)).run(0)
        return str(error.value)

    folder = shutil.copytree(tiny_model, tmp_path / "model")
    assert refusal(block_size=32) == "node 1 was refused: block_size is 32 on node 1 and 16 on node 0"
    weights = load_file(tiny_model / "model.safetensors")
    weights["model.layers.3.mlp.up_proj.weight"] *= 2
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert "the content of model.safetensors is" in refusal()
    edit_json(folder / "config.json", rms_norm_eps=0.5)
    assert "rms_norm_eps in config.json is 0.5 on node 1" in refusal()


def test_stray_connections_and_a_second_node_of_one_rank_are_turned_away(tiny_model, tmp_path, cluster, rendezvous):
    for data in (b"GET / HTTP/1.1\r\n\r\n", pickle.dumps({"node": 1}), pack(Alive()), b"\x01\0\0\0\xc1"):
        with socket.create_connection(("127.0.0.1", cluster["master_port"]), 30) as stray:
            stray.sendall(data)
            with contextlib.suppress(ConnectionResetError):  # if it was closed with some unread
                assert stray.recv(1) == b""
    node = Node(*parts(shutil.copytree(tiny_model, tmp_path / "elsewhere"), **cluster, node_rank=1, threads=3))
    with contextlib.ExitStack() as undo:
        node._offer(0, 1, "first", undo)
        with pytest.raises(ConnectionError, match="already has a node 1"):
            node._offer(0, 1, "second", undo)
        rendezvous.take(0, Fuse()).pop(1).close()


def test_a_busy_master_port_is_named_and_a_wait_for_nodes_can_be_ended(tiny_model, cluster, rendezvous):
    with pytest.raises(LoadError, match=f"master_port: .*{cluster['master_port']}"):
        open_engine(tiny_model, **cluster)
    fuse = Fuse()
    threading.Timer(0.05, fuse.blow, ["shutting down"]).start()
    with pytest.raises(LoadError, match="shutting down"):
        rendezvous.take(0, fuse)


def test_a_stage_that_spans_nodes_matches_one_rank_and_is_batch_invariant(tiny_model, cluster, one_rank):
    node = Node(*parts(tiny_model, **cluster, node_rank=1))
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(node.run, 0)  # before node 0 listens
        try:
            with open_engine(tiny_model, **cluster) as engine:
                together = results(engine)
                assert_close(together, one_rank)
                assert together == results(engine, together=False, salt="cold")
        finally:
            node.stopping.set()
        running.result()
    assert not ranks_of()
