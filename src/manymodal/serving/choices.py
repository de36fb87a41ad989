"""Interleaves the events of a request's choices."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from manymodal.core.events import Event, Finish


async def merge_choices(
    streams: Sequence[AsyncGenerator[Event, None]], at_once: int
) -> AsyncGenerator[tuple[int, Event], None]:
    """Choices first appear in order, which clients rely on. The first error ends them all."""
    if len(streams) == 1:
        async with aclosing(streams[0]) as events:
            async for event in events:
                yield 0, event
        return

    merged: asyncio.Queue[tuple[int, Event] | Exception] = asyncio.Queue()
    places = asyncio.Semaphore(at_once)
    appeared = [asyncio.Event() for _ in streams]

    async def pump(index: int) -> None:
        try:
            async with places, aclosing(streams[index]) as events:
                async for event in events:
                    if index:
                        await appeared[index - 1].wait()
                    merged.put_nowait((index, event))
                    appeared[index].set()
        except Exception as error:
            merged.put_nowait(error)

    pumps = [asyncio.create_task(pump(index)) for index in range(len(streams))]
    try:
        unfinished = len(streams)
        while unfinished:
            item = await merged.get()
            if isinstance(item, Exception):
                raise item
            unfinished -= isinstance(item[1], Finish)
            yield item
    finally:
        for task in pumps:
            task.cancel()
