"""The API key check. Plain ASGI, because BaseHTTPMiddleware would hide disconnects from the routes."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from manymodal.core.errors import Unauthorized
from manymodal.server.errors import envelope_for, error_response


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            headers = Headers(scope=scope)
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(secrets.compare_digest(key.strip().encode("latin-1"), self._key) for key in offered):
                refusal = Unauthorized("The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")
                return await error_response(refusal, envelope_for(scope["path"]))(scope, receive, send)
        await self._app(scope, receive, send)
