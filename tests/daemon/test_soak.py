"""64 clients, four models with room for two, and everything going wrong, in 2 GB. SOAK_SECONDS makes it longer."""

import asyncio
import contextlib
import json
import os
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from manymodal.server.connections import raise_file_limit
from tests.daemon.costly_inputs import CostlyInputs
from tests.daemon.faulty_server import RAISING_SEEDS, faulty_server
from tests.support.http import CHAT, content, data_events, deltas, user
from tests.support.pictures import drawing, image_part
from tests.support.running import wait_until

SECONDS = float(os.environ.get("SOAK_SECONDS", 4))
CLIENTS = 64
LONGEST_WAIT = 90
PROBE_TIMEOUT = 10  # as in the images' health check
COSTLY_PAUSES = (10, 30)
MEMORY_BYTES = 2 * 10**9  # resident, as a container counts it
UNTOUCHED_BYTES = 1 << 30  # which ulimit counts too: the rest of each model's slab, and threads' stacks
MODELS = {"text": "llama", "experts": "qwen3_moe", "vision": "qwen2_vl", "audio": "qwen2_audio"}
# The cache is small enough for preemption.
FLAGS = "--max-loaded-models 2 --kv-cache-memory-bytes 512KiB --drain-timeout 80 --response-store-bytes 16MiB"


def questions():
    texts = [[user("the river " * size + "?")] for size in (1, 7, 30, 60)]
    pictures = [[user([image_part(drawing(colour, size=(112, 84))), "What?"])] for colour in ("red", "blue")]
    asked = [(name, messages) for name in ("text", "experts", "vision") for messages in texts]
    asked += [("vision", messages) for messages in pictures]
    return [{"model": name, "messages": m, "max_tokens": 24, "seed": 1, "ignore_eos": True} for name, m in asked]


class Client:
    def __init__(self, http, seed, cases):
        self.http, self.draws, self.cases = http, random.Random(seed), cases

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
            body | {"seed": self.draws.choice(list(RAISING_SEEDS)), "max_tokens": self.draws.randint(3, 5)}
        )
        assert "injected" in outcome["message"]
        return "injected fault"

    async def bad_request(self, body, _):
        broken = [{"n": 0}, {"messages": [user("7" * 9999)]}, {"guided_regex": "("}, {"logit_bias": {"9999": 1}}]
        assert (await self.ask(body | self.draws.choice(broken)))["type"] == "invalid_request_error"
        return "refusal"

    async def leave(self, body, _):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ask(body | {"max_tokens": 200}), self.draws.uniform(0.05, 1.5))
        return "disconnect"

    async def stall(self, body, _):
        sent = json.dumps(body | {"stream": True, "n": 2, "logprobs": True, "top_logprobs": 20})
        _, writer = await asyncio.open_connection(self.http.base_url.host, self.http.base_url.port)
        with contextlib.closing(writer):
            writer.transport.pause_reading()
            writer.write(f"POST {CHAT} HTTP/1.1\r\nContent-Length: {len(sent)}\r\n\r\n{sent}".encode())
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


async def repeat(action, until):
    draws, rounds = random.Random(action.__name__), 0
    while time.monotonic() + (pause := draws.uniform(*COSTLY_PAUSES)) < until:
        await asyncio.sleep(pause)
        await asyncio.wait_for(action(), LONGEST_WAIT)
        rounds += 1
    return Counter({action.__name__: rounds})


async def storm(url, server):
    """Each costly input comes once before memory is watched, and then again and again among the clients."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)  # at the cap, idle ones are closed
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, limits=limits, verify=False) as http:
        costly, resident, probes = CostlyInputs(http, is_thorough=SECONDS > 60), [], []

        async def watched(*work):
            together = asyncio.gather(*work)
            while not (await asyncio.wait([together], timeout=min(SECONDS / 40, 1)))[0]:
                health = await http.get("/health", timeout=PROBE_TIMEOUT)
                assert health.status_code == 200
                probes.append(health.elapsed.total_seconds())
                resident.append(server.memory_info().rss >> 20)
            return together.result()

        cases = [(body, content(await costly.post(CHAT, [200], **body))) for body in questions()]
        await watched(*(asyncio.wait_for(action(), LONGEST_WAIT) for action in costly.actions))
        resident.clear()
        until = time.monotonic() + SECONDS
        clients = [Client(http, seed, cases).run(until) for seed in range(CLIENTS)]
        outcomes = await watched(*clients, *(repeat(action, until) for action in costly.actions))
        return sum(outcomes, Counter()), resident, max(probes)


def total(url, *names):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False, verify=False).text)
    values = [s.value for family in families for s in family.samples if s.name.removeprefix("manymodal_") in names]
    assert values
    return sum(values)


@pytest.mark.timeout(SECONDS + 400)
@pytest.mark.slow
def test_every_request_ends_rightly_and_nothing_leaks(miniature, tmp_path):
    raise_file_limit()
    models = [f"{name}={miniature(kind)}" for name, kind in MODELS.items()]
    flags = [*FLAGS.split(), "--allow-private-media", "--exit-on-stall"]
    caps = f"ulimit -n 1024 && ulimit -d {(MEMORY_BYTES + UNTOUCHED_BYTES) >> 10}"
    with faulty_server(log := tmp_path / "log", *models, *flags, first=caps, failing_loads=0.1) as (process, port):
        outcomes, resident, slowest = asyncio.run(storm(url := f"http://127.0.0.1:{port}", psutil.Process(process.pid)))
        wait_until(lambda: not total(url, "requests_in_flight", "requests_waiting_for_model", "kv_cache_blocks_used"))
        for name in MODELS:  # which would wait out the drain for a request that had kept its hold
            httpx.post(
                f"{url}/admin/models/{name}/unload", timeout=60, trust_env=False, verify=False
            ).raise_for_status()
        assert httpx.get(f"{url}/ready", trust_env=False, verify=False).status_code == 200
        loads = total(url, "model_loads_total")
        peak = int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10
        process.send_signal(signal.SIGHUP)
        assert process.wait(LONGEST_WAIT) == 0
    quarter = len(resident) // 4
    # What stays between the peaks, which come with whichever input is being worked on.
    early, late = min(resident[quarter : 2 * quarter]), min(resident[-quarter:])
    print(f"{dict(outcomes)}; {loads:g} loads; /health took {slowest:.2f} s at most")
    print("Resident MiB, least in each tenth:", *(min(part) for part in numpy.array_split(resident, 10) if part.size))
    print(f"Resident MiB: {early} in the second quarter, {late} in the last, and {peak >> 20} at most")
    assert outcomes.keys() >= {"right answer", "injected fault", "refusal", "disconnect", "stalled reader", "unload"}
    assert "failed unexpectedly" not in log.read_text()
    assert peak <= MEMORY_BYTES
    assert late <= 1.05 * early
