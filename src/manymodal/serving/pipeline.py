"""The one path that every request takes: a family prepares it, and then an engine runs it."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from manymodal.core.engine import Engine
from manymodal.core.events import Event
from manymodal.core.prompt import Prompt
from manymodal.core.request import Chat, Request
from manymodal.core.sampling import Sampling
from manymodal.core.tasks import Job
from manymodal.families.base import AnyFamily, Specialist, SpecialistRequest
from manymodal.families.chat import Description, Family
from manymodal.media.time_limit import TimeLimit
from manymodal.serving.choices import merge_choices

# Apart, so that slow downloads and grammars cannot keep plain text waiting.
_TEXT_THREADS = ThreadPoolExecutor(8, "text input")
_GRAMMAR_THREADS = ThreadPoolExecutor(4, "constrained input")
_MEDIA_THREADS = ThreadPoolExecutor(8, "media input")

T = TypeVar("T")
Choice = tuple[Prompt, Sampling]
AnyRequest = Request | SpecialistRequest


def job_of(request: AnyRequest) -> Job:
    return "chat" if isinstance(request, Request) else request.job


def description_of(family: AnyFamily) -> Description:
    if isinstance(family, Family):
        return Description(family.context_length, family.input_kinds)
    return Description(family.context_length, family.input_kinds, family.jobs)


def _threads_for(request: Request) -> ThreadPoolExecutor:
    chat = request.input if isinstance(request.input, Chat) else None
    if chat and chat.media:
        return _MEDIA_THREADS
    return _GRAMMAR_THREADS if request.options.output_format or (chat and chat.tools) else _TEXT_THREADS


async def prepare(family: Family, requests: Sequence[Request]) -> list[Choice]:
    """Every refusal comes from here, before any reply has begun and with no need of weights."""

    def build(limit: TimeLimit) -> list[Choice]:
        choices = []
        for request in requests:
            with limit.applied():
                prompt = family.build_inputs(request)
            sampling = family.build_generate_kwargs(request, prompt)
            choices += [(prompt, replace(sampling, choice=index)) for index in range(request.options.n)]
        return choices

    return await _on_thread(_threads_for(requests[0]), build)


async def prepare_for_specialist(family: Specialist[Any, T], request: SpecialistRequest) -> T:
    def build(limit: TimeLimit) -> T:
        with limit.applied():
            return family.build_inputs(request)

    return await _on_thread(_TEXT_THREADS if request.job == "embedding" else _MEDIA_THREADS, build)


async def _on_thread(threads: ThreadPoolExecutor, build: Callable[[TimeLimit], T]) -> T:
    limit = TimeLimit()
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, build, limit)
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


@dataclass
class ServedSpecialist:
    name: str
    family: Specialist[Any, Any]
    engine: Engine


AnyModel = ServedModel | ServedSpecialist
