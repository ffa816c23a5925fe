"""Asks each request for its API key, and keeps one key's prompts from the others."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from halimede.serving.gateway.http import dialect_at, refusal, route_of
from halimede.serving.gateway.tenants import Tenants, digest_of

OPEN_ROUTES = ("/health", "/live", "/ping")


class RequireKey:
    """Lets nothing but OPEN_ROUTES through without one of the keys."""

    def __init__(self, app: ASGIApp, tenants: Tenants) -> None:
        self._app, self._tenants = app, tenants

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and route_of(scope) not in OPEN_ROUTES:
            dialect, headers = dialect_at(scope), dict(scope["headers"])
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            keys = [key] * (scheme.lower() == b"bearer") + [headers.get((dialect.key_header or "").encode(), b"")]
            valid = [(digest, tenant) for digest in map(digest_of, keys) if (tenant := self._tenants.find(digest))]
            if not valid:
                message = "the Authorization header must be `Bearer` and a valid API key"
                message += f", or {dialect.key_header} must be one" if dialect.key_header else ""
                return await refusal(dialect, 401, message, "invalid_api_key")(scope, receive, send)
            scope["key_digest"], scope["access"].tenant = valid[0]
        await self._app(scope, receive, send)


def salt_for(key_digest: bytes, given: str | None) -> str:
    """The cache_salt that keeps one key's prompts from all others. It is the same on every server."""
    return hmac.new(key_digest, (given or "").encode(errors="surrogatepass"), "sha256").hexdigest()
