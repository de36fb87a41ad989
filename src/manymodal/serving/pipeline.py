"""The one path that every request takes: a family prepares it, and then an engine runs it."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from itertools import accumulate
from typing import Any

from manymodal.core.adapter import Adapter
from manymodal.core.embedding import EmbeddingRequest
from manymodal.core.notices import Notice
from manymodal.core.prompt import Prompt
from manymodal.core.reply_size import check_reply_size
from manymodal.core.request import Chat, Request, VideoPart
from manymodal.core.rerank import ScoreRequest
from manymodal.core.sampling import Sampling
from manymodal.core.tasks import Preparation, TaskRequest
from manymodal.families.base import AnyFamily
from manymodal.families.chat import Family
from manymodal.families.intake import parts_to_read
from manymodal.loading.source import LoadedModel
from manymodal.media.downloads import Downloads, StillDownloading
from manymodal.media.fetch import FetchPolicy
from manymodal.media.time_limit import TimeLimit
from manymodal.serving.choices import merge_choices
from manymodal.tokenizing.turns import LONG_CHARACTERS

# Apart, so that slow media and grammars cannot keep plain text waiting.
_THREADS: dict[Preparation, ThreadPoolExecutor] = {
    "text": ThreadPoolExecutor(8, "text input"),
    "grammar": ThreadPoolExecutor(4, "constrained input"),
    "media": ThreadPoolExecutor(8, "media input"),
}
_LONG_TEXT_THREADS = ThreadPoolExecutor(4, "long text input")  # these wait for their turn at the tokenizer

Choice = tuple[Prompt, Sampling]


async def prepare(family: AnyFamily, requests: Sequence[TaskRequest]) -> list[Choice]:
    """Refuses a bad request before any reply has begun, and with no need of weights."""
    limit, downloads = TimeLimit(), Downloads(family.media.policy if isinstance(family, Family) else FetchPolicy())

    def build() -> list[Choice]:
        choices = []
        for request in requests:
            with limit.applied(), downloads.applied():
                prompt = family.build_inputs(request)
            sampling = family.build_generate_kwargs(request, prompt)
            choices += [(prompt, replace(sampling, choice=index)) for index in range(request.choices)]
        check_reply_size(choices)
        return choices

    preparation = requests[0].preparation
    urls = [url for request in requests for url in _urls(family, request)] if preparation == "media" else []
    threads = _LONG_TEXT_THREADS if preparation == "text" and _is_long(requests) else _THREADS[preparation]
    try:
        while True:
            await downloads.wait_for(urls)
            try:
                return await asyncio.get_running_loop().run_in_executor(threads, build)
            except StillDownloading as needed:  # the wait ended at a failure, which has turned out not to matter
                urls = urls[urls.index(needed.url) :] if needed.url in urls else [needed.url, *urls]
    finally:
        limit.cancelled = True
        downloads.close()


def _is_long(requests: Sequence[TaskRequest]) -> bool:
    lengths = (len(text) for request in requests for text in _texts(request))
    return any(total > LONG_CHARACTERS for total in accumulate(lengths))


def _texts(request: TaskRequest) -> Iterable[Sized]:
    if isinstance(request, EmbeddingRequest):
        return request.inputs
    if isinstance(request, ScoreRequest):
        return [*request.queries, *request.documents]
    return request.input.texts() if isinstance(request, Request) else ()


def _urls(family: AnyFamily, request: TaskRequest) -> Iterator[str]:
    """Those that the family is likely to ask for. Any other is downloaded when it does."""
    if isinstance(request, Request) and isinstance(request.input, Chat):
        for part in parts_to_read(request.input, family.input_kinds):  # too many are refused before any download
            source = part.source if isinstance(part, VideoPart) else part.url
            yield from [source] if isinstance(source, str) else source


def notices_of(choices: Sequence[Choice]) -> tuple[Notice, ...]:
    return tuple(
        dict.fromkeys(notice for prompt, sampling in choices for notice in (*prompt.notices, *sampling.notices))
    )


def with_adapter(choices: Sequence[Choice], adapter: Adapter) -> list[Choice]:
    return [(prompt, replace(sampling, adapter=adapter)) for prompt, sampling in choices]


async def stream(
    model: LoadedModel, choices: Sequence[Choice], at_once: int = 0
) -> AsyncGenerator[tuple[int, Any], None]:
    """Each choice's events, with its index. Closing the generator cancels them all."""
    streams = [model.family.build_streaming_iter(model.engine, prompt, sampling) for prompt, sampling in choices]
    async with aclosing(merge_choices(streams, at_once or model.engine.choices_at_once)) as events:
        async for event in events:
            yield event
