"""Families at their real widths, against transformers' `generate` on the same random weights.

Both sides decode greedily to a fixed length. Random weights tend to loop, so speculation is off.
"""

import asyncio
import itertools
import math
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median

from bench import processes
from bench.client import Client
from bench.contenders import OURS, PYTORCH_DTYPE, manymodal, pytorch_bytes
from bench.costs import VALUE_BYTES
from bench.machine import read_gb_s
from bench.prompts import Json, clip, picture, text, user, words
from bench.results import Figures, Run
from bench.rounds import Contender, Recorder
from bench.server import Server, Workload
from bench.tables import JUDGED, Target, number, percent, table
from bench.wide_checkpoints import checkpoint, shapes_of
from bench.wide_configs import CONFIGS
from bench.workloads import vision

_PEER, _NARROW_PEER = "transformers", "transformers in bfloat16"
_USERS, _OUTPUT_TOKENS, _PROMPT_WORDS, _PICTURE, _CLIP_SECONDS = 16, 32, 8, (168, 112), 1
_SHARE_OF_BANDWIDTH, _READINGS = 0.8, 5
_PHOTO, _FOLLOW_UP_SHARE = (1280, 960), 0.03
_WITH_PICTURES = [family for family, config in CONFIGS.items() if "vision_config" in config]
_MEDIA = dict.fromkeys(_WITH_PICTURES, partial(picture, _PICTURE)) | {"qwen2-audio": partial(clip, _CLIP_SECONDS)}
RATES = {
    "decode_tok_s": ("one user, decoding", Target("at least", 1.5)),
    "one_tok_s": ("one user, with the prompt", Target("at least", 1.5)),
    "many_tok_s": ("sixteen users, with the prompts", Target("at least", 4)),
}


@dataclass(frozen=True)
class Timing:
    first_token_s: float
    total_s: float
    prompt_tokens: float


Generate = Callable[[Client, list[Json], int], Awaitable[Timing]]


async def through_our_server(client: Client, messages: list[Json], tokens: int) -> Timing:
    start = time.perf_counter()
    replies = await asyncio.gather(*(client.chat([one], tokens, temperature=0, ignore_eos=True) for one in messages))
    first = min(reply.first_token_s for reply in replies)
    return Timing(first, time.perf_counter() - start, fmean(reply.prompt_tokens for reply in replies))


async def _through_generate(client: Client, messages: list[Json], tokens: int) -> Timing:
    return Timing(**(await client.http.post("generate", json={"messages": messages, "tokens": tokens})).json())


def _message(family: str) -> Json:
    return user([_MEDIA[family](), text(words(_PROMPT_WORDS))] if family in _MEDIA else words(_PROMPT_WORDS))


async def workload(family: str, generate: Generate, client: Client) -> Figures:
    message = partial(_message, family)
    await generate(client, [message()], 2)  # to warm up
    one = await generate(client, [message()], _OUTPUT_TOKENS)
    many = await generate(client, [message() for _ in range(_USERS)], _OUTPUT_TOKENS)
    return {
        "one_tok_s": _OUTPUT_TOKENS / one.total_s,
        "decode_tok_s": (_OUTPUT_TOKENS - 1) / (one.total_s - one.first_token_s),
        "many_tok_s": _USERS * _OUTPUT_TOKENS / many.total_s,
        "prompt_tokens": one.prompt_tokens,
    }


def active_bytes(config: Json) -> float:
    """The weights that one decode step reads: the layers with only the chosen experts, and the output layer."""
    chosen = config.get("num_experts_per_tok", 1) / (
        config.get("n_routed_experts") or config.get("num_local_experts", 1)
    )
    head = "embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    shapes = {name: shape for name, shape in shapes_of(config).items() if "model.layers." in name or head in name}
    return VALUE_BYTES * sum(
        math.prod(shape) * (chosen if ".experts." in name else 1) for name, shape in shapes.items()
    )


async def _share_of_bandwidth(family: str, client: Client) -> Figures:
    """A shared host's bandwidth moves within seconds, so each reply is held to the better of the probes around it."""
    probes, rates = [read_gb_s()], []
    for _ in range(_READINGS):
        one = await through_our_server(client, [_message(family)], _OUTPUT_TOKENS)
        rates.append((_OUTPUT_TOKENS - 1) / (one.total_s - one.first_token_s) * active_bytes(CONFIGS[family]) / 1e9)
        probes.append(read_gb_s())
    limits = list(map(max, itertools.pairwise(probes)))
    shares = [rate / limit for rate, limit in zip(rates, limits, strict=True)]
    return {"read_gb_s": median(rates), "limit_gb_s": median(limits), "share": median(shares)}


async def _decode_only(client: Client) -> Figures:
    """With the shortest of prompts, since emulated bfloat16 reads one slowly."""
    tokens = _OUTPUT_TOKENS // 2
    await _through_generate(client, [user(words(1))], 2)  # to warm up
    one = await _through_generate(client, [user(words(1))], tokens)
    return {"decode_tok_s": (tokens - 1) / (one.total_s - one.first_token_s)}


def _line_up(family: str) -> Iterator[Contender]:
    model = checkpoint(family)

    def serving(name: str, server: Server, *workloads: Workload) -> Contender:
        return server.contender(f"{name}, {family}", *workloads, warm=False)

    def generate_in(dtype: str) -> Server:
        command = [sys.executable, "-m", "bench.generate_server", str(model), dtype]
        return Server(command, model, pytorch_bytes(model, dtype))

    ours: list[Workload] = [partial(workload, family, through_our_server), partial(_share_of_bandwidth, family)]
    if family in _WITH_PICTURES:
        ours.append(partial(vision, size=_PHOTO))
    yield serving(OURS, manymodal(model, "--no-speculation"), *ours)
    if PYTORCH_DTYPE != "bfloat16":  # one user's decoding is bound by memory, where even emulated bfloat16 can win
        yield serving(_NARROW_PEER, generate_in("bfloat16"), _decode_only)
    yield serving(_PEER, generate_in(PYTORCH_DTYPE), partial(workload, family, _through_generate))


def measure(recorder: Recorder) -> None:
    families = recorder.choices.families
    recorder.run.facts["pytorch_dtype"] = PYTORCH_DTYPE
    recorder.run.facts["active_bytes"] = {family: active_bytes(CONFIGS[family]) for family in families}
    for family in families:
        recorder.alternate(list(_line_up(family)))
        processes.stop_all()


def _best_of_peer(run: Run, family: str, figure: str) -> tuple[float, str]:
    """Its rate, and the type that gave it."""
    usual, narrow = (run.median(f"{name}, {family}", figure) for name in (_PEER, _NARROW_PEER))
    return (narrow, "bfloat16") if narrow > usual else (usual, run.facts["pytorch_dtype"])


def report(run: Run) -> str:
    speeds, reading, follow_ups = [], [], []
    for family, active in run.facts["active_bytes"].items():
        ours, theirs = (partial(run.median, f"{name}, {family}") for name in (OURS, _PEER))
        for figure, (title, target) in RATES.items():
            best, dtype = _best_of_peer(run, family, figure)
            judged = target.cells(ours(figure) / best)
            speeds.append([family, title, number(ours(figure)), number(best), dtype, *judged])
        met = Target("at least", _SHARE_OF_BANDWIDTH).cells(ours("share"))[-1]
        prompts = " and ".join(f"{side('prompt_tokens'):.0f}" for side in (ours, theirs))
        sizes = map(number, (active / 1e9, ours("read_gb_s"), ours("limit_gb_s")))
        reading.append([family, *sizes, percent(ours("share")), f"at least {_SHARE_OF_BANDWIDTH:.0%}", met, prompts])
        if family in _WITH_PICTURES:
            first, second = ours("vision_first_token_ms"), ours("vision_follow_up_ms")
            met = Target("under", _FOLLOW_UP_SHARE).cells(second / first)[-1]
            follow_ups.append([family, number(first), number(second), f"{second / first:.1%}", "under 3%", met])
    waits = [f"A {_PHOTO[0]} x {_PHOTO[1]} picture", "First token, ms", "A follow-up's", "Share", "Target", "Met"]
    headings = ["Active weights, GB", "Read, GB/s", "Limit, GB/s", "Share", "Target", "Met", "Both prompts, tokens"]
    return "\n\n".join(
        [
            table(["Family", "Tokens a second", OURS, _PEER, "Its type", *JUDGED], speeds),
            table(["One user's decoding", *headings], reading),
            *([table(waits, follow_ups)] if follow_ups else []),
            f"Every reply is {_OUTPUT_TOKENS} tokens. A request carries a {_PICTURE[0]} x {_PICTURE[1]} picture or a "
            f"{_CLIP_SECONDS} s clip where the family takes one.",
        ]
    )
