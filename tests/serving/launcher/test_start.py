"""What the launcher says at the start, and what it leaves behind."""

import signal

from tests.servers import alive, fetch, free_ports, halimede_serve, wait_until


def folders(path):
    return set(path.glob("halimede-*"))


def test_ready_is_true_and_a_killed_launcher_leaves_no_folder(tiny_model, tmp_path):
    with halimede_serve(tiny_model, env={"TMPDIR": str(tmp_path)}, wait=False) as server:
        wait_until(lambda: fetch(f"{server.url}/health")[0] and "Ready" in server.log(), 300)
        assert fetch(f"{server.url}/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200
        assert "Loaded" in server.log() and "CudaDriverHelper" not in server.log()

        started = server.descendants()
        assert len(folders(tmp_path)) == 1
        server.process.kill()
        wait_until(lambda: not any(map(alive, started)))
    assert not folders(tmp_path)


def test_the_next_launcher_removes_a_dead_ones_folder_and_no_other(tiny_model, tmp_path):
    def launch():
        return halimede_serve(tiny_model, env={"TMPDIR": str(tmp_path)}, wait=False)

    def written(known):
        return wait_until(lambda: {link.parent for link in tmp_path.glob("halimede-*/link")} - known)

    with launch() as living:
        own = written(set())
        living.process.send_signal(signal.SIGSTOP)
        with launch():  # leaving kills it with all that it started, so nothing can clean up
            dead = written(own)
        with launch():
            new = written(own | dead)
            assert folders(tmp_path) == own | new


def test_a_gateway_is_not_ready_without_its_triton():
    with halimede_serve(None, "--triton-url", f"127.0.0.1:{free_ports(1)[0]}", wait=False) as gateway:
        wait_until(lambda: "Waiting" in gateway.log() or "Ready" in gateway.log())
        assert fetch(f"{gateway.url}/health")[0] == 503 and "Ready" not in gateway.log()
