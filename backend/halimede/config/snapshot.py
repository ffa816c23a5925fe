"""One commit of a hub repository, and its folder in the hub's cache.

Files are fetched by name, as transformers does it, since some mirrors serve files and cannot list them.
"""

import fnmatch
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from halimede.config.progress import Progress
from halimede.protocol.errors import LoadError

_THREADS = 8


class Unavailable(OSError):
    """A file that is needed could not be had. The text gives the cause."""


@contextmanager
def open_snapshot(name: str, revision: str | None, cache: str | None, setting: str) -> Iterator["Snapshot"]:
    """Whatever goes wrong inside becomes a LoadError for that setting."""
    try:
        yield Snapshot(name, revision, cache and os.path.expanduser(cache))
    except LoadError:
        raise
    except Exception as error:  # the hub's client raises many unrelated types
        raise LoadError(f"{setting}: {name} is not a folder, and the hub did not supply it: {_cause(error)}") from error


class Snapshot:
    """The first file that is found settles the commit, so all files come from the same one.

    A file is present, absent or unknown. It is unknown if it is not in the cache, and the hub cannot be asked.
    """

    def __init__(self, name: str, revision: str | None, cache: str | None) -> None:
        self._name, self._revision, self._cache = name, revision, cache
        self._folder: Path | None = None
        self._was_cached = False
        self._absent: set[str] = set()
        self._unknown: set[str] = set()
        self._failure: Exception | None = None  # why the hub cannot be asked
        self._listed: set[str] | None = None  # if a client has left the commit's listing in the cache

    @property
    def folder(self) -> Path:
        if self._folder is None:
            tried = ", ".join(sorted(self._absent))
            raise Unavailable(_cause(self._failure) if self._failure else f"it has none of {tried}")
        return self._folder

    def has(self, file: str) -> bool:
        return self._folder is not None and (self._folder / file).exists()

    def fetch(self, *files: str) -> None:
        """Those of the files that exist. Only a snapshot that was in the cache already may leave any unknown."""
        waiting = list(dict.fromkeys(files))
        while waiting and self._folder is None:
            self._fetch(waiting.pop(0))
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(self._fetch, [file for file in waiting if not self._known_absent(file)]))
        if self._failure and self._folder and not self._was_cached:
            self.check_known(*sorted(self._unknown))

    def require(self, *files: str) -> None:
        self.fetch(*files)
        self.check_known(*files)
        missing = [file for file in files if not self.has(file)]
        if missing:
            raise Unavailable(f"it has no {missing[0]}")

    def check_known(self, *files: str) -> None:
        """For files whose absence changes the result, and so must be certain."""
        unknown = [file for file in files if file in self._unknown]
        if unknown and self._failure:
            raise Unavailable(f"{unknown[0]} is not in the cache, and could not be fetched: {_cause(self._failure)}")

    def matching(self, *patterns: str) -> list[str]:
        """The names that fit a pattern. If the hub cannot list them, those in the cache, and with none, an error."""
        from huggingface_hub import list_repo_files, snapshot_download

        def fitting(names: list[str]) -> list[str]:
            return sorted(name for name in names if any(fnmatch.fnmatchcase(name, each) for each in patterns))

        try:
            return fitting(list_repo_files(self._name, revision=self._revision))
        except Exception as error:
            cached: list[str] = []
            with suppress(OSError):
                options: dict[str, Any] = {"revision": self._revision, "cache_dir": self._cache, "allow_patterns": []}
                folder = Path(snapshot_download(self._name, local_files_only=True, **options))
                cached = fitting([file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()])
            if not cached:
                raise Unavailable(f"its files could not be listed to find {patterns[0]}: {_cause(error)}") from error
            return cached

    def is_cached(self, file: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self._name, file, self._cache, self._revision), str)

    @contextmanager
    def stream(self, file: str) -> Iterator[tuple[int, Iterator[bytes]]]:
        """A file's size, and its bytes from the start. Only as many are downloaded as are taken, and none is kept."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url = hf_hub_url(self._name, file, revision=self._revision)
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
            hf_raise_for_status(response)
            yield int(response.headers["Content-Length"]), response.iter_bytes(1 << 16)

    def _fetch(self, file: str) -> None:
        from huggingface_hub import errors, hf_hub_download

        was_cached = self._folder is None and self.is_cached(file)
        try:
            path = hf_hub_download(
                self._name,
                file,
                revision=self._revision,
                cache_dir=self._cache,
                local_files_only=self._failure is not None,
                tqdm_class=logged_progress(f"Downloading {file}"),
            )
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if _means_absent(error):
                self._absent.add(file)
                self._mark_absent(file)
            else:
                self._unknown.add(file)
                self._failure = self._failure or error
            return
        if self._folder is None:
            self._settle(Path(path).parents[file.count("/")], was_cached)

    def _settle(self, folder: Path, was_cached: bool) -> None:
        import huggingface_hub

        self._folder, self._revision, self._was_cached = folder, folder.name, was_cached
        with suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
            listing = huggingface_hub.get_cached_repo_tree(self._name, revision=folder.name, cache_dir=self._cache)
            self._listed = {entry.path for entry in listing}
        for file in self._absent:
            self._mark_absent(file)
        self._unknown = {file for file in self._unknown if not self._known_absent(file)}

    def _known_absent(self, file: str) -> bool:
        if self._listed is not None:
            return file not in self._listed
        return not self.has(file) and self._absence_mark(file).exists()

    def _mark_absent(self, file: str) -> None:
        """The hub's client does so only where the answer names the commit, which a mirror's may not."""
        with suppress(OSError):
            mark = self._absence_mark(file)
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def _absence_mark(self, file: str) -> Path:
        return self.folder.parents[1] / ".no_exist" / self.folder.name / file


def logged_progress(stage: str) -> Any:
    """A class for the hub's client to count bytes with, in place of its progress bar."""
    from huggingface_hub.utils import tqdm

    class Logged(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._progress = Progress(stage, kwargs.get("total"), "MiB" if kwargs.get("unit") == "B" else "files")
            super().__init__(*args, **kwargs | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            self._progress.advance(int(n or 0))

    return Logged


def _means_absent(error: Exception) -> bool:
    """A mirror's 404 may lack the hub's error code, and the client then reports it as a failed connection."""
    from huggingface_hub import errors

    cause = error.__cause__
    bare_404 = type(cause) is errors.HfHubHTTPError and cause.response.status_code == 404
    return isinstance(error, errors.RemoteEntryNotFoundError) or bare_404


def _cause(error: BaseException) -> str:
    """The client's own text for a file that it could not get says only to check the connection."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split())
