"""Replies to POST /v1/messages, and Anthropic's error envelope."""

import json
import secrets

from pydantic_core import from_json

from manymodal.core.errors import ApiError, ContextLengthExceeded
from manymodal.core.events import CallArguments, CallStart, Event, Finish, Reasoning, Usage
from manymodal.dialects.messages.request import MessagesBody, ThreadNotFound
from manymodal.dialects.reply import Frame, Json, Reply

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
# Each kind of block's delta type, and the delta's field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def anthropic_error_body(error: ApiError) -> Json:
    message = error.message
    if isinstance(error, ContextLengthExceeded):  # Claude Code reads the two numbers
        message = f"prompt is too long: {error.tokens} tokens > {min(error.limit, error.tokens - 1)} maximum"
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    details = {"details": {"error_code": error.code}} if isinstance(error, ThreadNotFound) else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }


def _as_input(arguments: str, *, whole: bool) -> Json:
    """An input must be an object, which ReAct's arguments need not be. A call that was cut off gives what it has."""
    try:
        value = from_json(arguments or "{}", allow_partial=not whole, allow_inf_nan=False)
        json.dumps(value, allow_nan=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def _frame(kind: str, **fields: object) -> Frame:
    return Frame({"type": kind, **fields}, kind)


class MessagesReply(Reply):
    def __init__(self, body: MessagesBody, model: str) -> None:
        self._only_warms = body.max_tokens == 0
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "stop_reason": None,
            "stop_sequence": None,
        }
        self._blocks: list[Json] = []
        self._pieces: list[str] = []  # of the last block

    def whole(self) -> Json:
        return self._message | {"content": self._blocks}

    def keep_alive(self) -> Frame | None:
        return _frame("ping") if "usage" in self._message and not self._message["stop_reason"] else None

    def failure(self, error: ApiError) -> Frame:
        return Frame(anthropic_error_body(error), "error")

    def frames(self, choice: int, event: Event) -> list[Frame]:
        frames = []
        if "usage" not in self._message:  # the cached tokens are known only now
            self._message["usage"] = _usage(event.usage)
            frames.append(_frame("message_start", message=self._message | {"content": []}))
        if isinstance(event, Finish):
            return frames + self._finish(event)
        if isinstance(event, CallStart):
            call = {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": event.name, "input": {}}
            return frames + self._open(call)
        if not event.text:
            return frames
        text = event.text
        if isinstance(event, CallArguments):
            if event.is_whole:
                text = json.dumps(_as_input(text, whole=True), ensure_ascii=False)
        elif not self._is_in(kind := "thinking" if isinstance(event, Reasoning) else "text"):
            frames += self._open({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        self._pieces.append(text)
        delta_type, field = _DELTAS[self._blocks[-1]["type"]]
        delta = {"type": delta_type, field: text}
        return [*frames, _frame("content_block_delta", index=len(self._blocks) - 1, delta=delta)]

    def _is_in(self, kind: str) -> bool:
        return bool(self._blocks) and self._blocks[-1]["type"] == kind

    def _open(self, block: Json) -> list[Frame]:
        frames = self._close(whole=True)
        self._blocks.append(block)
        return [*frames, _frame("content_block_start", index=len(self._blocks) - 1, content_block=dict(block))]

    def _close(self, *, whole: bool) -> list[Frame]:
        if not self._blocks:
            return []
        block, text, self._pieces = self._blocks[-1], "".join(self._pieces), []
        block |= {"input": _as_input(text, whole=whole)} if self._is_in("tool_use") else {block["type"]: text}
        return [_frame("content_block_stop", index=len(self._blocks) - 1)]

    def _finish(self, finish: Finish) -> list[Frame]:
        frames = [] if self._blocks or self._only_warms else self._open({"type": "text", "text": ""})
        frames += self._close(whole=finish.reason == "stop")
        if finish.reason == "stop" and any(block["type"] == "tool_use" for block in self._blocks):
            reason = "tool_use"
        elif finish.stop_string:
            reason = "stop_sequence"
        else:
            reason = "end_turn" if finish.reason == "stop" else "max_tokens"
        stop_sequence = finish.stop_string if reason == "stop_sequence" else None
        delta: Json = {"stop_reason": reason, "stop_sequence": stop_sequence}
        if finish.grounding:
            delta["grounding"] = finish.grounding
        self._message |= {**delta, "usage": _usage(finish.usage)}
        return [*frames, _frame("message_delta", delta=delta, usage=self._message["usage"]), _frame("message_stop")]
