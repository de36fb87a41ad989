"""The one path that every request takes: a family prepares it, and then an engine runs it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace

from manymodal.core.engine import Engine
from manymodal.core.events import Event
from manymodal.core.prompt import Prompt
from manymodal.core.request import Chat, Request
from manymodal.core.sampling import Sampling
from manymodal.families.base import Family
from manymodal.media.time_limit import TimeLimit
from manymodal.runtime.choices import merge_choices

# Apart, so that slow downloads and grammars cannot keep plain text waiting.
_TEXT_THREADS = ThreadPoolExecutor(8, "text input")
_GRAMMAR_THREADS = ThreadPoolExecutor(4, "constrained input")
_MEDIA_THREADS = ThreadPoolExecutor(8, "media input")

Choice = tuple[Prompt, Sampling]


def _threads_for(request: Request) -> ThreadPoolExecutor:
    chat = request.input if isinstance(request.input, Chat) else None
    if chat and chat.media:
        return _MEDIA_THREADS
    return _GRAMMAR_THREADS if request.options.output_format or (chat and chat.tools) else _TEXT_THREADS


async def prepare(family: Family, requests: Sequence[Request]) -> list[Choice]:
    """Every refusal comes from here, before any reply has begun and with no need of weights."""
    limit = TimeLimit()

    def build() -> list[Choice]:
        choices = []
        for request in requests:
            with limit.applied():
                prompt = family.build_inputs(request)
            sampling = family.build_generate_kwargs(request, prompt)
            choices += [(prompt, replace(sampling, choice=index)) for index in range(request.options.n)]
        return choices

    try:
        return await asyncio.get_running_loop().run_in_executor(_threads_for(requests[0]), build)
    finally:
        limit.cancelled = True


@dataclass
class ServedModel:
    name: str
    family: Family
    engine: Engine

    async def stream(self, choices: Sequence[Choice], at_once: int = 0) -> AsyncGenerator[tuple[int, Event], None]:
        """Each choice's events, with its index. Closing the generator cancels them all."""
        streams = [self.family.build_streaming_iter(self.engine, prompt, sampling) for prompt, sampling in choices]
        async with aclosing(merge_choices(streams, at_once or self.engine.choices_at_once)) as events:
            async for event in events:
                yield event
