"""vLLM's and InfiniLM's `kv_transfer_config`, read into one form."""

import ipaddress
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError, did_you_mean
from halimede.protocol.validation import validating

USUAL_PORT = 8998
_HOST_VARIABLES = ("VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST")
_PORT_VARIABLES = ("VLLM_MOONCAKE_BOOTSTRAP_PORT", "INFINILM_MOONCAKE_BOOTSTRAP_PORT", "VLLM_NIXL_SIDE_CHANNEL_PORT")
_IDLE_KEYS = (  # they size or place the buffers of vLLM's own connectors
    *("kv_buffer_device", "kv_buffer_size", "kv_rank", "kv_parallel_size", "kv_port", "kv_connector_module_path"),
    *("enable_permute_local_kv", "backends"),
)
_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]*")


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class _Extra(_Section):
    mooncake_protocol: Literal["tcp", "rdma"] | None = None
    num_workers: int = Field(default=4, ge=1, le=64)
    bootstrap_port: int | None = Field(default=None, ge=0, le=65535)
    allowed_peers: list[str] = ["127.0.0.0/8", "::1", "localhost"]
    kv_lease_duration: float = Field(default=60, gt=0, le=86400)
    transfer_timeout: float = Field(default=10, gt=0, le=3600)


class _Given(_Section):
    kv_connector: Literal["MooncakeConnector", "NixlConnector"]
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"]
    engine_id: str | None = Field(default=None, min_length=1, max_length=256)
    kv_ip: str | None = Field(default=None, min_length=1)
    kv_load_failure_policy: Literal["recompute", "fail"] = "recompute"
    kv_connector_extra_config: _Extra = _Extra()


@dataclass(frozen=True)
class Peers:
    """An allow-list of networks and host names, each with one port or any."""

    entries: tuple[tuple[Any, int | None], ...]

    @classmethod
    def read(cls, texts: list[str]) -> "Peers":
        entries: list[tuple[Any, int | None]] = []
        for text in texts:
            ported = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", text)
            host, port = (ported[1] or ported[2], int(ported[3])) if ported else (text, None)
            try:
                entries.append((ipaddress.ip_network(host, strict=False), port))
            except ValueError:
                if not _NAME.fullmatch(host.lower()):
                    problem = "is not an address, a network such as 10.0.0.0/8 or a host name, with or without :PORT"
                    raise LoadError(f"kv_transfer_config: allowed_peers: {text!r:.80} {problem}") from None
                entries.append((host.lower(), port))
        return cls(tuple(entries))

    def allow(self, host: str, port: int) -> bool:
        """A name must be listed itself: looking one up would already send a query of the caller's choosing."""
        hosts = [entry for entry, own in self.entries if own in (None, port)]
        with suppress(ValueError):
            address = ipaddress.ip_address(host)
            return any(not isinstance(entry, str) and address in entry for entry in hosts)
        return host.lower() in hosts


@dataclass(frozen=True)
class TransferSettings:
    produces: bool
    consumes: bool
    engine_id: str | None
    host: str  # at which peers reach this server
    port: int | None  # of its bootstrap server, if one was chosen
    protocol: str
    workers: int
    peers: Peers
    lease: float
    timeout: float
    recomputes: bool
    notes: list[str] = field(default_factory=list)  # to say at start


def read_transfer(config: EngineConfig) -> TransferSettings | None:
    """Raises LoadError."""
    if not config.kv_transfer_config:
        return None
    with validating(setting="kv_transfer_config"):
        given = _Given.model_validate(config.kv_transfer_config)
    extra, notes = given.kv_connector_extra_config, []
    if given.kv_connector == "NixlConnector":
        notes.append("kv_transfer_config names NixlConnector, and Mooncake is used in its place")
    for section in given, extra:
        for key in section.model_extra or ():
            if key not in _IDLE_KEYS:
                hint = did_you_mean(key, {**_Given.model_fields, **_Extra.model_fields})
                raise LoadError(f"kv_transfer_config: {key!r:.80} is not supported there{hint}")
            notes.append(f"kv_transfer_config: {key} has no effect here")

    host = given.kv_ip or _from_environment(_HOST_VARIABLES)[1] or "127.0.0.1"
    if host == "0.0.0.0" or not _NAME.fullmatch(host.lower()):
        raise LoadError(
            f"kv_transfer_config.kv_ip: must be the IPv4 address or name that peers reach, not {host!r:.80}"
        )
    port, (variable, text) = extra.bootstrap_port, _from_environment(_PORT_VARIABLES)
    if port is None and text:
        if not re.fullmatch("[0-9]{1,5}", text) or int(text) > 65535:
            raise LoadError(f"{variable}: must be a port (got {text!r:.80})")
        port = int(text)
    return TransferSettings(
        produces=given.kv_role != "kv_consumer",
        consumes=given.kv_role != "kv_producer",
        engine_id=given.engine_id,
        host=host,
        port=port,
        protocol=extra.mooncake_protocol or ("rdma" if has_rdma() else "tcp"),
        workers=extra.num_workers,
        peers=Peers.read(extra.allowed_peers),
        lease=extra.kv_lease_duration,
        timeout=extra.transfer_timeout,
        recomputes=given.kv_load_failure_policy == "recompute",
        notes=notes,
    )


def has_rdma() -> bool:
    return any(Path("/sys/class/infiniband").glob("*"))


def _from_environment(names: tuple[str, ...]) -> tuple[str, str | None]:
    return next(((name, os.environ[name]) for name in names if os.environ.get(name)), ("", None))
