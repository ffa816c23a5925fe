"""Finds the folder of a model or a tokenizer, and fetches from the hub just the files that will be read.

The hub's client refuses an offline cache that lacks any file that it is asked for, so it is asked for no others.
"""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError

OLDER_TOKENIZER_FILES = ("*.model", "vocab.json", "vocab.txt")
_TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.*")
_MODEL_FILES = ("config.json", "generation_config.json", "adapter_config.json", "*processor_config.json")
_OWN_CODE_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")  # what a checkpoint's code may open


def find_model(settings: EngineConfig) -> Path:
    """The model's folder. A hub model is downloaded, or taken from the hub's cache when that is out of reach."""
    if folder := _local(settings.model, "model"):
        return folder
    with _Snapshot.of(settings.model, settings.revision, "model") as snapshot:
        folder = snapshot.fetch(*_MODEL_FILES, *(() if settings.tokenizer else _TOKENIZER_FILES))
        if not settings.tokenizer:
            snapshot.complete_tokenizer()
        if settings.trust_remote_code:
            snapshot.fetch_code()
        if settings.load_format != "dummy":
            found = snapshot.fetch_weights("model.safetensors", "*.safetensors")
            if not found and settings.load_format == "auto":
                snapshot.fetch_weights("pytorch_model.bin", "pytorch_model*.bin")
        return folder


def find_tokenizer(name: str, trust_remote_code: bool = False, setting: str = "tokenizer") -> Path:
    if folder := _local(name, setting):
        return folder
    with _Snapshot.of(name, None, setting) as snapshot:
        folder = snapshot.fetch(*_TOKENIZER_FILES)
        snapshot.complete_tokenizer()
        if trust_remote_code:
            snapshot.fetch_code()
        return folder


def download(repository: str, patterns: list[str], **options: Any) -> Path:
    """`snapshot_download`, with a progress bar only where there is something to wait for."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Patient(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2})

        def refresh(self, *args: Any, **kwargs: Any) -> None:
            if not self.disable and self.format_dict["elapsed"] >= self.delay:
                super().refresh(*args, **kwargs)

    return Path(snapshot_download(repository, allow_patterns=patterns, tqdm_class=Patient, **options))


def _local(name: str, setting: str) -> Path | None:
    folder = Path(os.path.expanduser(name))  # Path's methods raise for an unknown user or a long name
    if os.path.isdir(folder):
        return folder
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or os.path.exists(folder):
        raise LoadError(f"{setting}: {name} is not a folder")
    return None


class _Snapshot:
    """One commit of a hub repository."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision, self._folder = name, revision, Path()

    @classmethod
    @contextmanager
    def of(cls, name: str, revision: str | None, setting: str) -> Iterator["_Snapshot"]:
        try:
            yield cls(name, revision)
        except Exception as error:  # the hub's client raises many unrelated types
            raise LoadError(f"{setting}: {name} is not a folder, and the hub did not supply it: {error}") from error

    def fetch(self, *patterns: str) -> Path:
        # config.json is nearly always there, and keeps the client from warning that nothing matched.
        unwanted = [] if any("/" in pattern for pattern in patterns) else ["*/*", "consolidated*"]
        wanted = ["config.json", *patterns]
        self._folder = download(self._name, wanted, revision=self._revision, ignore_patterns=unwanted)
        self._revision = self._folder.name
        return self._folder

    def fetch_if_possible(self, *patterns: str) -> None:
        with suppress(OSError):
            self.fetch(*patterns)

    def complete_tokenizer(self) -> None:
        self.fetch_if_possible("special_tokens_map.json")  # transformers 5 and vLLM leave it out of their caches
        if not (self._folder / "tokenizer.json").exists():
            self.fetch(*OLDER_TOKENIZER_FILES, "merges.txt", "added_tokens.json")

    def fetch_code(self) -> None:
        self.fetch_if_possible("*.py", *_OWN_CODE_FILES)  # if one that it needs is missing, the code says so

    def fetch_weights(self, single: str, pattern: str) -> bool:
        """The files that the index names, else the single file, else all of that kind."""
        index = self.fetch(single, f"{single}.index.json") / f"{single}.index.json"
        if index.exists():
            self.fetch(*map(glob.escape, set(json.loads(index.read_bytes())["weight_map"].values())))
        elif not (self._folder / single).exists():
            self.fetch(pattern)
        return any(self._folder.glob(pattern))
