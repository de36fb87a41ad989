"""Replies to POST /v1/chat/completions."""

import secrets
from collections import Counter
from collections.abc import Sequence

from manymodal.core.events import CallArguments, CallStart, Event, Finish, Reasoning, Text, TokenLogprob
from manymodal.dialects.chat_request import ChatBody
from manymodal.dialects.choices import ChoicesReply, finish_of
from manymodal.dialects.custom_tools import as_input
from manymodal.dialects.reply import Json, logprob_entry


def _logprobs(tokens: Sequence[TokenLogprob]) -> Json | None:
    return {"content": [logprob_entry(token) for token in tokens], "refusal": None} if tokens else None


def new_call(fields: Json, kind: str = "function") -> Json:
    return {"id": f"call_{secrets.token_hex(12)}", "type": kind, kind: fields}


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str) -> None:
        super().__init__(body, model)
        self._legacy = body.uses_functions
        self._calls: Counter[int] = Counter()
        self._custom = {name for name, origin in body.toolbox.origins.items() if origin.is_custom}
        # By choice. The model wraps a custom tool's input in JSON, which can be taken off only at the end.
        self._wrapped: dict[int, list[str]] = {}

    def _whole_call(self, function: Json) -> Json:
        if function["name"] not in self._custom:
            return new_call(function)
        return new_call({"name": function["name"], "input": as_input(function["arguments"])}, "custom")

    def _finish_reason(self, finish: Finish, calls: int) -> str:
        if calls and finish.reason == "stop":
            return "function_call" if self._legacy else "tool_calls"
        return finish.reason

    def _whole_choice(self, events: Sequence[Event]) -> Json:
        texts, finish = [event for event in events if isinstance(event, Text)], finish_of(events)
        calls: list[Json] = []
        for event in events:
            if isinstance(event, CallStart):
                calls.append({"name": event.name, "arguments": ""})
            elif isinstance(event, CallArguments):
                calls[-1]["arguments"] += event.text
        text = "".join(event.text for event in texts)
        message: Json = {"role": "assistant", "content": text if text or not calls else None, "refusal": None}
        if reasoning := "".join(event.text for event in events if isinstance(event, Reasoning)):
            message["reasoning_content"] = reasoning
        if calls:
            message |= {"function_call": calls[0]} if self._legacy else {"tool_calls": [*map(self._whole_call, calls)]}
        if finish.grounding:
            message["grounding"] = finish.grounding
        logprobs = _logprobs([token for event in texts for token in event.logprobs])
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish_reason(finish, len(calls))}

    def _chunk_choices(self, choice: int, event: Event, *, first: bool) -> list[Json]:
        if choice in self._wrapped:
            if isinstance(event, CallArguments):
                self._wrapped[choice].append(event.text)
                return []
            if isinstance(event, CallStart | Finish):
                custom = {"input": as_input("".join(self._wrapped.pop(choice)))}
                ending = {"delta": {"tool_calls": [{"index": self._calls[choice] - 1, "custom": custom}]}}
                return [ending | {"logprobs": None}, *self._chunk_choices(choice, event, first=False)]
        opening = {"role": "assistant", "content": ""} if first else {}
        if isinstance(event, Text) and event.logprobs:
            scored = {"delta": {"content": event.text}, "logprobs": _logprobs(event.logprobs)}
            # The Python SDK's .stream() counts a first chunk's logprobs twice.
            return [{"delta": opening, "logprobs": None}] * first + [scored]
        fields: Json = {"delta": opening | self._delta(choice, event), "logprobs": None}
        if isinstance(event, Finish):
            fields["finish_reason"] = self._finish_reason(event, self._calls[choice])
        return [fields]

    def _delta(self, choice: int, event: Event) -> Json:
        if isinstance(event, Text):
            return {"content": event.text}
        if isinstance(event, Reasoning):
            return {"reasoning_content": event.text}
        if isinstance(event, Finish):
            return {"grounding": event.grounding} if event.grounding else {}
        if isinstance(event, CallStart):
            self._calls[choice] += 1
            if event.name in self._custom:
                self._wrapped[choice] = []
            call = self._whole_call({"name": event.name, "arguments": ""})
        else:
            call = {"function": {"arguments": event.text}}
        if self._legacy:
            return {"function_call": call["function"]}
        return {"tool_calls": [{"index": self._calls[choice] - 1, **call}]}
