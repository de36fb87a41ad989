"""The largest named families at `--quantization int4`, whole, with random weights. Each needs 40 GB of disk."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.client import Client
from bench.contenders import manymodal
from bench.folders import CACHE
from bench.prompts import Json, picture, text, user, words
from bench.results import Figures, Run
from bench.rounds import Contender, Recorder
from bench.tables import number, table
from bench.wide_checkpoints import write_checkpoint
from bench.wide_configs import CONFIGS
from tests.support.published import write_glm_tokenizer
from tests.support.real_sizes import COGAGENT

_MOST_GB, _TOKENS, _PROMPT_WORDS = 12, 32, 200
_CONFIGS: dict[str, Json] = {
    "DeepSeek-V2-Lite": CONFIGS["deepseek-v2-lite"] | {"num_hidden_layers": 27},
    "CogAgent-9B": COGAGENT | {"vocab_size": COGAGENT["padded_vocab_size"], "seq_length": 8192, "eos_token_id": 0},
}
_FIGURES = {
    "first_start_s": "First start, s",
    "start_s": "Second start, s",
    "prompt_tokens": "Prompt, tokens",
    "first_token_s": "First token, s",
    "decode_tok_s": "Decode, tokens a second",
    "peak_gb": f"Most resident in either, GB (at most {_MOST_GB})",
}


async def _answer(message: Json, client: Client) -> Figures:
    """Random weights choose tokens that have no text, so this times whole replies, the later ones from the cache."""

    async def timed(tokens: int) -> tuple[float, Json]:
        body, start = {"model": client.model, "messages": [message], "max_tokens": tokens}, time.perf_counter()
        reply = await client.http.post("chat/completions", json=body | {"ignore_eos": True})
        return time.perf_counter() - start, reply.raise_for_status().json()["usage"]

    (first, usage), (short, _), (long, _) = [await timed(tokens) for tokens in (1, 1, 1 + _TOKENS)]
    return {"first_token_s": first, "prompt_tokens": usage["prompt_tokens"], "decode_tok_s": _TOKENS / (long - short)}


def _measure(config: Json) -> Iterator[Figures]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        write_checkpoint(folder := Path(name), config)
        message = user(words(_PROMPT_WORDS))
        if "vision_config" in config:
            write_glm_tokenizer(folder)
            message = user([picture(), text(words(4))])
        flags, environment = ("--quantization", "int4", "--no-speculation"), {"XDG_CACHE_HOME": name}
        server, peaks = manymodal(folder, *flags, environment=environment), []
        for figure in ("first_start_s", "start_s"):
            with server.awake():
                yield {figure: time.perf_counter() - server.launched_at}
                if peaks:
                    yield server.run(partial(_answer, message))
                peaks.append(server.peak_resident_bytes())
            server.stop()
        yield {"peak_gb": max(peaks) / 1e9}


def measure(recorder: Recorder) -> None:
    recorder.alternate([Contender(name, partial(_measure, config)) for name, config in _CONFIGS.items()])


def report(run: Run) -> str:
    rows = [[title, *(number(run.median(name, figure)) for name in _CONFIGS)] for figure, title in _FIGURES.items()]
    return table(["Figure", *_CONFIGS], rows)
