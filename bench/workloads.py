"""The standard workloads. Besides its speeds, each gives the token counts from which its limit is worked out."""

import asyncio
import time
from bisect import bisect_right
from collections.abc import Sequence
from itertools import cycle
from statistics import fmean, median
from typing import Any

from bench.client import Client, Reply
from bench.prompts import ASK, Json, picture, text, user, words
from bench.results import Figures

CROWD_USERS = 16


def token_counts(workload: str, replies: Sequence[Reply]) -> Figures:
    if not replies[0].prompt_tokens:
        return {}
    return {
        f"{workload}_prompt_tokens": fmean(reply.prompt_tokens for reply in replies),
        f"{workload}_cached_tokens": fmean(reply.cached_tokens for reply in replies),
        f"{workload}_output_tokens": fmean(reply.tokens for reply in replies),
    }


async def warm_up(client: Client) -> Figures:
    await client.chat([user(words(13) + ASK)], 8)
    return {}


async def solo(client: Client) -> Figures:
    """One user, short prompt: decode speed."""
    replies = [await client.chat([user(words(12) + ASK)], 128) for _ in range(4)]
    rate = median(reply.decode_rate for reply in replies if reply.tokens > 16)
    return {"solo_tok_s": rate} | token_counts("solo", replies)


def _most_tokens_held(replies: Sequence[Reply]) -> float:
    """By unfinished requests, at any one time."""

    def held(reply: Reply, moment: float) -> float:
        streamed = bisect_right(reply.pieces_at, moment)
        is_running = streamed and moment <= reply.ended_at
        return reply.prompt_tokens + reply.tokens * streamed / len(reply.pieces_at) if is_running else 0

    return max(sum(held(reply, ending.ended_at) for reply in replies) for ending in replies)


async def crowd(client: Client, models: Sequence[str] = (), **fields: Any) -> Figures:
    """Sixteen users at once, two requests each, prompts of 16 to 256 words. They are dealt out among `models`."""

    async def one_user(prompts: list[str], model: str) -> list[Reply]:
        return [await client.chat([user(prompt)], 96, model=model, **fields) for prompt in prompts]

    prompts = [[words(size) + ASK for size in (16 + 16 * index, 256 - 16 * index)] for index in range(CROWD_USERS)]
    start = time.perf_counter()
    users = map(one_user, prompts, cycle(models or [client.model]))
    replies = [reply for pair in await asyncio.gather(*users) for reply in pair]
    figures = {
        "crowd_tok_s": sum(reply.tokens for reply in replies) / (time.perf_counter() - start),
        "crowd_first_token_ms": 1e3 * median(reply.first_token_s for reply in replies),
        "crowd_longest_gap_ms": 1e3 * max(reply.longest_gap_s for reply in replies),
    }
    if counts := token_counts("crowd", replies):
        figures |= counts | {"crowd_held_tokens": _most_tokens_held(replies)}
    return figures


async def _ask_twice(client: Client, workload: str, openings: Sequence[Json], follow_up: str | None) -> Figures:
    cold, warm = [], []
    for opening in openings:
        cold.append(await client.chat([opening], 8))
        if follow_up:
            answer = {"role": "assistant", "content": cold[-1].text}
            warm.append(await client.chat([opening, answer, user(follow_up)], 8))
    figures = {f"{workload}_first_token_ms": 1e3 * median(reply.first_token_s for reply in cold)}
    if warm:
        figures[f"{workload}_follow_up_ms"] = 1e3 * median(reply.first_token_s for reply in warm)
        figures |= token_counts(f"{workload}_follow_up", warm)
    return figures | token_counts(workload, cold)


async def document(client: Client) -> Figures:
    """A 2,000-word prompt, then a follow-up question about it."""
    return await _ask_twice(client, "document", [user(words(2000) + ASK) for _ in range(3)], "Now give it a title.")


async def vision(
    client: Client, follow_up: str | None = "Which colours are in it?", size: tuple[int, int] = (512, 384)
) -> Figures:
    """A new picture, then a follow-up question about it."""
    openings = [user([picture(size), text("Describe this picture.")]) for _ in range(2)]
    return await _ask_twice(client, "vision", openings, follow_up)


STANDARD = {"solo": solo, "crowd": crowd, "document": document, "vision": vision}
