"""Errors whose message is written for the person who will read it."""

from typing import Any


class LoadError(Exception):
    """A model or the daemon's settings cannot be loaded. The operator sees this as one line."""

    def for_client(self) -> "ApiError":
        return LoadFailed(str(self), "model")


class InsufficientMemory(LoadError):
    def for_client(self) -> "ApiError":
        return ModelDoesNotFit(str(self), "model")


class ApiError(Exception):
    """A request failed. Unless `retryable`, the same request would fail again."""

    status = 500
    type = "server_error"
    code: str | None = None
    retryable = False

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param

    def __reduce__(self) -> tuple[Any, ...]:
        """Errors travel between a cluster's processes, and subclasses take other arguments."""
        return type(self).__new__, (type(self), self.message), self.__dict__


class InvalidRequest(ApiError):
    status = 400
    type = "invalid_request_error"


class Unsupported(InvalidRequest):
    code = "unsupported_parameter"


class ContextLengthExceeded(InvalidRequest):
    code = "context_length_exceeded"

    def __init__(self, limit: int, tokens: int, param: str, *, exact: bool = True) -> None:
        """The count is not exact where counting stopped early."""
        needed = f"{'' if exact else 'more than '}{tokens} tokens{', leaving none for a reply' * (tokens == limit)}"
        # LiteLLM recognises this error by its first words.
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, the prompt has {needed}. "
            "Send a shorter prompt.",
            param,
        )
        self.limit, self.tokens, self.exact = limit, tokens, exact


class InputTooLong(InvalidRequest):
    code = "context_length_exceeded"

    def __init__(self, limit: int, tokens: str, where: str, advice: str) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, {where} has {tokens} tokens. {advice}",
            "input",
        )


class Unauthorized(InvalidRequest):
    status = 401
    code = "invalid_api_key"


class Forbidden(InvalidRequest):
    status = 403
    code = "forbidden"


class NotFound(InvalidRequest):
    status = 404
    code: str | None = "not_found"


class PreviousResponseNotFound(InvalidRequest):
    code = "previous_response_not_found"


class ModelNotFound(NotFound):
    code = "model_not_found"


class ClientTooSlow(InvalidRequest):
    status = 408
    code = "client_too_slow"


class Conflict(InvalidRequest):
    status = 409
    code = "conflict"


class BodyTooLarge(InvalidRequest):
    status = 413
    code = "request_too_large"


class QueueFull(ApiError):
    status = 429
    type = "rate_limit_error"
    code = "queue_full"
    retryable = True


class GenerationFailed(ApiError):
    code = "generation_failed"

    @classmethod
    def because(cls, cause: BaseException) -> "GenerationFailed":
        return cls(f"The model failed on this request: {type(cause).__name__}: {str(cause)[:300]}")


class LoadFailed(ApiError):
    code = "model_load_failed"


class ModelDoesNotFit(ApiError):
    status = 507
    code = "insufficient_memory"


class DeadlineExceeded(ApiError):
    status = 504
    code = "deadline_exceeded"


class EngineUnavailable(ApiError):
    status = 503
    code = "engine_unavailable"
    retryable = True
