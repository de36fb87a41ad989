"""Every failure leaves in the error envelope of the API that was called."""

import logging
from collections.abc import Callable

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from manymodal.core.errors import ApiError, InvalidRequest
from manymodal.dialects.messages.reply import anthropic_error_body
from manymodal.dialects.reply import Json, error_body

log = logging.getLogger(__name__)

Envelope = Callable[[ApiError], Json]


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("A request failed unexpectedly.", exc_info=error)
    return ApiError(f"The server failed on this request ({type(error).__name__}). Its log has the details.")


def envelope_for(path: str) -> Envelope:
    return anthropic_error_body if path.startswith("/v1/messages") else error_body


def error_response(error: ApiError, envelope: Envelope) -> JSONResponse:
    # Without a word from us, OpenAI's SDKs repeat every 5xx twice.
    headers = {"retry-after": "1"} if error.retryable else {"x-should-retry": "false"}
    return JSONResponse(envelope(error), error.status, headers)


def install_error_handlers(app: FastAPI) -> None:
    async def on_error(request: Request, error: Exception) -> JSONResponse:
        envelope = envelope_for(request.url.path)
        if not isinstance(error, HTTPException):
            return error_response(as_api_error(error), envelope)
        refusal = InvalidRequest(f"{request.method} {request.url.path[:200]}: {error.detail}.")
        refusal.status = error.status_code
        return JSONResponse(envelope(refusal), error.status_code, error.headers)

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
