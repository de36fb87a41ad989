"""Replies to POST /v1/responses."""

import secrets
import time
from collections.abc import Iterable

from manymodal.core.errors import ApiError
from manymodal.core.events import CallArguments, CallStart, Event, Finish, Reasoning, Text, Usage
from manymodal.core.reply_size import check_logprobs
from manymodal.dialects.reply import Frame, Json, Reply, error_body, logprob_entry
from manymodal.dialects.responses.output import (
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    Update,
)
from manymodal.dialects.responses.request import Exchange, ResponsesBody
from manymodal.dialects.toolbox import flat_tool


def responses_error_body(error: ApiError) -> Json:
    return {"error": error_body(error)["error"] | {"param": "input" if error.param == "messages" else error.param}}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _echoed_tool(tool: Json) -> Json:
    if tool["type"] == "namespace":
        return {"description": "", **tool}
    return {"strict": None, "parameters": None, **tool} if tool["type"] == "function" else tool


def _echoed_settings(body: ResponsesBody) -> Json:
    names = "instructions previous_response_id store max_output_tokens tool_choice parallel_tool_calls truncation"
    tools = map(flat_tool, body.tools)
    layout: Json = {"type": body.text.format.type}
    if layout["type"] == "json_schema":
        layout |= {"name": body.text.format.name, "schema": body.text.format.schema_ or {}}
    return {
        **{name: getattr(body, name) for name in (*names.split(), "temperature", "top_p", "metadata")},
        "tools": [_echoed_tool(tool) for tool in tools if tool["type"] in ("function", "custom", "namespace")],
        "text": {"format": layout} | ({"verbosity": body.text.verbosity} if body.text.verbosity else {}),
        "reasoning": {"effort": body.reasoning.effort},
    }


class ResponsesReply(Reply):
    def __init__(self, body: ResponsesBody, exchange: Exchange, model: str) -> None:
        self._exchange = exchange
        self._key = secrets.token_hex(20)
        self._response: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            **_echoed_settings(body),
        }
        self._items: list[OutputItem] = []
        self._scores: list[Json] = []  # of tokens whose text has yet to be shown
        self._logprobs = self._sent = 0

    def whole(self) -> Json:
        return self._response | {"output": [item.json() for item in self._items]}

    def opening(self) -> list[Frame]:
        return [self._snapshot("created"), self._snapshot("in_progress")]

    def closing(self) -> list[Frame]:
        return [self._snapshot(self._response["status"])]

    def mark_unstored(self) -> None:
        self._response["store"] = False

    def keep_alive(self) -> Frame | None:
        return self._snapshot("in_progress") if self._response["status"] == "in_progress" else None

    def failure(self, error: ApiError) -> Frame:
        for item in self._items:
            item.status = item.status.replace("in_progress", "incomplete")
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": error.message}}
        return self._snapshot("failed")

    def frames(self, choice: int, event: Event) -> list[Frame]:
        if isinstance(event, Finish):
            return self._finish(event)
        if isinstance(event, CallStart):
            origin = self._exchange.toolbox.origins[event.name]
            return self._open((CustomCallItem if origin.is_custom else FunctionCallItem)(origin))
        if isinstance(event, Text):
            if event.logprobs:
                self._logprobs += sum(len(token.top) + 1 for token in event.logprobs)
                check_logprobs(self._logprobs, "top_logprobs")
                self._scores += map(logprob_entry, event.logprobs)
            if not event.text:
                return []
        frames = []
        kind = ReasoningItem if isinstance(event, Reasoning) else MessageItem
        if not isinstance(event, CallArguments) and not (self._items and isinstance(self._items[-1], kind)):
            frames = self._open(kind())
        if isinstance(item := self._items[-1], MessageItem):
            item.logprobs += self._scores
        self._scores = []
        return frames + self._about_last_item(item.extended(event.text))

    def _finish(self, finish: Finish) -> list[Frame]:
        only_warms = self._exchange.request.options.max_tokens == 0
        status = "completed" if finish.reason == "stop" or only_warms else "incomplete"
        answered = only_warms or any(not isinstance(item, ReasoningItem) for item in self._items)
        frames = self._open(MessageItem()) if status == "completed" and not answered else []
        if finish.grounding and (messages := [item for item in self._items if isinstance(item, MessageItem)]):
            messages[-1].extra["grounding"] = finish.grounding
        frames += self._close(status)
        self._response |= {"status": status, "usage": _usage(finish.usage)}
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        return frames

    def _open(self, item: OutputItem) -> list[Frame]:
        frames = self._close("completed")
        item.id = f"{item.prefix}_{self._key}_{len(self._items)}"
        self._items.append(item)
        frames.append(self._frame("output_item.added", {"output_index": len(self._items) - 1, "item": item.json()}))
        return frames + self._about_last_item(item.opened())

    def _close(self, status: str) -> list[Frame]:
        if not self._items:
            return []
        item = self._items[-1]
        item.status = status
        frames = self._about_last_item(item.closed())
        return [*frames, self._frame("output_item.done", {"output_index": len(self._items) - 1, "item": item.json()})]

    def _about_last_item(self, updates: Iterable[Update]) -> list[Frame]:
        place = {"item_id": self._items[-1].id, "output_index": len(self._items) - 1}
        return [self._frame(kind, place | fields) for kind, fields in updates]

    def _snapshot(self, kind: str) -> Frame:
        return self._frame(kind, {"response": self.whole()})

    def _frame(self, kind: str, fields: Json) -> Frame:
        self._sent += 1
        return Frame({"type": f"response.{kind}", "sequence_number": self._sent - 1, **fields}, f"response.{kind}")
