"""A cross-encoder on 100 passages a request: through our server, against sentence-transformers with none."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.client import Client
from bench.contenders import OURS, download, manymodal
from bench.prompts import words
from bench.results import Figures, Run
from bench.rounds import Contender, Recorder
from bench.tables import JUDGED, Target, number, table

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
_THEIRS = "sentence-transformers"
_REQUESTS, _PASSAGES = 4, 100
_PASSAGE_WORDS = (30, 130)  # a word is a token here


def _requests() -> list[tuple[str, list[str]]]:
    return [(words(8), [words(random.randint(*_PASSAGE_WORDS)) for _ in range(_PASSAGES)]) for _ in range(_REQUESTS)]


async def _through_our_server(client: Client) -> Figures:
    async def rank(query: str, documents: list[str]) -> int:
        response = await client.http.post("rerank", json={"query": query, "documents": documents})
        return len(response.raise_for_status().json()["results"])

    requests = _requests()
    await rank(*requests[0])  # to warm up
    start = time.perf_counter()
    ranked = sum([await rank(*request) for request in requests])
    return {"passages_s": ranked / (time.perf_counter() - start)}


def _through_the_library(model: Path) -> Iterator[Figures]:
    command = [sys.executable, "-m", "bench.bare.cross_encoder", str(model)]
    yield json.loads(subprocess.check_output(command, input=json.dumps(_requests()), text=True))


def measure(recorder: Recorder) -> None:
    model = download(MODEL)
    ours = manymodal(model, dtype="auto").contender(OURS, _through_our_server, warm=False)
    recorder.alternate([ours, Contender(_THEIRS, partial(_through_the_library, model))])


def report(run: Run) -> str:
    ours, rows = run.median(OURS, "passages_s"), []
    for title, figure in (("Its default batch size", "passages_s"), ("Its best batch size", "best_passages_s")):
        theirs = run.median(_THEIRS, figure)
        rows.append([title, number(ours), number(theirs), *Target("at least", 1.3).cells(ours / theirs)])
    return table([f"{MODEL}, passages a second", OURS, _THEIRS, *JUDGED], rows)
