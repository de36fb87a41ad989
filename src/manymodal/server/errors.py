"""Every failure leaves in the error envelope of the API that was called."""

import logging

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Scope

from manymodal.core.errors import ApiError, InvalidRequest, LoadError
from manymodal.dialects.messages.reply import anthropic_error_body
from manymodal.dialects.reply import error_body
from manymodal.dialects.responses.reply import responses_error_body
from manymodal.loading.hardware import is_out_of_memory
from manymodal.server.records import record_of

log = logging.getLogger(__name__)

_ENVELOPES = {"/v1/messages": anthropic_error_body, "/v1/responses": responses_error_body}


class OutOfMemory(ApiError):
    status = 503
    code = "out_of_memory"
    retryable = True


def noted_error(scope: Scope, error: Exception) -> ApiError:
    """What the client is to be told. The request's record gets its code."""
    record = record_of(scope)
    if isinstance(error, LoadError):
        error = error.for_client()
    if not isinstance(error, ApiError) and is_out_of_memory(error):
        log.warning("Request %s ran out of memory.", record.id)
        error = OutOfMemory("The server ran out of memory on this request. Try again shortly, or send less.")
    if not isinstance(error, ApiError):
        log.error("Request %s failed unexpectedly.", record.id, exc_info=error)
        error = ApiError(f"The server failed on this request ({type(error).__name__}). Its log has the details.")
    record.error = error.code or error.type
    return error


def error_response(scope: Scope, cause: Exception) -> JSONResponse:
    error = noted_error(scope, cause)
    envelope = next((body for prefix, body in _ENVELOPES.items() if scope["path"].startswith(prefix)), error_body)
    # Without a word from us, OpenAI's SDKs repeat every 5xx twice.
    headers = {"retry-after": "1"} if error.retryable else {"x-should-retry": "false"}
    return JSONResponse(envelope(error), error.status, headers)


def install_error_handlers(app: FastAPI) -> None:
    async def on_error(request: Request, error: Exception) -> JSONResponse:
        if not isinstance(error, HTTPException):
            return error_response(request.scope, error)
        refusal = InvalidRequest(f"{request.method} {request.scope['path'][:200]}: {error.detail}.")
        refusal.status = error.status_code
        response = error_response(request.scope, refusal)
        response.headers.update(error.headers or {})
        return response

    for kind in (ApiError, LoadError, HTTPException, MemoryError, Exception):
        app.add_exception_handler(kind, on_error)
