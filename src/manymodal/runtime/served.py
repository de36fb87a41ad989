"""A family paired with its engine: the one path that every request takes."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import replace

from manymodal.core.engine import Engine
from manymodal.core.errors import EngineUnavailable, QueueFull
from manymodal.core.events import Event
from manymodal.core.prompt import Prompt
from manymodal.core.request import Chat, Request
from manymodal.core.sampling import Sampling
from manymodal.families.base import Family
from manymodal.media.time_limit import TimeLimit
from manymodal.runtime.choices import merge_choices

# Apart, so that slow downloads cannot keep plain text waiting.
_TEXT_THREADS = ThreadPoolExecutor(8, "text input")
_MEDIA_THREADS = ThreadPoolExecutor(8, "media input")

Choice = tuple[Prompt, Sampling]


class ServedModel:
    def __init__(self, name: str, family: Family, engine: Engine, max_requests: int) -> None:
        self.name = name
        self.family = family
        self.engine = engine
        self.created = int(time.time())
        self.requests_in_flight = 0
        self._max_requests = max_requests

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Hold one of the model's places for as long as a request lasts."""
        if fault := self.engine.fault():
            raise EngineUnavailable(fault)
        if self.requests_in_flight >= self._max_requests:
            raise QueueFull(f"The model has {self.requests_in_flight} requests running or waiting. Try again shortly.")
        self.requests_in_flight += 1
        try:
            yield
        finally:
            self.requests_in_flight -= 1

    async def prepare(self, requests: Sequence[Request]) -> list[Choice]:
        """Every refusal comes from here, before any reply has begun."""
        has_media = any(isinstance(request.input, Chat) and request.input.media for request in requests)
        threads = _MEDIA_THREADS if has_media else _TEXT_THREADS
        limit = TimeLimit()
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, self._build_choices, requests, limit)
        finally:
            limit.cancelled = True

    def _build_choices(self, requests: Sequence[Request], limit: TimeLimit) -> list[Choice]:
        choices = []
        for request in requests:
            with limit.applied():
                prompt = self.family.build_inputs(request)
            sampling = self.family.build_generate_kwargs(request, prompt)
            choices += [(prompt, replace(sampling, choice=index)) for index in range(request.options.n)]
        return choices

    async def stream(self, choices: Sequence[Choice]) -> AsyncGenerator[tuple[int, Event], None]:
        """Each choice's events, with its index. Closing the generator cancels them all."""
        streams = [self.family.build_streaming_iter(self.engine, prompt, sampling) for prompt, sampling in choices]
        async with aclosing(merge_choices(streams, self.engine.choices_at_once)) as events:
            async for event in events:
                yield event
