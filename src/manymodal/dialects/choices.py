"""What OpenAI's chat and completions replies have in common."""

import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

from manymodal.core.events import Event, Finish, Text, Usage
from manymodal.dialects.generation import GenerationBody
from manymodal.dialects.reply import Frame, Json, Reply


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, model: str) -> None:
        self._head = {"id": self.id_prefix + secrets.token_hex(16), "created": int(time.time()), "model": model}
        self._samples = body.n
        self._options = body.stream_options
        self._usage: dict[int, Usage] = {}
        self._events: defaultdict[int, list[Event]] = defaultdict(list)

    @abstractmethod
    def _whole_choice(self, events: Sequence[Event]) -> Json:
        """The last event is the finish."""

    @abstractmethod
    def _chunk_choices(self, choice: int, event: Event, *, first: bool) -> list[Json]: ...

    def frames(self, choice: int, event: Event) -> list[Frame]:
        first = choice not in self._usage
        self._usage[choice] = event.usage
        if isinstance(event, Text) and not (first or event.text or event.logprobs):
            return []
        return [Frame(self._chunk(choice, fields)) for fields in self._chunk_choices(choice, event, first=first)]

    def _chunk(self, index: int, fields: Json) -> Json:
        choices = [{"index": index, "finish_reason": None, **fields}]
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._total_usage()
        elif self._options.include_usage:
            chunk["usage"] = None
        return chunk

    def closing(self) -> list[Frame]:
        totals = {**self._head, "object": self.chunk_object, "choices": [], "usage": self._total_usage()}
        return [Frame(totals)] * self._options.include_usage + [Frame("[DONE]")]

    def collect(self, choice: int, event: Event) -> None:
        self._usage[choice] = event.usage
        self._events[choice].append(event)

    def whole(self) -> Json:
        choices = [{"index": index, **self._whole_choice(events)} for index, events in sorted(self._events.items())]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._total_usage()}

    def _total_usage(self) -> Json:
        usage = Usage.total(self._usage, self._samples)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def finish_of(events: Sequence[Event]) -> Finish:
    finish = events[-1]
    assert isinstance(finish, Finish)
    return finish
