"""Models on demand: the rows under "Failure and model lifecycle" that involve loading."""

import gc
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from manymodal.config.settings import ModelEntry, Settings
from manymodal.engines.time_sharing import TimeShare
from manymodal.families.registry import FAMILIES
from manymodal.loading.source import ModelSource
from manymodal.server import generation
from tests.protocol.test_failures import ENDLESS, slowed
from tests.support.http import content, data_events, error_of, serving_on_demand, user
from tests.support.outside import SMOL_TEXT_LARGER, downloaded
from tests.support.pictures import drawing, image_part
from tests.support.running import wait_until


@pytest.fixture
def abc(tiny_text):
    return [ModelEntry(model=str(tiny_text), name=name) for name in "abc"]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(12) as pool:
        yield pool


def states(api):
    return {model["id"]: model for model in api.http.get("/admin/models").json()["data"]}


def loaded(api):
    return "".join(name for name, model in states(api).items() if model["state"] == "loaded")


def admin(api, name, verb):
    return api.http.post(f"/admin/models/{name}/{verb}")


def running_slowly(api, name, pool, monkeypatch, **fields):
    admin(api, name, "load")
    steps = slowed(api.catalog.find(name).base.model.engine, monkeypatch)
    reply = pool.submit(api.post, model=name, **ENDLESS | fields)
    wait_until(lambda: steps)
    return reply


def footprint(entry):
    source = ModelSource(entry, Settings(device="cpu"))
    return source.plan(source.load_family()).footprint


def test_listing_counting_and_refusing_load_no_weights(abc, loads):
    with serving_on_demand(*abc) as api:
        card = api.http.get("/v1/models").json()["data"][1]
        assert (card["id"], card["max_model_len"], card["input_modalities"]) == ("b", 512, ["text"])
        assert api.http.post("/tokenize", json={"prompt": "Hi"}).json()["tokens"]
        assert error_of(api.post(messages=[user("7" * 600)], stream=True))["code"] == "context_length_exceeded"
    assert loads.names == []


def test_ten_requests_share_one_load_while_another_model_streams(abc, loads, pool):
    with serving_on_demand(*abc) as api:
        expected = content(api.chat(temperature=0))
        loads.gate.clear()
        replies = [pool.submit(api.chat, model="b", temperature=0) for _ in range(10)]
        wait_until(lambda: len(api.catalog.find("b").waiters) == 10)
        assert len(api.stream(ignore_eos=True)) > 2
        assert (api.http.get("/health").status_code, states(api)["b"]["state"]) == (200, "loading")
        loads.gate.set()
        assert [content(reply.result()) for reply in replies] == [expected] * 10
    assert loads.names == ["a", "b"]


def test_aliases_and_a_models_own_settings(tiny_text):
    sampling = {"temperature": 0, "max_tokens": 5}
    entry = ModelEntry(model=str(tiny_text), name="org/a", aliases=["gpt-4o"], sampling=sampling, engine="reference")
    with serving_on_demand(entry, engine="batched", max_model_len=99) as api:
        first, second = (api.chat(model=name, max_tokens=None, ignore_eos=True) for name in ("org/a", "gpt-4o"))
        assert (content(first), first["usage"]["completion_tokens"]) == (content(second), 5)
        assert content(api.chat(temperature=2, seed=1, max_tokens=5, ignore_eos=True)) != content(first)
        assert (second["model"], api.sdk.models.retrieve("gpt-4o").max_model_len) == ("gpt-4o", 99)
        assert states(api)["org/a"]["engine"] == "reference"
        assert admin(api, "org/a", "unload").json()["state"] == "unloaded"


@pytest.mark.parametrize("limit", ["max_loaded_models", "memory_budget"])
def test_the_least_recently_used_model_makes_way(abc, limit):
    for entry in abc:
        entry.kv_cache_memory_bytes = 1 << 20
    room_for_two = 2 if limit == "max_loaded_models" else int(2.9 * footprint(abc[0]).total)
    with serving_on_demand(*abc, **{limit: room_for_two}) as api:
        assert [(api.chat(model=name), loaded(api))[1] for name in "abacb"] == ["a", "ab", "ab", "ac", "bc"]


def test_an_idle_model_makes_way_before_a_busy_one(abc, pool, monkeypatch):
    with serving_on_demand(*abc, max_loaded_models=2) as api:
        reply = running_slowly(api, "a", pool, monkeypatch, max_tokens=30)
        api.chat(model="b")
        api.chat(model="c")
        assert (loaded(api), reply.result().status_code) == ("ac", 200)


def test_a_pinned_model_loads_at_once_and_outstays_eviction_and_idleness(abc):
    abc[0].pinned = True
    with serving_on_demand(*abc, max_loaded_models=2, idle_timeout=0.5) as api:
        assert loaded(api) == "a"
        api.chat(model="b")
        api.chat(model="c")
        wait_until(lambda: loaded(api) == "a")
        assert error_of(admin(api, "a", "unload"), 409)["code"] == "conflict"


def test_a_model_that_cannot_fit_is_refused_before_loading_with_the_numbers(abc, loads):
    need = footprint(abc[0])
    with serving_on_demand(abc[0], memory_budget=need.weights // 2) as api:
        response = api.post(stream=True)
        assert f"{need.weights / 1024:.1f} KiB of weights" in error_of(response, 507)["message"]
        assert f"budget is {need.weights // 2 / 1024:.1f} KiB" in response.text
        assert (response.headers["x-should-retry"], loads.names) == ("false", [])
    abc[0].pinned = True
    with serving_on_demand(*abc, memory_budget=need.weights * 2) as api:
        assert "beside the pinned a" in error_of(api.post(model="b"), 507)["message"]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_estimate_of_a_familys_cache_and_context_is_exact(miniature, model_type):
    source = ModelSource(ModelEntry(model=str(miniature(model_type))), Settings(device="cpu", max_num_seqs=1))
    family = source.load_family()
    engine = source.load(source.plan(family)).engine
    blocks = engine.scheduler.cache.pools[None].size
    engine.close()
    assert source.describe() == (blocks * 16, family.input_kinds, ("chat",))


def test_a_request_is_checked_again_if_loading_shrinks_the_context(abc):
    with serving_on_demand(abc[0], kv_cache_memory_bytes=64 * 2 * 48 * 4) as api:
        assert api.chat(**ENDLESS)["usage"]["total_tokens"] == 64


@pytest.mark.parametrize(("error", "status"), [(MemoryError("no room"), 507), (RuntimeError("no room"), 500)])
def test_a_failed_load_is_rolled_back_and_can_be_retried(abc, loads, error, status):
    loads.errors.append(error)
    with serving_on_demand(*abc, max_loaded_models=1) as api:
        assert "no room" in error_of(api.post(), status)["message"]
        assert (states(api)["a"]["state"], api.http.get("/health").status_code) == ("unloaded", 200)
        api.chat()
        assert states(api)["a"]["error"] is None


def test_a_folder_that_is_mended_or_replaced_is_read_afresh(tiny_text, tiny_vision, tmp_path):
    with serving_on_demand(ModelEntry(model=str(tmp_path), name="a")) as api:
        assert "config.json" in error_of(api.post(), 500)["message"]
        shutil.copytree(tiny_text, tmp_path, dirs_exist_ok=True)
        api.chat()
        admin(api, "a", "unload")
        shutil.copytree(tiny_vision, tmp_path, dirs_exist_ok=True)
        api.chat(messages=[user([image_part(drawing("red"))])])


def test_a_long_load_keeps_a_stream_alive_and_has_a_deadline(abc, loads, monkeypatch):
    monkeypatch.setattr(generation, "_QUIET_LOAD_SECONDS", 0.05)
    monkeypatch.setattr(generation, "PING_SECONDS", 0.05)
    loads.gate.clear()
    with serving_on_demand(*abc, load_timeout=1) as api:
        text = api.post(stream=True).text
        assert text.startswith(": ping")
        assert "still loading" in json.loads(data_events(text)[-1])["error"]["message"]
        loads.gate.set()
        api.chat()
    assert loads.names == ["a"]


@pytest.mark.parametrize("cause", ["unload", "eviction", "idleness"])
def test_a_running_request_finishes_before_its_model_goes(abc, pool, monkeypatch, cause):
    with serving_on_demand(*abc, max_loaded_models=1, idle_timeout=1 if cause == "idleness" else None) as api:
        reply = running_slowly(api, "a", pool, monkeypatch, max_tokens=15)
        decoder = weakref.ref(api.catalog.find("a").model.engine.runner.model)
        if cause != "idleness":
            assert (admin(api, "a", "unload") if cause == "unload" else api.post(model="b")).status_code == 200
        assert reply.result().json()["usage"]["completion_tokens"] == 15
        wait_until(lambda: states(api)["a"]["state"] == "unloaded")
    monkeypatch.undo()
    gc.collect()
    assert decoder() is None


def test_a_request_that_outlasts_an_unload_or_its_own_deadline_gets_an_error(abc, pool, monkeypatch):
    with serving_on_demand(*abc, drain_timeout=0.2, request_timeout=2) as api:
        reply = running_slowly(api, "a", pool, monkeypatch)
        assert admin(api, "a", "unload").json()["state"] == "unloaded"
        assert "was unloaded" in error_of(reply.result(), 503)["message"]
        assert error_of(running_slowly(api, "a", pool, monkeypatch).result(), 504)["code"] == "deadline_exceeded"
        wait_until(lambda: api.catalog.find("a").model.engine.load().cache_blocks_used == 0)


def test_steady_traffic_to_three_models_with_room_for_one_all_gets_through(abc, pool):
    served, enough = dict.fromkeys("abc", 0), threading.Event()

    def keep_asking(name):
        while not enough.is_set():
            api.chat(model=name)
            served[name] += 1

    with serving_on_demand(*abc, max_loaded_models=1) as api:
        clients = [pool.submit(keep_asking, name) for name in "aaaaaaaabc"]
        try:
            wait_until(lambda: min(served.values()) >= 3, 60)
        finally:
            enough.set()
        assert [client.result() for client in clients] == [None] * 10


def test_a_load_that_waits_too_long_for_room_times_out_and_frees_the_other(abc, pool, monkeypatch):
    with serving_on_demand(*abc, max_loaded_models=1, load_timeout=2, drain_timeout=0.1) as api:
        running_slowly(api, "a", pool, monkeypatch)
        response = api.post(model="b")
        assert "make way" in error_of(response, 503)["message"]
        assert "retry-after" in response.headers
        api.chat(max_tokens=1)
        admin(api, "a", "unload")


def test_when_a_worker_dies_its_requests_fail_health_shows_it_and_it_comes_back(abc, loads, pool, monkeypatch):
    def die(*arguments):
        raise SystemExit

    with serving_on_demand(*abc) as api:
        reply = running_slowly(api, "a", pool, monkeypatch)
        loads.gate.clear()
        monkeypatch.setattr(api.catalog.find("a").model.engine.runner, "run", die)
        assert "died" in error_of(reply.result(), 503)["message"]
        assert [api.http.get(route).status_code for route in ("/health", "/ready")] == [503, 503]
        loads.gate.set()
        wait_until(lambda: api.http.get("/health").status_code == 200)
        assert loaded(api) == "a"
        api.chat()


def test_turns_share_time_rather_than_steps(monkeypatch):
    turns, now, used = TimeShare(), [0.0], {1: 0, 10: 0}
    monkeypatch.setattr("manymodal.engines.time_sharing.time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def work(step):
        while now[0] < 1000:
            turns.take(step)
            wait_until(lambda: len(turns._used) == 2 or now[0])
            now[0] += step
            used[step] += step
        turns.leave(step)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, used))
    assert abs(used[1] - used[10]) <= 20


@pytest.mark.slow
def test_twenty_loads_and_unloads_leave_memory_where_it_was():
    resident = []
    with serving_on_demand(ModelEntry(model=str(downloaded(SMOL_TEXT_LARGER)), name="a")) as api:
        for _ in range(20):
            api.chat(max_tokens=2)
            loaded_size = psutil.Process().memory_info().rss
            admin(api, "a", "unload")
            resident.append(psutil.Process().memory_info().rss)
    print(f"Loaded {loaded_size >> 20} MiB; unloaded {resident[0] >> 20} MiB at first, {resident[-1] >> 20} at last")
    assert loaded_size - resident[-1] > 650 << 20
    assert max(resident) <= 1.1 * resident[0]
