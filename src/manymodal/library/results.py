"""What the library gives back."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from manymodal.core.events import CallArguments, CallStart, Event, Finish, Reasoning, Text
from manymodal.dialects.chat_reply import new_call
from manymodal.dialects.reply import logprob_entry, prompt_fields


@dataclass
class Result:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's shape, as are the logprobs
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    dropped_turns: int = 0
    grounding: Mapping[str, Any] | None = None
    prompt_token_ids: list[int] | None = None  # with return_token_ids
    prompt_logprobs: list[dict[str, Any] | None] | None = None  # in vLLM's shape

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """For the next turn's history."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}


def add_event(result: Result, event: Event) -> None:
    result.prompt_tokens, result.completion_tokens = event.usage.prompt_tokens, event.usage.completion_tokens
    match event:
        case Text():
            result.text += event.text
            result.logprobs += map(logprob_entry, event.logprobs)
            result.token_ids += [] if event.token_id is None else [event.token_id]
            if event.prompt:
                vars(result).update(prompt_fields(event.prompt))
        case Reasoning():
            result.reasoning += event.text
        case CallStart():
            result.tool_calls.append(new_call({"name": event.name, "arguments": ""}))
        case CallArguments():
            result.tool_calls[-1]["function"]["arguments"] += event.text
        case Finish():
            result.finish_reason = "tool_calls" if result.tool_calls and event.reason == "stop" else event.reason
            result.grounding = event.grounding


class Stream(Iterator[str]):
    """The answer's text as it comes. `result` holds all that has come so far."""

    def __init__(self, pieces: Iterable[str], result: Result) -> None:
        self._pieces = (piece for piece in pieces)
        self.result = result

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Stop generating."""
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
