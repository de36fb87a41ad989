"""The one path that every request takes: a family prepares it, and then an engine runs it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from manymodal.core.notices import Notice
from manymodal.core.prompt import Prompt
from manymodal.core.sampling import Sampling
from manymodal.core.tasks import Preparation, TaskRequest
from manymodal.families.base import AnyFamily
from manymodal.loading.source import LoadedModel
from manymodal.media.time_limit import TimeLimit
from manymodal.serving.choices import merge_choices

# Apart, so that slow downloads and grammars cannot keep plain text waiting.
_THREADS: dict[Preparation, ThreadPoolExecutor] = {
    "text": ThreadPoolExecutor(8, "text input"),
    "grammar": ThreadPoolExecutor(4, "constrained input"),
    "media": ThreadPoolExecutor(8, "media input"),
}

Choice = tuple[Prompt, Sampling]


async def prepare(family: AnyFamily, requests: Sequence[TaskRequest]) -> list[Choice]:
    """Every refusal comes from here, before any reply has begun and with no need of weights."""
    limit = TimeLimit()

    def build() -> list[Choice]:
        choices = []
        for request in requests:
            with limit.applied():
                prompt = family.build_inputs(request)
            sampling = family.build_generate_kwargs(request, prompt)
            choices += [(prompt, replace(sampling, choice=index)) for index in range(request.choices)]
        return choices

    try:
        return await asyncio.get_running_loop().run_in_executor(_THREADS[requests[0].preparation], build)
    finally:
        limit.cancelled = True


def notices_of(choices: Sequence[Choice]) -> tuple[Notice, ...]:
    return tuple(
        dict.fromkeys(notice for prompt, sampling in choices for notice in (*prompt.notices, *sampling.notices))
    )


async def stream(
    model: LoadedModel, choices: Sequence[Choice], at_once: int = 0
) -> AsyncGenerator[tuple[int, Any], None]:
    """Each choice's events, with its index. Closing the generator cancels them all."""
    streams = [model.family.build_streaming_iter(model.engine, prompt, sampling) for prompt, sampling in choices]
    async with aclosing(merge_choices(streams, at_once or model.engine.choices_at_once)) as events:
        async for event in events:
            yield event
