"""Finds the folder of a model or a tokenizer, and fetches from the hub just the files that will be read.

The hub's client refuses an offline cache that lacks any file that it is asked for, so it is asked for no others.
"""

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from halimede.config import gguf
from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
OLDER_TOKENIZER_FILES = ("*.model", "vocab.json", "vocab.txt")
_TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.*")
_MODEL_FILES = ("config.json", "generation_config.json", ADAPTER_CONFIG, "*processor_config.json")
_OWN_CODE_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")  # what a checkpoint's code may open


def find_model(settings: EngineConfig) -> Path:
    """The model's folder, or that of a GGUF file's header. A hub model is downloaded, or taken from the hub's cache."""
    if file := _find_gguf(settings):
        return gguf.unpack(file)
    if folder := _local(settings.model, "model"):
        return folder
    with _Snapshot.of(settings.model, settings.revision, "model", settings.download_dir) as snapshot:
        folder = snapshot.fetch(*_MODEL_FILES, *(() if settings.tokenizer else _TOKENIZER_FILES))
        if not settings.tokenizer:
            snapshot.complete_tokenizer()
        if settings.trust_remote_code:
            snapshot.fetch_code()
        snapshot.fetch_if_possible("modules.json")
        if (folder / "modules.json").exists():
            snapshot.fetch_modules()
        if (folder / ADAPTER_CONFIG).exists():
            snapshot.fetch_adapter()
        if settings.load_format != "dummy" and (folder / "config.json").exists():
            found = snapshot.fetch_weights("model.safetensors", "*.safetensors")
            if not found and settings.load_format == "auto":
                snapshot.fetch_weights("pytorch_model.bin", "pytorch_model*.bin")
        if not (folder / "config.json").exists() and not (folder / ADAPTER_CONFIG).exists():
            raise FileNotFoundError(f"it has no config.json; for GGUF, name the type, as in {settings.model}:Q4_K_M")
        return folder


def find_tokenizer(
    name: str, trust_remote_code: bool = False, setting: str = "tokenizer", cache: str | None = None
) -> Path:
    if os.path.isfile(name) and name.endswith(".gguf"):
        return gguf.unpack(Path(name))
    if folder := _local(name, setting):
        return folder
    with _Snapshot.of(name, None, setting, cache) as snapshot:
        folder = snapshot.fetch(*_TOKENIZER_FILES)
        snapshot.complete_tokenizer()
        if trust_remote_code:
            snapshot.fetch_code()
        return folder


def find_adapter(name: str, cache: str | None = None) -> Path:
    if folder := _local(name, "the adapter"):
        return folder
    with _Snapshot.of(name, None, "the adapter", cache) as snapshot:
        return snapshot.fetch_adapter()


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


def split_type(name: str) -> tuple[str, str | None]:
    """`folder:Q4_K_M` and `owner/repo:Q4_K_M` as their two parts."""
    found = None if os.path.exists(os.path.expanduser(name)) else re.fullmatch(r"(.+):([\w.-]+)", name)
    return (found[1], found[2]) if found else (name, None)


def _find_gguf(settings: EngineConfig) -> Path | None:
    name, tag = split_type(settings.model)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        others = any(any(path.glob(pattern)) for pattern in ("*.safetensors*", "pytorch_model*.bin"))
        wanted = tag or ((settings.load_format == "gguf" or not others) and any(path.glob("*.gguf")))
        return gguf.choose_file(path, tag) if wanted else None
    in_repository = re.fullmatch(r"(\w[^/]*/[^/]+)/(.+\.gguf)", name)
    if os.path.isfile(path) or (name.lower().endswith(".gguf") and not in_repository and not tag):
        return path
    if tag and not _local(name, "model"):
        spellings = "".join(f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in tag)
        with _Snapshot.of(name, settings.revision, "model", settings.download_dir) as snapshot:
            folder = snapshot.fetch(*(f"*[-._/]{spellings}{end}.gguf" for end in ("", "-?????-of-?????")))
        return gguf.choose_file(folder, tag)
    if in_repository and not os.path.exists(name.partition("/")[0]):
        with _Snapshot.of(in_repository[1], settings.revision, "model", settings.download_dir) as snapshot:
            return snapshot.fetch(re.sub(r"-\d{5}-of-", "-?????-of-", glob.escape(in_repository[2]))) / in_repository[2]
    return path if in_repository else None


def _local(name: str, setting: str) -> Path | None:
    folder = Path(os.path.expanduser(name))  # Path's methods raise for an unknown user or a long name
    if os.path.isdir(folder):
        return folder
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or os.path.exists(folder):
        raise LoadError(f"{setting}: {name} is not a folder")
    return None


class _Snapshot:
    """One commit of a hub repository."""

    def __init__(self, name: str, revision: str | None, cache: str | None) -> None:
        self._name, self._revision, self._cache, self._folder = name, revision, cache, Path()

    @classmethod
    @contextmanager
    def of(cls, name: str, revision: str | None, setting: str, cache: str | None) -> Iterator["_Snapshot"]:
        try:
            yield cls(name, revision, cache and os.path.expanduser(cache))
        except Exception as error:  # the hub's client raises many unrelated types
            raise LoadError(f"{setting}: {name} is not a folder, and the hub did not supply it: {error}") from error

    def fetch(self, *patterns: str) -> Path:
        # config.json is nearly always there, and keeps the client from warning that nothing matched.
        unwanted = [] if any("/" in pattern for pattern in patterns) else ["*/*", "consolidated*"]
        wanted = ["config.json", *patterns]
        self._folder = download(
            self._name, wanted, revision=self._revision, ignore_patterns=unwanted, cache_dir=self._cache
        )
        self._revision = self._folder.name
        return self._folder

    def fetch_if_possible(self, *patterns: str) -> None:
        with suppress(OSError):
            self.fetch(*patterns)

    def complete_tokenizer(self) -> None:
        # transformers 5 and vLLM leave the first out of their caches.
        self.fetch_if_possible("special_tokens_map.json", "additional_chat_templates/tool_use.jinja")
        if not (self._folder / "tokenizer.json").exists():
            self.fetch(*OLDER_TOKENIZER_FILES, "merges.txt", "added_tokens.json")

    def fetch_adapter(self) -> Path:
        folder = self.fetch(ADAPTER_CONFIG, ADAPTER_WEIGHTS[0])
        return folder if (folder / ADAPTER_WEIGHTS[0]).exists() else self.fetch(ADAPTER_WEIGHTS[1])

    def fetch_modules(self) -> None:
        """sentence-transformers' files. Each later module has a folder whose name starts with its number."""
        self.fetch("*sentence_*.json", "[0-9]*_*/config.json", "[0-9]*_*/model.safetensors")
        for dense in self._folder.glob("[0-9]*_Dense*"):
            if not (dense / "model.safetensors").exists():
                self.fetch(f"{dense.name}/pytorch_model.bin")

    def fetch_code(self) -> None:
        self.fetch_if_possible("*.py", *_OWN_CODE_FILES)  # if one that it needs is missing, the code says so

    def fetch_weights(self, single: str, pattern: str) -> bool:
        """The files that the index names, else the single file, else all of that kind."""
        index = self.fetch(single, f"{single}.index.json") / f"{single}.index.json"
        if index.exists():
            self.fetch(*map(glob.escape, set(json.loads(index.read_bytes())["weight_map"].values())))
        elif not (self._folder / single).exists():
            self.fetch(pattern)
        return any(file.name not in ADAPTER_WEIGHTS for file in self._folder.glob(pattern))
