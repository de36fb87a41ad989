"""Tries again where huggingface_hub does not.

It repeats a listing and a file's HEAD by itself, and a file's GET after a 429 or a dropped connection. It does not
repeat the call that looks up a branch's commit, or a file's GET after a 5xx.
"""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

import httpx2
from huggingface_hub.errors import HfHubHTTPError

log = logging.getLogger(__name__)

T = TypeVar("T")

WAITS = (1.0, 2.0, 4.0)
_LONGEST_WAIT = 60
_SERVER_ERRORS = (500, 502, 503, 504)


def _is_look_up(request: httpx2.Request) -> bool:
    return "/api/models/" in request.url.path and "/tree/" not in request.url.path


def _least_wait(error: BaseException | None) -> float | None:
    """None if it is not worth another try."""
    if isinstance(error, httpx2.TransportError):
        return 0 if _is_look_up(error.request) else None
    if not isinstance(error, HfHubHTTPError):
        return _least_wait(error.__cause__) if error else None
    request, status = error.response.request, error.response.status_code
    is_download = request.method == "GET" and "/api/models/" not in request.url.path
    if status not in ((408, 429, *_SERVER_ERRORS) if _is_look_up(request) else _SERVER_ERRORS if is_download else ()):
        return None
    asked = error.response.headers.get("retry-after", "")
    return min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0


def with_retries(download: Callable[[], T]) -> T:
    for wait in WAITS:
        try:
            return download()
        except Exception as error:
            if (least := _least_wait(error)) is None:
                raise
        log.warning("The hub did not answer as it should. Trying again in %g s.", max(wait, least))
        time.sleep(max(wait, least))
    return download()
