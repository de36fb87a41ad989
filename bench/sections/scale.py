"""How cost grows with users and with context. Speculation is off, so that the machine's limits apply."""

import asyncio
import time
from functools import partial
from statistics import median

from bench.client import Client
from bench.contenders import OURS, download, manymodal
from bench.costs import DecoderCost, read_config
from bench.machine import MACHINE, ceilings
from bench.prompts import ASK, user, words
from bench.results import Figures, Run
from bench.rounds import Recorder
from bench.tables import number, percent, table

_USERS = (1, 4, 16, 64)
_CONTEXTS = (200, 2000, 8000)
_OUTPUT_TOKENS = 48
_TEMPLATE_TOKENS = 46  # roughly, with the request for a story; the table gives the true lengths


async def _together(users: int, client: Client) -> Figures:
    requests = [client.chat([user(words(16) + ASK)], _OUTPUT_TOKENS, ignore_eos=True) for _ in range(users)]
    start = time.perf_counter()
    replies = await asyncio.gather(*requests)
    return {
        f"users_{users}_tok_s": users * _OUTPUT_TOKENS / (time.perf_counter() - start),
        f"users_{users}_each_tok_s": median((_OUTPUT_TOKENS - 1) / reply.decode_s for reply in replies),
        f"users_{users}_first_token_s": median(reply.first_token_s for reply in replies),
        f"users_{users}_prompt_tokens": median(reply.prompt_tokens for reply in replies),
        f"users_{users}_cached_tokens": median(reply.cached_tokens for reply in replies),
    }


async def _long_prompt(tokens: int, client: Client) -> Figures:
    filler = client.tokenizer.decode(client.tokenizer.encode(words(tokens)).ids[: tokens - _TEMPLATE_TOKENS])
    reply = await client.chat([user(filler + ASK)], _OUTPUT_TOKENS, ignore_eos=True)
    return {
        f"context_{tokens}_tok_s": (_OUTPUT_TOKENS - 1) / reply.decode_s,
        f"context_{tokens}_first_token_s": reply.first_token_s,
        f"context_{tokens}_prompt_tokens": reply.prompt_tokens,
        f"context_{tokens}_cached_tokens": reply.cached_tokens,
    }


def measure(recorder: Recorder) -> None:
    model = download(recorder.choices.text_model)
    recorder.run.facts["config"] = read_config(model)
    workloads = [partial(_together, users) for users in _USERS] + [partial(_long_prompt, size) for size in _CONTEXTS]
    recorder.alternate([MACHINE, manymodal(model, "--no-speculation").contender(OURS, *workloads), MACHINE])


def report(run: Run) -> str:
    machine, cost = ceilings(run), DecoderCost.of(run.facts["config"])

    def figures(prefix: str) -> list[float]:
        names = ("prompt_tokens", "cached_tokens", "first_token_s", "tok_s")
        return [run.median(OURS, f"{prefix}_{name}") for name in names]

    by_users, by_context = [], []
    for users in _USERS:
        prompt, cached, first, rate = figures(f"users_{users}")
        share = rate / cost.throughput(machine, users, prompt, cached, _OUTPUT_TOKENS)
        each = run.median(OURS, f"users_{users}_each_tok_s")
        by_users.append([str(users), number(rate), percent(share), number(each), number(first)])
    for size in _CONTEXTS:
        prompt, cached, first, rate = figures(f"context_{size}")
        reading = [number(first), percent(cost.first_token_s(machine, prompt, cached) / first)]
        decoding = [number(rate), percent(rate / cost.decode_rate(machine, prompt, _OUTPUT_TOKENS))]
        by_context.append([number(prompt), *reading, *decoding])
    share_heading = "Share of the limit"
    tables = [
        table(["Users", "Tokens a second in all", share_heading, "Each one's decode rate", "First token, s"], by_users),
        table(["Prompt tokens", "First token, s", share_heading, "Decode, tokens a second", share_heading], by_context),
    ]
    return "\n\n".join([*tables, f"Every reply is {_OUTPUT_TOKENS} tokens, with speculation off."])
