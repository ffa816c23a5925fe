"""The routes that read and delete stored responses."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.openai.responses_history import input_items, page_of
from halimede.serving.dialects.store import Entry, History, ResponseStore


class StoredRoutes:
    def __init__(self, store: ResponseStore) -> None:
        self.store = store

    def history(self, request: Request) -> History:
        return History(self.store, request.scope.get("key_digest", b""))

    async def response(self, request: Request) -> Response:
        name, entry = self._find(request)
        if request.method == "DELETE":
            self.store.delete(self.history(request).owner, name)
            return JSONResponse({"id": name, "object": "response", "deleted": True})
        if request.query_params.get("stream", "false") != "false":
            raise InvalidRequest("stream", "a stored response cannot be streamed again")
        return Response(entry.response, media_type="application/json")

    def input_items(self, request: Request) -> Response:
        """It is not a coroutine, so it runs on a thread."""
        return JSONResponse(page_of(input_items(*self._find(request)), dict(request.query_params)))

    def _find(self, request: Request) -> tuple[str, Entry]:
        history, name = self.history(request), request.path_params["name"]
        if (entry := history.get(name)) is None:
            raise HTTPException(404, f"the response {history.missing(name)}")
        return name, entry
