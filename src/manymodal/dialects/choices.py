"""What OpenAI's chat and completions replies have in common."""

import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

from manymodal.core.events import Event, Finish, PromptReport, Reasoning, Text, Usage
from manymodal.core.reply_size import check_logprobs
from manymodal.dialects.generation import GenerationBody
from manymodal.dialects.reply import Frame, Json, Reply, prompt_fields

_RUN_CHARACTERS = 1024


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_in_choice: ClassVar[bool] = False  # where there is only one prompt, its report is beside the choices

    def __init__(self, body: GenerationBody, model: str) -> None:
        self._head = {"id": self.id_prefix + secrets.token_hex(16), "created": int(time.time()), "model": model}
        self._samples = body.n
        self._options = body.stream_options
        self._usage: dict[int, Usage] = {}
        self._events: defaultdict[int, list[Event]] = defaultdict(list)
        self._includes_reasoning = body.include_reasoning
        self._returns_ids = body.return_token_ids
        self._token_ids: defaultdict[int, list[int]] = defaultdict(list)
        self._prompts: dict[int, PromptReport] = {}
        self._logprobs = 0

    @abstractmethod
    def _whole_choice(self, events: Sequence[Event]) -> Json:
        """The last event is the finish."""

    @abstractmethod
    def _chunk_choices(self, choice: int, event: Event, *, first: bool) -> list[Json]: ...

    def frames(self, choice: int, event: Event) -> list[Frame]:
        first = choice not in self._usage
        self._usage[choice] = event.usage
        if isinstance(event, Reasoning) and not self._includes_reasoning:
            event = Text("", (), event.usage)
        if isinstance(event, Text) and not (first or event.text or event.logprobs or self._gives_id(event)):
            return []
        chunks = [self._chunk(choice, fields) for fields in self._chunk_choices(choice, event, first=first)]
        if isinstance(event, Text):
            if event.prompt:
                (chunks[0]["choices"][0] if self.prompt_in_choice else chunks[0]).update(prompt_fields(event.prompt))
            if self._gives_id(event):
                chunks[-1]["choices"][0]["token_ids"] = [event.token_id]
        return list(map(Frame, chunks))

    def _gives_id(self, event: Text) -> bool:
        return self._returns_ids and event.token_id is not None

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
        if isinstance(event, Text):
            if self._returns_ids and event.token_id is not None:
                self._token_ids[choice].append(event.token_id)
            if event.prompt and (self.prompt_in_choice or choice == 0):
                self._prompts[choice] = event.prompt
            if event.logprobs:  # only choices that run unusually long reach the limit here
                self._logprobs += sum(len(token.top) + 1 for token in event.logprobs)
                check_logprobs(self._logprobs)
            elif not event.text:
                return
        if self._includes_reasoning or not isinstance(event, Reasoning):
            _append(self._events[choice], event)

    def whole(self) -> Json:
        choices = [{"index": index, **self._whole_choice(events)} for index, events in sorted(self._events.items())]
        reply = {**self._head, "object": self.whole_object, "choices": choices, "usage": self._total_usage()}
        for index, report in self._prompts.items():
            (choices[index] if self.prompt_in_choice else reply).update(prompt_fields(report))
        for index, choice in enumerate(choices if self._returns_ids else ()):
            choice["token_ids"] = self._token_ids[index]
        return reply

    def _total_usage(self) -> Json:
        usage = Usage.total(self._usage, self._samples)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def _append(events: list[Event], event: Event) -> None:
    """Plain text is joined into runs, since an event takes fifty times the memory of its token's text."""
    match events[-1] if events else None, event:
        case (Text(text, logprobs=[]), Text(more, logprobs=[])) if len(text) < _RUN_CHARACTERS:
            events[-1] = Text(text + more, (), event.usage)
        case (Reasoning(text), Reasoning(more)) if len(text) < _RUN_CHARACTERS:
            events[-1] = Reasoning(text + more, event.usage)
        case _:
            events.append(event)


def finish_of(events: Sequence[Event]) -> Finish:
    finish = events[-1]
    assert isinstance(finish, Finish)
    return finish
