"""Gets an image's bytes from what a request names: base64, a data URI, or an allowed URL or file."""

import base64
import contextlib
import http.client
import os
import re
import socket
import threading
import time
from pathlib import Path
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError

MAX_REDIRECTS = 5

_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\s]*(=\s*){0,2}", re.ASCII)
_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]{1,20}):")
_URL_MARKS = "%/:=&?~+!$,;'@()*[]"


class BadImage(Exception):
    """Why an image is refused."""


class Sources:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._folder = None
        if (folder := config.allowed_local_media_path) is not None:
            self._folder = Path(folder).expanduser().resolve()
            if not folder or not self._folder.is_dir():
                raise LoadError(f"allowed_local_media_path: {folder!r} is not a folder")

    def read(self, source: object, deadline: float) -> bytes:
        """`deadline` is by time.monotonic(). Bytes and paths can only come from this process, and are trusted."""
        if isinstance(source, bytes | bytearray):
            data = bytes(source)
        elif isinstance(source, os.PathLike):
            data = self._read_file(Path(source))
        elif isinstance(source, str):
            data = self._read_named(source, deadline)
        else:
            raise BadImage(f"must be a data URI, a URL or base64 (got {type(source).__name__})")
        if len(data) > self._config.max_image_bytes:
            raise BadImage(f"is larger than max_image_bytes, {self._config.max_image_bytes}")
        return data

    def _read_named(self, source: str, deadline: float) -> bytes:
        scheme = match[1].lower() if (match := _SCHEME.match(source)) else None
        try:
            if scheme == "data":
                return _from_data_uri(source)
            if scheme in ("http", "https"):
                return self._fetch(source.strip(), deadline)
            if scheme == "file":
                parts = urlsplit(source.strip())
                if parts.netloc not in ("", "localhost"):
                    raise BadImage("a file URL must have the form file:///path")
                return self._read_allowed_file(unquote(parts.path))
            if scheme:
                raise BadImage(f"the scheme {scheme}: is not one of data:, http:, https: and file:")
            return _from_base64(source) if _BASE64.fullmatch(source) else self._read_allowed_file(source)
        except (ValueError, http.client.InvalidURL):
            raise BadImage("is not a well-formed URL, path or base64") from None

    def _read_allowed_file(self, name: str) -> bytes:
        if self._folder is None:
            raise BadImage("is not base64 or a data URI, and files are read only under --allowed-local-media-path")
        # One answer for all that lies outside, so that nobody learns what exists there.
        path = Path(os.path.realpath(self._folder / name))
        if not path.is_relative_to(self._folder):
            raise BadImage("lies outside --allowed-local-media-path")
        return self._read_file(path)

    def _read_file(self, path: Path) -> bytes:
        try:
            if not path.is_file():  # opening a pipe would wait for ever
                raise BadImage("names no file")
            with path.open("rb") as file:
                return file.read(self._config.max_image_bytes + 1)
        except OSError as error:
            raise BadImage(f"cannot be read: {error.strerror}") from None

    def _fetch(self, url: str, deadline: float) -> bytes:
        for hop in range(MAX_REDIRECTS + 1):
            connection, target = self._connection(url, "is redirected to" if hop else "is on")
            try:
                with contextlib.closing(connection):
                    location, data = _get(connection, target, deadline, self._config.max_image_bytes)
            except TimeoutError:
                raise BadImage(f"was not fetched within media_timeout, {self._config.media_timeout:g} s") from None
            except (OSError, http.client.HTTPException) as error:
                cause = getattr(error, "strerror", None) or type(error).__name__
                raise BadImage(f"could not be fetched from {connection.host}: {cause}") from None
            if location is None:
                return data
            url = urljoin(url, location)
        raise BadImage(f"is redirected more than {MAX_REDIRECTS} times")

    def _connection(self, url: str, verb: str) -> tuple[http.client.HTTPConnection, str]:
        """An unopened connection to the very host that was checked, and the path to ask for."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or not parts.hostname:
            raise BadImage(f"{verb} a URL that is not http or https, has no host, or has a user name")
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        host, port = parts.hostname, kind.default_port if parts.port is None else parts.port
        name = f"[{host}]" if ":" in host else host
        if {name, f"{name}:{port}"}.isdisjoint(self._config.allowed_media_domains):
            raise BadImage(f"{verb} {parts.netloc!r:.80}, which is not in --allowed-media-domains")
        return kind(host, port), quote((parts.path or "/") + ("?" + parts.query if parts.query else ""), _URL_MARKS)


def _get(connection: http.client.HTTPConnection, target: str, deadline: float, limit: int) -> tuple[str | None, bytes]:
    """Where the answer redirects to, or else its body, cut just past `limit`."""
    connection.timeout = deadline - time.monotonic()
    if connection.timeout <= 0:
        raise TimeoutError
    connection.connect()
    # A socket's time-out starts again with every byte, so it does not stop a server that drips.
    timer = threading.Timer(deadline - time.monotonic(), _cut, [connection.sock])
    timer.start()
    try:
        connection.request("GET", target, headers={"Accept": "image/*", "User-Agent": "halimede"})
        with connection.getresponse() as response:
            if response.status in (301, 302, 303, 307, 308) and (location := response.getheader("Location")):
                return location, b""
            if response.status != 200:
                raise BadImage(f"could not be fetched from {connection.host}: HTTP status {response.status}")
            return None, response.read(limit + 1)
    finally:
        timer.cancel()
        if time.monotonic() >= deadline:  # whatever came of a cut connection is incomplete
            raise TimeoutError


def _cut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath TLS, whose state another thread is using


def _from_data_uri(uri: str) -> bytes:
    header, _, body = uri.partition(",")
    kind, *options = (word.strip().lower() for word in header.partition(":")[2].split(";"))
    if kind.startswith(("video/", "audio/")):
        raise BadImage(f"is {kind[:5]}, and only images are supported")
    return _from_base64(unquote(body)) if "base64" in options else unquote_to_bytes(body)


def _from_base64(text: str) -> bytes:
    """Either alphabet, with or without line breaks and padding."""
    text = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise BadImage("is not valid base64") from None
