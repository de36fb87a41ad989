"""Every failure leaves in OpenAI's error envelope."""

import logging

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from manymodal.core.errors import ApiError, InvalidRequest
from manymodal.dialects.reply import error_body

log = logging.getLogger(__name__)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("A request failed unexpectedly.", exc_info=error)
    return ApiError(f"The server failed on this request ({type(error).__name__}). Its log has the details.")


def error_response(error: ApiError) -> JSONResponse:
    # Without a word from us, OpenAI's SDKs repeat every 5xx twice.
    headers = {"retry-after": "1"} if error.retryable else {"x-should-retry": "false"}
    return JSONResponse(error_body(error), error.status, headers)


def install_error_handlers(app: FastAPI) -> None:
    async def on_error(request: Request, error: Exception) -> JSONResponse:
        if not isinstance(error, HTTPException):
            return error_response(as_api_error(error))
        refusal = InvalidRequest(f"{request.method} {request.url.path[:200]}: {error.detail}.")
        return JSONResponse(error_body(refusal), error.status_code, error.headers)

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
