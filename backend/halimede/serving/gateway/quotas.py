"""Holds each tenant to its limits. They refill evenly, so a tenant that has been idle may use a minute's at once."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException

from halimede.protocol import schema
from halimede.serving.gateway.tenants import Tenant

_CHARACTERS_PER_TOKEN = 4


class RateLimited(HTTPException):
    def __init__(self, limit: str, seconds: float) -> None:
        wait = max(math.ceil(seconds), 1)
        super().__init__(
            429, f"this key has reached its limit of {limit}. Please try again in {wait}s.", {"Retry-After": str(wait)}
        )


@dataclass(slots=True)
class _Bucket:
    """It counts what has been used, so that a new limit applies at once."""

    used: float = 0.0
    at: float = 0.0

    def drain(self, limit: int | None, now: float) -> None:
        self.used, self.at = max(self.used - (now - self.at) * limit / 60, 0) if limit else 0, now

    def wait(self, limit: int | None) -> float:
        """The seconds until one more is allowed."""
        return max(self.used + 1 - limit, 0) * 60 / limit if limit else 0


@dataclass(slots=True)
class Account:
    requests: _Bucket = field(default_factory=_Bucket)
    tokens: _Bucket = field(default_factory=_Bucket)
    open: int = 0


@dataclass(slots=True)
class Charge:
    """One open request's."""

    account: Account
    tokens: int  # an estimate, until its usage is known

    def update(self, usage: schema.Usage) -> None:
        self.settle(usage["prompt_tokens"] + usage["completion_tokens"])

    def settle(self, tokens: int) -> None:
        bucket = self.account.tokens
        bucket.used, self.tokens = max(bucket.used + tokens - self.tokens, 0), tokens

    def close(self) -> None:
        self.account.open -= 1


class Quotas:
    """Only the gateway's loop uses it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._accounts: dict[str, Account] = {}  # by name, so that they outlast a change of the file
        self._clock = clock

    def admit(self, tenant: Tenant) -> Charge:
        """Raises RateLimited. A request that is let in may leave the tenant in debt for tokens."""
        account = self._account(tenant)
        waits = {
            f"{tenant.requests_per_minute} requests a minute": account.requests.wait(tenant.requests_per_minute),
            f"{tenant.tokens_per_minute} tokens a minute": account.tokens.wait(tenant.tokens_per_minute),
            f"{tenant.max_concurrency} requests at once": float(account.open >= (tenant.max_concurrency or math.inf)),
        }
        if waits[limit := max(waits, key=waits.__getitem__)]:
            raise RateLimited(limit, waits[limit])
        account.requests.used += 1
        account.open += 1
        return Charge(account, 0)

    def check_tokens(self, tenant: Tenant) -> None:
        if seconds := self._account(tenant).tokens.wait(tenant.tokens_per_minute):
            raise RateLimited(f"{tenant.tokens_per_minute} tokens a minute", seconds)

    def headers(self, tenant: Tenant) -> list[tuple[bytes, bytes]]:
        """OpenAI's, for the limits that it has."""
        account, found = self._account(tenant), []
        limits = {
            "requests": (tenant.requests_per_minute, account.requests),
            "tokens": (tenant.tokens_per_minute, account.tokens),
        }
        for kind, (limit, bucket) in limits.items():
            if limit:
                values = {"limit": limit, "remaining": max(int(limit - bucket.used), 0)}
                for name, value in (values | {"reset": f"{math.ceil(bucket.used * 60 / limit)}s"}).items():
                    found.append((f"x-ratelimit-{name}-{kind}".encode(), str(value).encode()))
        return found

    def _account(self, tenant: Tenant) -> Account:
        account, now = (
            self._accounts.get(tenant.name) or self._accounts.setdefault(tenant.name, Account()),
            self._clock(),
        )
        account.requests.drain(tenant.requests_per_minute, now)
        account.tokens.drain(tenant.tokens_per_minute, now)
        return account


def estimate_tokens(request: schema.QueuedRequest) -> int:
    ids = sum(len(prompt) for prompt in request.prompts or () if isinstance(prompt, list))
    return ids + (request.characters - ids) // _CHARACTERS_PER_TOKEN
