"""The key checks. Plain ASGI, because BaseHTTPMiddleware would hide disconnects from the routes."""

import hashlib
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from manymodal.config.settings import Settings
from manymodal.core.errors import ApiError, Forbidden, Unauthorized
from manymodal.server.errors import error_response
from manymodal.server.playground import routes as playground

# The playground holds no secret, and has to load before it can ask for the key.
_OPEN_PATHS = playground.PATHS | {"/health"}
_NEEDS_ADMIN_KEY = "This route needs the admin key. Send it as 'Authorization: Bearer KEY'."


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()  # a header cannot carry the spaces round its value


def _carries(headers: Headers, key: str | None) -> bool:
    """Digests are compared, so that the time taken tells nothing, not even the key's length."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    digests = [_digest(text.encode("latin-1")) for text in offered]
    return key is not None and any(secrets.compare_digest(digest, _digest(key.encode())) for digest in digests)


def require_admin_key(headers: Headers, settings: Settings) -> None:
    """For the routes that name folders and start downloads, which no other key opens."""
    if not settings.admin_key:
        raise Forbidden("The catalog can be changed only if the server has an admin key. Start it with --admin-key.")
    if not _carries(headers, settings.admin_key):
        raise Unauthorized(_NEEDS_ADMIN_KEY)


class RequireKeys:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope["path"], Headers(scope=scope))):
            return await error_response(scope, refusal)(scope, receive, send)
        await self._app(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        api_key, admin_key = self._settings.api_key, self._settings.admin_key
        if path in _OPEN_PATHS or _carries(headers, admin_key):
            return None
        if path.startswith("/admin") and admin_key:
            return Unauthorized(_NEEDS_ADMIN_KEY)
        if api_key and not _carries(headers, api_key):
            return Unauthorized("The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")
        # Without a key, any web page that the operator has open could post here.
        origin = headers.get("origin")
        is_foreign = origin and origin.partition("://")[2] != headers.get("host")
        if path.startswith("/admin") and not api_key and is_foreign and origin not in self._settings.allowed_origins:
            return Forbidden("Another site's page may not use the admin routes. See --allowed-origins.")
        return None
