"""Serves the page and the files that it is made of."""

import hashlib
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import Response

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent / "static"
# Stated here, because a host's own table may call a module text/plain, which browsers will not run.
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml", ".html": "text/html"}
_FILES = {"/": _FOLDER / "index.html"} | {
    f"/playground/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in (".css", ".js", ".svg")
}
_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser itself then refuses to parse a string as HTML
]
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # so that an upgrade never mixes old modules with new
}

PATHS = frozenset(_FILES)


def _response(request: Request, path: str) -> Response:
    if not (file := _FILES.get(path)):
        raise HTTPException(404)
    content = file.read_bytes()
    headers = _HEADERS | {"etag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[file.suffix])


@router.api_route("/", methods=["GET", "HEAD"])
def page(request: Request) -> Response:
    return _response(request, "/")


@router.api_route("/playground/{name}", methods=["GET", "HEAD"])
def asset(request: Request, name: str) -> Response:
    return _response(request, f"/playground/{name}")
