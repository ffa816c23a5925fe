"""Gets an image's or a video's bytes from what a request names: base64, a data URI, or an allowed URL or file."""

import base64
import io
import os
import re
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import httpx

from halimede.config.engine import MAX_TAKEN_FRAMES, EngineConfig
from halimede.protocol.errors import LoadError
from halimede.protocol.http import request_within

MAX_REDIRECTS = 5

_IN_MEMORY = 32 << 20  # a longer download goes to a temporary file
_FRAMES = re.compile(r"\s*data:video/jpeg\s*;\s*base64,", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\s]*(=\s*){0,2}", re.ASCII)
_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]{1,20}):")


class BadImage(Exception):
    """Why an image or a video is refused."""


class Sources:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._folder = None
        if (folder := config.allowed_local_media_path) is not None:
            self._folder = Path(folder).expanduser().resolve()
            if not folder or not self._folder.is_dir():
                raise LoadError(f"allowed_local_media_path: {folder!r} is not a folder")

    def read(self, source: object, deadline: float) -> bytes:
        """An image's file. `deadline` is by time.monotonic()."""
        with self._open(source, "image", deadline) as file:
            return file.read(self._limit("image"))

    def open_video(self, source: object, deadline: float) -> IO[bytes]:
        return self._open(source, "video", deadline)

    def _open(self, source: object, kind: str, deadline: float) -> IO[bytes]:
        """Bytes and paths can only come from this process, and are trusted."""
        file: IO[bytes]
        if isinstance(source, bytes | bytearray):
            file = io.BytesIO(source)
        elif isinstance(source, os.PathLike):
            file = _open_file(Path(source))
        elif isinstance(source, str):
            file = self._open_named(source, kind, deadline)
        else:
            raise BadImage(f"must be a data URI, a URL or base64 (got {type(source).__name__})")
        with ExitStack() as refused:
            refused.enter_context(file)
            self._check_size(file.seek(0, os.SEEK_END), kind)
            refused.pop_all()
        file.seek(0)
        return file

    def _limit(self, kind: str) -> int:
        return self._config.max_image_bytes if kind == "image" else self._config.max_video_bytes

    def _check_size(self, size: int, kind: str) -> None:
        if size > self._limit(kind):
            raise BadImage(f"is larger than max_{kind}_bytes, {self._limit(kind)}")

    def _open_named(self, source: str, kind: str, deadline: float) -> IO[bytes]:
        scheme = match[1].lower() if (match := _SCHEME.match(source)) else None
        try:
            if scheme == "data":
                return io.BytesIO(_from_data_uri(source, kind))
            if scheme in ("http", "https"):
                return self._fetch(source.strip(), kind, deadline)
            if scheme == "file":
                parts = urlsplit(source.strip())
                if parts.netloc not in ("", "localhost"):
                    raise BadImage("a file URL must have the form file:///path")
                return self._open_allowed_file(unquote(parts.path))
            if scheme:
                raise BadImage(f"the scheme {scheme}: is not one of data:, http:, https: and file:")
            return io.BytesIO(_from_base64(source)) if _BASE64.fullmatch(source) else self._open_allowed_file(source)
        except (ValueError, httpx.InvalidURL):
            raise BadImage("is not a well-formed URL, path or base64") from None

    def _open_allowed_file(self, name: str) -> IO[bytes]:
        if self._folder is None:
            raise BadImage("is not base64 or a data URI, and files are read only under --allowed-local-media-path")
        # One answer for all that lies outside, so that nobody learns what exists there.
        path = Path(os.path.realpath(self._folder / name))
        if not path.is_relative_to(self._folder):
            raise BadImage("lies outside --allowed-local-media-path")
        return _open_file(path)

    def _fetch(self, address: str, kind: str, deadline: float) -> IO[bytes]:
        url = httpx.URL(address)
        headers = {"Accept": f"{kind}/*", "Accept-Encoding": "identity", "User-Agent": "halimede"}
        if "%" in url.host:
            raise httpx.InvalidURL("its host has characters that no name has")
        for hop in range(MAX_REDIRECTS + 1):
            self._check_host(url, "is redirected to" if hop else "is on")
            try:
                with ExitStack() as failed:
                    with request_within(deadline - time.monotonic(), "GET", url, headers=headers) as response:
                        if response.has_redirect_location:
                            url = url.join(response.headers["Location"])
                            continue
                        if response.status_code != 200:
                            raise BadImage(f"could not be fetched from {url.host}: HTTP status {response.status_code}")
                        self._check_size(int(response.headers.get("Content-Length", 0)), kind)
                        file = failed.enter_context(SpooledTemporaryFile(_IN_MEMORY))
                        for chunk in response.iter_raw():  # raw, since a compressed body could unpack to any size
                            self._check_size(file.tell() + len(chunk), kind)
                            file.write(chunk)
                    failed.pop_all()
                    return file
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


def split_frames(source: object) -> Any:
    """The frames of a video that is given as frames, or None if it is a file."""
    if isinstance(source, str) and (match := _FRAMES.match(source)):
        return [f"data:;base64,{frame}" for frame in source[match.end() :].split(",", MAX_TAKEN_FRAMES)]
    return source if isinstance(source, list | tuple) or hasattr(source, "ndim") else None


def _open_file(path: Path) -> IO[bytes]:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise BadImage("names no file")
        return path.open("rb")
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}") from None


def _from_data_uri(uri: str, wanted: str) -> bytes:
    header, _, body = uri.partition(",")
    kind, *options = (word.strip().lower() for word in header.partition(":")[2].split(";"))
    if kind.startswith(("video/", "audio/")) and kind[:5] != wanted:
        raise BadImage(f"is {kind[:5]}, and only {wanted}s are taken here")
    return _from_base64(unquote(body)) if "base64" in options else unquote_to_bytes(body)


def _from_base64(text: str) -> bytes:
    """Either alphabet, with or without line breaks and padding."""
    text = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise BadImage("is not valid base64") from None
