"""What OpenAI's chat and completions replies have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

from manymodal.core.errors import ApiError
from manymodal.core.events import Event, Finish, Text, TokenLogprob, Usage
from manymodal.dialects.generation import GenerationBody

Json = dict[str, Any]


def error_body(error: ApiError) -> Json:
    return {"error": {"message": error.message, "type": error.type, "param": error.param, "code": error.code}}


def token_label(piece: bytes) -> str:
    """A token that is part of a character is spelled as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class Reply(ABC):
    """Give each event either to `chunks` and end with `usage_chunk`, or to `collect` and end with `whole`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, model: str) -> None:
        self._head = {"id": self.id_prefix + secrets.token_hex(16), "created": int(time.time()), "model": model}
        self._samples = body.n
        self._options = body.stream_options
        self._usage: dict[int, Usage] = {}
        self._texts: defaultdict[int, list[Text]] = defaultdict(list)
        self._finishes: dict[int, Finish] = {}

    @abstractmethod
    def _whole_choice(self, text: str, logprobs: Sequence[TokenLogprob]) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, text: str, logprobs: Sequence[TokenLogprob], *, first: bool) -> list[Json]: ...

    def _finished(self, choice: Json, finish: Finish) -> Json:
        return {**choice, "finish_reason": finish.reason}

    def chunks(self, index: int, event: Event) -> list[Json]:
        first = index not in self._usage
        self._usage[index] = event.usage
        if isinstance(event, Finish):
            return [self._chunk(index, self._finished(c, event)) for c in self._chunk_choices("", (), first=first)]
        if not (first or event.text or event.logprobs):
            return []
        return [self._chunk(index, choice) for choice in self._chunk_choices(event.text, event.logprobs, first=first)]

    def _chunk(self, index: int, choice: Json) -> Json:
        choices = [{"index": index, "finish_reason": None, **choice}]
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._total_usage()
        elif self._options.include_usage:
            chunk["usage"] = None
        return chunk

    def usage_chunk(self) -> Json | None:
        if not self._options.include_usage:
            return None
        return {**self._head, "object": self.chunk_object, "choices": [], "usage": self._total_usage()}

    def collect(self, index: int, event: Event) -> None:
        self._usage[index] = event.usage
        if isinstance(event, Finish):
            self._finishes[index] = event
        else:
            self._texts[index].append(event)

    def whole(self) -> Json:
        choices = []
        for index, finish in sorted(self._finishes.items()):
            events = self._texts[index]
            text, logprobs = "".join(e.text for e in events), [entry for e in events for entry in e.logprobs]
            choice = self._finished(self._whole_choice(text, logprobs), finish)
            choices.append({"index": index, **choice})
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._total_usage()}

    def _total_usage(self) -> Json:
        prompts = [usage for index, usage in self._usage.items() if index % self._samples == 0]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in self._usage.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
        }
