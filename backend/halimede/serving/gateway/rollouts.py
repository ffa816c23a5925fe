"""vLLM's routes for reinforcement learning. Each becomes a control request."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from halimede.protocol import schema, validation
from halimede.protocol.errors import InvalidRequest
from halimede.serving.gateway.http import read_body
from halimede.serving.gateway.models import Models


class Route(NamedTuple):
    method: str
    action: schema.Action
    reply: Callable[[Any], dict[str, Any]] = lambda _: {"success": True}


ROUTES = {
    "/sleep": Route("POST", "sleep"),
    "/wake_up": Route("POST", "wake_up"),
    "/is_sleeping": Route("GET", "is_sleeping", lambda result: {"is_sleeping": result}),
    "/pause": Route("POST", "pause", lambda _: {"status": "paused"}),
    "/resume": Route("POST", "resume", lambda _: {"status": "resumed"}),
    "/is_paused": Route("GET", "is_paused", lambda result: {"is_paused": result}),
    "/abort_requests": Route("POST", "abort_requests"),
    "/reset_prefix_cache": Route("POST", "reset_prefix_cache"),
    "/get_world_size": Route("GET", "get_world_size", lambda result: {"world_size": result}),
    "/init_weight_transfer_engine": Route("POST", "init_weight_transfer_engine"),
    "/start_weight_update": Route("POST", "start_weight_update"),
    "/update_weights": Route("POST", "receive_weights"),
    "/finish_weight_update": Route("POST", "finish_weight_update", lambda result: {"weight_version": result}),
    "/update_weight_version": Route("POST", "update_weight_version"),
    "/weight_info": Route("GET", "weight_info", dict),
    "/collective_rpc": Route("POST", "reload_weights", lambda result: {"results": [None], "weight_version": result}),
}


class RolloutRoutes:
    def __init__(self, models: Models, admin_key: str | None) -> None:
        self._models, self._admin_key = models, admin_key

    async def call(self, route: Route, request: Request) -> Response:
        """Arguments come in the query or in a JSON body. `model` chooses among several."""
        served = await self._models.find(request.query_params.get("model"))
        if not served.description["settings"].get("enable_rollout_api"):
            raise HTTPException(404, "this route needs a server that was started with --enable-rollout-api")
        if (tenant := request.scope["access"].tenant) and not tenant.admin:
            raise HTTPException(403, "this route needs --admin-key, or the key of a tenant that has admin: true")
        if "origin" in request.headers and not tenant:
            raise HTTPException(403, "a web page may call this route only with an administrator's key")
        query = request.query_params
        arguments = {name: query.getlist(name) if name == "tags" else query[name] for name in query.keys() - {"model"}}
        body = (await read_body(request, optional=True))[0]
        arguments |= _reload_arguments(body) if route.action == "reload_weights" else body
        fields = {"action": route.action, "arguments": arguments, "key": self._admin_key}
        async with aclosing(served.client.call(validation.validate(schema.ControlRequest, fields))) as replies:
            return JSONResponse(route.reply((await anext(replies))["result"]))


def _reload_arguments(body: dict[str, Any]) -> dict[str, Any]:
    if body.get("method") != "reload_weights":
        raise InvalidRequest("method", "only reload_weights can be called")
    named = body.get("kwargs") or {}
    if body.get("args") or body.get("timeout") or not isinstance(named, dict):
        raise InvalidRequest("kwargs", "takes weights_path and weight_version, with no args and no timeout")
    return named
