"""Every URL here leads to a server that the test started, whether it is allowed or not."""

import argparse
import base64
import contextlib
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from halimede.config.engine import EngineConfig
from halimede.config.flags import add_engine_flags, engine_config
from halimede.processing.images.sources import MAX_REDIRECTS, BadImage, Sources
from halimede.protocol.errors import LoadError

DATA = bytes(range(256))
ENCODED = base64.b64encode(DATA).decode()


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        name, _, query = self.path.partition("?")
        head, endless = {
            "/to": (f"302 Found\r\nLocation: {query}\r\n\r\n", b""),
            "/loop": ("307 Again\r\nLocation: /loop\r\n\r\n", b""),
            "/missing": ("404 Not Found\r\n\r\n", b""),
            "/endless": ("200 OK\r\n\r\n", b"x" * 65536),
            "/slow-body": ("200 OK\r\n\r\n", b"x"),
            "/slow-head": ("200 OK\r\nX: ", b"x"),
        }.get(name, ("200 OK\r\n\r\n" + DATA.decode("latin-1"), b""))
        with contextlib.suppress(OSError):
            self.wfile.write(f"HTTP/1.0 {head}".encode("latin-1"))
            while endless:
                self.wfile.write(endless)
                time.sleep(0.02)


@contextlib.contextmanager
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.seen, server.name = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def allowed():
    with site() as server:
        yield server


@pytest.fixture
def other():
    with site() as server:
        yield server


def read(source, seconds=60, **settings):
    return Sources(EngineConfig(model="unused", **settings)).read(source, time.monotonic() + seconds)


@pytest.mark.parametrize(
    "source",
    [
        ENCODED,
        ENCODED.rstrip("="),
        base64.urlsafe_b64encode(DATA).decode(),
        base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + ENCODED,
        " DATA:image/jpeg;charset=utf-8;Base64," + quote(ENCODED, safe=""),
        "data:image/png," + quote(DATA),
        DATA,
    ],
    ids=range(8),
)
def test_inline_data_in_its_usual_spellings(source):
    assert read(source) == DATA


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("data:image/png;base64,no*good", "not valid base64"),
        ("data:video/mp4;base64,AAAA", "is video"),
        ("data:audio/wav;base64,AAAA", "is audio"),
        ("photo.jpg", "--allowed-local-media-path"),
        ("blob:1234", "the scheme blob:"),
        ("http:///no-host", "has no host"),
        ("http://[/x", "well-formed"),
        (None, "got NoneType"),
        (ENCODED, "max_image_bytes, 255"),
    ],
    ids=range(9),
)
def test_refusals_name_the_cause(source, cause):
    with pytest.raises(BadImage, match=cause):
        read(source, max_image_bytes=255)


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    folder, beside = tmp_path / "media", tmp_path / "media2"
    for place in (folder, beside):
        place.mkdir()
        (place / "a b.png").write_bytes(DATA)
    (folder / "link.png").symlink_to(beside / "a b.png")
    os.mkfifo(folder / "pipe.png")
    allow = {"allowed_local_media_path": str(folder)}
    for name in ((folder / "a b.png").as_uri(), str(folder / "a b.png"), "a b.png"):
        assert read(name, **allow) == DATA
        with pytest.raises(BadImage, match="only under --allowed-local-media-path"):
            read(name)
    for name in ("link.png", "../media2/a b.png", "%2e%2e/media2/a b.png", "../absent.png"):
        with pytest.raises(BadImage, match="lies outside"):
            read(f"file://{folder}/{name}", **allow)
    for name in ("pipe.png", "absent.png", "."):
        with pytest.raises(BadImage, match="names no file"):
            read(name, **allow)
    with pytest.raises(BadImage, match="max_image_bytes"):
        read("a b.png", max_image_bytes=255, **allow)
    assert read(beside / "a b.png") == DATA  # a Path object is the calling program's own
    for bad in ("", str(tmp_path / "absent")):
        with pytest.raises(LoadError, match="allowed_local_media_path"):
            read(DATA, allowed_local_media_path=bad)


def test_an_allowed_host_is_fetched_from_and_may_redirect_to_another(allowed, other):
    assert read(f"http://{allowed.name}/a b.png?v=1", allowed_media_domains="127.0.0.1") == DATA
    assert read(f"HTTP://{allowed.name}/to?/b.png", allowed_media_domains=allowed.name) == DATA
    both = [allowed.name, other.name]
    assert read(f"http://{allowed.name}/to?http://{other.name}/c.png", allowed_media_domains=both) == DATA
    assert (allowed.seen[0], allowed.seen[2], other.seen) == ("/a%20b.png?v=1", "/b.png", ["/c.png"])


def test_no_other_host_is_asked(allowed, other, tmp_path):
    (tmp_path / "a.png").write_bytes(DATA)
    settings = {"allowed_media_domains": allowed.name, "allowed_local_media_path": str(tmp_path)}
    for url, cause in [
        (f"http://{other.name}/", "is on '127.0.0.1:.*not in --allowed-media-domains"),
        (f"http://{allowed.name}@{other.name}/", "user name"),
        (f"http://{allowed.name}/to?http://{other.name}/", "is redirected to .*not in --allowed-media-domains"),
        (f"http://{allowed.name}/to?//{other.name}/", "is redirected to .*not in --allowed-media-domains"),
        (f"http://{allowed.name}/to?{(tmp_path / 'a.png').as_uri()}", "not http or https"),
    ]:
        with pytest.raises(BadImage, match=cause):
            read(url, **settings)
    for domains in ([], ["localhost"]):
        with pytest.raises(BadImage, match="not in --allowed-media-domains"):
            read(f"http://{other.name}/", allowed_media_domains=domains)
    assert other.seen == []


@pytest.mark.parametrize(
    ("url", "seconds", "cause"),
    [
        ("http://{}/missing", 60, "HTTP status 404"),
        ("http://{}/loop", 60, f"redirected more than {MAX_REDIRECTS} times"),
        ("http://{}/endless", 60, "max_image_bytes"),
        ("http://{}/slow-body", 0.3, "media_timeout"),
        ("http://{}/slow-head", 0.3, "media_timeout"),
        ("https://{}/speaks-no-tls", 2, "could not be fetched|media_timeout"),
    ],
)
def test_a_fetch_is_bounded(allowed, url, seconds, cause):
    with pytest.raises(BadImage, match=cause):
        read(url.format(allowed.name), seconds, allowed_media_domains=allowed.name, max_image_bytes=100_000)


@pytest.mark.parametrize("domain", ["https://example.org", "*.example.org", "example.org/images"])
def test_a_domain_that_could_never_match_is_refused_at_load(domain):
    with pytest.raises(LoadError, match="allowed_media_domains: takes host or host:port"):
        EngineConfig(model="unused", allowed_media_domains=domain)


def test_the_flag_takes_several_domains(allowed, other):
    add_engine_flags(parser := argparse.ArgumentParser())
    config = engine_config(parser.parse_args(["unused", "--allowed-media-domains", allowed.name, other.name]))
    url = f"http://{allowed.name}/to?http://{other.name}/"
    assert Sources(config).read(url, time.monotonic() + 60) == DATA
