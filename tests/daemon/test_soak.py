"""64 clients, three models with room for two, and everything going wrong. SOAK_SECONDS makes it longer."""

import asyncio
import contextlib
import json
import logging
import os
import random
import statistics
import time
from collections import Counter

import httpx
import psutil
import pytest

from manymodal.config.settings import ModelEntry
from manymodal.engines.batched.runner import Runner
from manymodal.loading import hardware
from manymodal.loading.chat import ChatLoader
from tests.support.http import CHAT, content, data_events, deltas, serving_on_demand, user
from tests.support.pictures import drawing, image_part
from tests.support.running import wait_until

SECONDS = float(os.environ.get("SOAK_SECONDS", 20))
CLIENTS = 64
LONGEST_WAIT = 90
# A request with one of these seeds makes every step that it is in raise.
FAULTS = {13: RuntimeError, 14: MemoryError}


def questions():
    texts = [[user("the river " * size + "?")] for size in (1, 7, 30, 60)]
    pictures = [[user([image_part(drawing(colour)), "What?"])] for colour in ("red", "blue")]
    asked = [(name, messages) for name in ("text", "experts", "vision") for messages in texts]
    asked += [("vision", messages) for messages in pictures]
    return [{"model": name, "messages": m, "max_tokens": 24, "seed": 1, "ignore_eos": True} for name, m in asked]


def inject_faults(monkeypatch):
    run, batched, draws = Runner.run, ChatLoader._batched, random.Random(0)

    def faulty_run(runner, chunks, samplers):
        for chunk in chunks:
            sampler = samplers[chunk.sequence]
            if sampler.sampling.seed in FAULTS and sampler.generated == sampler.sampling.max_tokens % 3:
                raise FAULTS[sampler.sampling.seed]("injected")
        return run(runner, chunks, samplers)

    def faulty_load(source, *arguments):
        if draws.random() < 0.1:
            raise MemoryError("injected")
        return batched(source, *arguments)

    monkeypatch.setattr(Runner, "run", faulty_run)
    monkeypatch.setattr(ChatLoader, "_batched", faulty_load)


class Client:
    def __init__(self, api, http, seed, cases):
        self.api, self.http, self.draws, self.cases = api, http, random.Random(seed), cases

    async def ask(self, body):
        """The text, or the error."""
        stream = self.draws.random() < 0.5
        response = await self.http.post(CHAT, json=body | {"stream": stream})
        if not response.is_success:
            return response.json()["error"]
        if not stream:
            return content(response.json())
        *chunks, last = data_events(response.text)
        return "".join(deltas(map(json.loads, chunks))) if last == "[DONE]" else json.loads(last)["error"]

    async def answer(self, body, expected):
        outcome = await self.ask(body)
        assert outcome == expected or (outcome["code"], "injected" in outcome["message"]) == (
            "insufficient_memory",
            True,
        )
        return "right answer" if outcome == expected else "failed load"

    async def fault(self, body, _):
        outcome = await self.ask(
            body | {"seed": self.draws.choice(list(FAULTS)), "max_tokens": self.draws.randint(3, 5)}
        )
        assert "injected" in outcome["message"]
        return "injected fault"

    async def bad_request(self, body, _):
        broken = [{"n": 0}, {"messages": [user("7" * 999)]}, {"guided_regex": "("}, {"logit_bias": {"9999": 1}}]
        assert (await self.ask(body | self.draws.choice(broken)))["type"] == "invalid_request_error"
        return "refusal"

    async def leave(self, body, _):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ask(body | {"max_tokens": 200}), self.draws.uniform(0.05, 1.5))
        return "disconnect"

    async def stall(self, body, _):
        with self.api.open_socket(**body, stream=True, n=2, logprobs=True, top_logprobs=20):
            await asyncio.sleep(self.draws.uniform(0.5, 3))
        return "stalled reader"

    async def unload(self, body, _):
        assert (await self.http.post(f"/admin/models/{body['model']}/unload")).status_code == 200
        return "unload"

    async def run(self, until):
        actions = {self.answer: 24, self.fault: 4, self.bad_request: 3, self.leave: 4, self.stall: 2, self.unload: 1}
        outcomes = Counter()
        while time.monotonic() < until:
            (action,) = self.draws.choices(list(actions), list(actions.values()))
            outcomes[await asyncio.wait_for(action(*self.draws.choice(self.cases)), LONGEST_WAIT)] += 1
        return outcomes


async def storm(api, cases):
    resident, until = [], time.monotonic() + SECONDS
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=api.url, timeout=None, trust_env=False, limits=limits) as http:
        clients = asyncio.gather(*(Client(api, http, seed, cases).run(until) for seed in range(CLIENTS)))
        while not (await asyncio.wait([clients], timeout=SECONDS / 40))[0]:
            resident.append(psutil.Process().memory_info().rss >> 20)
        return sum(clients.result(), Counter()), resident


@pytest.mark.timeout(SECONDS + 300)
@pytest.mark.slow
def test_every_request_ends_rightly_and_nothing_leaks(miniature, monkeypatch, caplog):
    caplog.set_level(logging.CRITICAL, "manymodal")  # pytest would keep every traceback, and the weights in it
    kinds = {"text": "llama", "experts": "qwen3_moe", "vision": "idefics3"}
    entries = [ModelEntry(model=str(miniature(kind)), name=name) for name, kind in kinds.items()]
    # The cache is small enough for preemption.
    with serving_on_demand(*entries, max_loaded_models=2, kv_cache_memory_bytes="512KiB", drain_timeout=80) as api:
        cases = [(body, content(api.chat(**body))) for body in questions()]
        inject_faults(monkeypatch)
        hardware.release_memory()
        outcomes, resident = asyncio.run(storm(api, cases))

        wait_until(lambda: api.in_flight == 0 and all(hosted.state in ("loaded", "unloaded") for hosted in api.catalog))
        for hosted in api.catalog:
            assert (hosted.users, hosted.waiters) == (0, {})
            wait_until(lambda hosted=hosted: not hosted.model or hosted.model.engine.load().cache_blocks_used == 0)
        assert api.http.get("/ready").status_code == 200
        loads = sum(hosted.loads["ok"] for hosted in api.catalog)
    quarter = len(resident) // 4
    early, late = statistics.median(resident[quarter : 2 * quarter]), statistics.median(resident[-quarter:])
    print(f"{dict(outcomes)}; {loads} loads; resident MiB in the second quarter {early}, in the last {late}")
    assert outcomes.keys() >= {"right answer", "injected fault", "refusal", "disconnect", "stalled reader", "unload"}
    assert late <= 1.05 * early
