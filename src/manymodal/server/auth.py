"""The API key check. Plain ASGI, because BaseHTTPMiddleware would hide disconnects from the routes."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from manymodal.core.errors import Unauthorized
from manymodal.server.errors import error_response


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.strip().encode("latin-1"), self._key):
                refusal = Unauthorized("The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")
                return await error_response(refusal)(scope, receive, send)
        await self._app(scope, receive, send)
