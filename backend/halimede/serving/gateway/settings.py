"""The gateway's own settings."""

import os
import secrets
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from halimede.protocol.errors import LoadError
from halimede.protocol.schema import ADMIN_KEY_VARIABLE


@dataclass(frozen=True)
class GatewaySettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Sequence[str] = ()
    admin_key: str | None = None
    tenants_file: Path | None = None
    share_prefix_cache: bool = False  # among the keys
    root_path: str = ""
    cors: dict[str, Any] | None = None  # the arguments of Starlette's middleware
    tls: dict[str, Any] = field(default_factory=dict)  # those of uvicorn
    unlogged: Sequence[str] | None = ()  # routes that the access log leaves out; None for all
    backend_logs_ids: bool = True
    store_bytes: int = 256 << 20
    store_seconds: float = 24 * 3600
    keep_alive_seconds: float = 5.0
    traces_endpoint: str | None = None
    tokens_as_ids: bool = False  # in logprobs, unless a request says otherwise


def api_keys(given: Sequence[str] | None) -> list[str]:
    """The keys from --api-key, else from the environment, which keeps them out of the list of processes."""
    variables = [name for name in ("HALIMEDE_API_KEY", "VLLM_API_KEY") if name in os.environ]
    named = next((name for name in variables if os.environ[name]), variables[0]) if variables and not given else None
    keys = [key.strip() for key in ([os.environ[named]] if named else given or [])]
    if not all(keys):
        raise LoadError(f"{named or 'api_key'}: is empty; give a key, or leave it out to serve without one")
    return keys


def admin_key(given: str | None, other_keys: bool) -> str | None:
    """With `other_keys` and none of its own, it is random, so that no caller of Triton's open ports has it."""
    key = os.environ.get(ADMIN_KEY_VARIABLE) if given is None else given
    if key is not None and not key.strip():
        raise LoadError("admin_key: is empty; give a key, or leave it out")
    return key.strip() if key else secrets.token_hex(32) if other_keys else None


def checked_tls(given: dict[str, Any]) -> dict[str, Any]:
    """So that a wrong file stops the start before the model loads."""
    empty = [name for name, value in given.items() if value == ""]
    if empty:
        raise LoadError(f"--{empty[0].replace('_', '-')}: is empty; give a value, or leave it out")
    given = {name: value for name, value in given.items() if value}
    if given and "ssl_certfile" not in given:
        raise LoadError(f"--{next(iter(given)).replace('_', '-')}: needs --ssl-certfile")
    if given.get("ssl_cert_reqs") and "ssl_ca_certs" not in given:
        raise LoadError("--ssl-cert-reqs: needs --ssl-ca-certs")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    checks = {
        "ssl_certfile": lambda file: context.load_cert_chain(file, given.get("ssl_keyfile"), password=""),
        "ssl_ca_certs": context.load_verify_locations,
        "ssl_ciphers": context.set_ciphers,
    }
    for name in checks.keys() & given.keys():
        try:
            checks[name](given[name])
        except OSError as error:
            flags = "--ssl-certfile and --ssl-keyfile" if name == "ssl_certfile" else "--" + name.replace("_", "-")
            raise LoadError(f"{flags}: {given[name]} cannot be used: {error}") from None
    return given
