"""Gets an image's bytes from what a request names: base64, a data URI, or an allowed URL or file."""

import base64
import os
import re
import time
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import httpx

from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError
from halimede.protocol.http import request_within

MAX_REDIRECTS = 5

_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\s]*(=\s*){0,2}", re.ASCII)
_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]{1,20}):")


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
        except (ValueError, httpx.InvalidURL):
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

    def _fetch(self, address: str, deadline: float) -> bytes:
        url, headers = (
            httpx.URL(address),
            {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "halimede"},
        )
        if "%" in url.host:
            raise httpx.InvalidURL("its host has characters that no name has")
        for hop in range(MAX_REDIRECTS + 1):
            self._check_host(url, "is redirected to" if hop else "is on")
            try:
                with request_within(deadline - time.monotonic(), "GET", url, headers=headers) as response:
                    if response.has_redirect_location:
                        url = url.join(response.headers["Location"])
                    elif response.status_code == 200:  # raw, since a compressed body could unpack to any size
                        return next(response.iter_raw(self._config.max_image_bytes + 1), b"")
                    else:
                        raise BadImage(f"could not be fetched from {url.host}: HTTP status {response.status_code}")
            except (TimeoutError, httpx.TimeoutException):
                raise BadImage(f"was not fetched within media_timeout, {self._config.media_timeout:g} s") from None
            except httpx.HTTPError as error:
                cause = error if isinstance(error, httpx.ConnectError) else type(error).__name__
                raise BadImage(f"could not be fetched from {url.host}: {cause}") from None
        raise BadImage(f"is redirected more than {MAX_REDIRECTS} times")

    def _check_host(self, url: httpx.URL, verb: str) -> None:
        """This very object is then fetched, so no second parser can find another host in it."""
        if url.scheme not in ("http", "https") or url.userinfo or not url.raw_host:
            raise BadImage(f"{verb} a URL that is not http or https, has no host, or has a user name")
        host, port = url.raw_host.decode(), {"http": 80, "https": 443}[url.scheme] if url.port is None else url.port
        name = f"[{host}]" if ":" in host else host
        if {name, f"{name}:{port}"}.isdisjoint(self._config.allowed_media_domains):
            raise BadImage(f"{verb} {url.netloc.decode()!r:.80}, which is not in --allowed-media-domains")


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
