"""Answers the control requests that come through Triton or the gateway."""

import hmac
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from halimede.config.engine import EngineConfig
from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest, LoadError

if TYPE_CHECKING:
    from halimede.llm.rollouts.rollouts import Rollouts


def check_key(request: schema.ControlRequest | schema.UpgradeRequest, wanted: str, problem: str) -> None:
    if not hmac.compare_digest((request.key or "").encode(), wanted.encode()):
        raise InvalidRequest("key", problem)


def answer_control(rollouts: "Rollouts", config: EngineConfig, request: schema.ControlRequest) -> Any:
    """Triton's ports ask for no key, so the administrator's is in the request."""
    if not config.enable_rollout_api:
        raise InvalidRequest("op", "control needs a server that was started with --enable-rollout-api")
    if wanted := os.environ.get(schema.ADMIN_KEY_VARIABLE, "").strip():
        check_key(request, wanted, "must be the administrator's")
    method: Callable[..., Any] = getattr(rollouts, request.action)
    try:
        return method(**request.arguments)
    except LoadError as error:
        raise InvalidRequest(request.action, str(error)) from None
