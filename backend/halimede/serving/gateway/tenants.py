"""Whose each API key is: the keys from the command line, and a file of tenants that is read again when it changes."""

import hashlib
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import yaml
from loguru import logger
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from halimede.config.text import parsing_yaml, read_text, reading
from halimede.protocol.errors import LoadError, did_you_mean

MAX_FILE_BYTES = 4 << 20
CHECK_SECONDS = 1.0

_DIGEST = re.compile(r"sha256:([0-9a-fA-F]{64})")
Words = Annotated[tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]


class Tenant(BaseModel):
    """An entry of the file."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, str_min_length=1)

    name: str = Field(max_length=128)
    keys: Words = Field(min_length=1, repr=False)
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    max_concurrency: PositiveInt | None = None
    weight: float = Field(default=1.0, ge=1e-3, le=1e6)
    models: Words | None = None  # the served names and adapters that it may use; None for all
    admin: bool = False
    _in_file = True

    @property
    def named(self) -> bool:
        return self._in_file

    @property
    def operates(self) -> bool:
        """Whether it may see and change what all tenants share: the metrics and the adapters."""
        return self.admin or not self._in_file


class Tenants:
    def __init__(self, keys: Sequence[str] = (), file: Path | None = None, admin_keys: Sequence[str] = ()) -> None:
        """Raises LoadError. Later, a file that cannot be read leaves its last good contents in force."""
        self._file, self._given = file, dict[bytes, Tenant]()
        for number, key in enumerate([*keys, *admin_keys], 1):
            tenant = Tenant(name=f"key {number}", keys=(key,), admin=number > len(keys))
            tenant._in_file = False
            self._given[digest_of(key.encode())] = tenant
        self._stamp, self._checked_at = self._look(), time.monotonic()
        self._by_digest = self._read()

    def find(self, digest: bytes) -> Tenant | None:
        """Keys are compared by their digests, so the time that this takes tells nothing about them."""
        if self._file and (now := time.monotonic()) - self._checked_at >= CHECK_SECONDS:
            self._checked_at = now
            self._refresh()
        return self._by_digest.get(digest)

    def _refresh(self) -> None:
        if (stamp := self._look()) != self._stamp:
            self._stamp = stamp
            try:
                self._by_digest = self._read()
                logger.info("Read the tenants in {} again", self._file)
            except LoadError as error:
                logger.error("{}. The tenants stay as they were", error)

    def _look(self) -> tuple[int, ...] | None:
        try:
            about = os.stat(self._file) if self._file else None
        except OSError:
            return None
        return about and (about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns)

    def _read(self) -> dict[bytes, Tenant]:
        if self._file is None:
            return self._given
        with reading(self._file):
            if self._file.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"is larger than the limit of {MAX_FILE_BYTES} bytes")
            return _read_tenants(read_text(self._file), self._given)


def digest_of(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()


def _read_tenants(text: str, given: dict[bytes, Tenant]) -> dict[bytes, Tenant]:
    """Raises ValueError. Its text quotes no value, since any may be a key."""
    with parsing_yaml(secret=True):
        root = yaml.compose(text, yaml.BaseLoader)
    if not isinstance(root, yaml.SequenceNode):
        raise ValueError("must be a list of tenants, each with a name and keys; [] means none")
    found, names = dict(given), set[str]()
    for node in root.value:
        try:
            tenant = _read_tenant(node)
            if tenant.name in names:
                raise ValueError("an earlier tenant has this name")
            names.add(tenant.name)
            for key in tenant.keys:
                if not re.fullmatch(r"[!-~]+", key) or (key.startswith("sha256:") and not _DIGEST.fullmatch(key)):
                    raise ValueError("keys: each must be ASCII with no spaces, or sha256: and 64 hexadecimal digits")
                digest = bytes.fromhex(own[1]) if (own := _DIGEST.fullmatch(key)) else digest_of(key.encode())
                if found.setdefault(digest, tenant) is not tenant:
                    raise ValueError("keys: one of them is given elsewhere too")
        except ValueError as error:
            raise ValueError(f"the tenant at line {node.start_mark.line + 1}: {error}") from None
    return found


def _read_tenant(node: yaml.Node) -> Tenant:
    if not isinstance(node, yaml.MappingNode):
        raise ValueError("must have a name and keys")
    fields: dict[str, Any] = {}
    for key, value in node.value:
        name = key.value.replace("-", "_") if isinstance(key, yaml.ScalarNode) else ""
        if name not in Tenant.model_fields:
            advice = did_you_mean(name, Tenant.model_fields) or f"; the settings are {', '.join(Tenant.model_fields)}"
            raise ValueError(f"line {key.start_mark.line + 1} has an unknown setting{advice}")
        if name in fields:
            raise ValueError(f"{name} is given twice")
        fields[name] = [each.value for each in value.value] if isinstance(value, yaml.SequenceNode) else value.value
    try:
        return Tenant(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{problem['loc'][0]}: {problem['msg']}") from None
