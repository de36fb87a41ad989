"""What a stream keeps of its speed while another model loads, and while another model is busy."""

import asyncio
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.client import Client, Reply
from bench.contenders import OURS, SMALLER_MODEL, daemon, download, stored_bytes
from bench.prompts import ASK, user, words
from bench.results import Figures, Run
from bench.rounds import Contender, Recorder
from bench.server import Server
from bench.tables import number, percent, table
from bench.workloads import warm_up

_TOKENS, _TOKENS_TO_OUTLAST_A_LOAD = 128, 512
_HEAD_START_S = 2


async def _stream(client: Client, model: str, tokens: int = _TOKENS) -> Reply:
    return await client.chat([user(words(12) + ASK)], tokens, model=model, ignore_eos=True)


def _chunk_rate(reply: Reply, start: float, end: float) -> float:
    return sum(start < moment <= end for moment in reply.pieces_at) / (end - start)


async def _while_loading(other: str, client: Client) -> Figures:
    running = asyncio.create_task(_stream(client, client.model, _TOKENS_TO_OUTLAST_A_LOAD))
    await asyncio.sleep(_HEAD_START_S)
    load, reply = await _stream(client, other, 1), await running
    if not reply.pieces_at[0] < load.sent_at < load.ended_at < reply.ended_at:
        raise RuntimeError("the stream did not span the load")
    share = _chunk_rate(reply, load.sent_at, load.ended_at) / _chunk_rate(reply, reply.pieces_at[0], load.sent_at)
    return {"loading_share": share, "loading_longest_gap_ms": 1e3 * reply.longest_gap_s}


async def _both_busy(other: str, client: Client) -> Figures:
    models = {"first_share": client.model, "second_share": other}
    alone = [await _stream(client, model) for model in models.values()]
    together = await asyncio.gather(*(_stream(client, model) for model in models.values()))
    overlap = max(reply.pieces_at[0] for reply in together), min(reply.ended_at for reply in together)
    return {
        figure: _chunk_rate(shared, *overlap) / _chunk_rate(own, own.pieces_at[0], own.ended_at)
        for figure, own, shared in zip(models, alone, together, strict=True)
    }


def _afresh(server: Server, other: str) -> Iterator[Figures]:
    """Started anew in each round, so that the other model is not yet loaded."""
    with server.awake():
        server.run(warm_up)
        yield server.run(partial(_while_loading, other)) | server.run(partial(_both_busy, other))
    server.stop()


def measure(recorder: Recorder) -> None:
    recorder.run.facts["model"] = recorder.choices.text_model
    first, second = download(recorder.choices.text_model), download(SMALLER_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.yaml")
        config.write_text(json.dumps({"models": [{"model": str(first)}, {"model": str(second)}]}))
        command = daemon("--config", str(config), "--no-speculation")
        server = Server(command, first, 2 * (stored_bytes(first) + stored_bytes(second)))
        recorder.alternate([Contender(OURS, partial(_afresh, server, str(second)))])


def report(run: Run) -> str:
    ours, first = partial(run.median, OURS), run.facts["model"]
    rows = [
        [first, f"{SMALLER_MODEL} loads", percent(ours("loading_share")), number(ours("loading_longest_gap_ms"))],
        [first, f"{SMALLER_MODEL} streams", percent(ours("first_share"))],
        [SMALLER_MODEL, f"{first} streams", percent(ours("second_share"))],
    ]
    return table(["A stream from", "While", "Share of its speed alone", "Longest gap, ms"], rows)
