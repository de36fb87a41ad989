"""Adapters behind the routes: who gets which, and how they come and go within the budget."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from manymodal.config.settings import ModelEntry, Settings
from manymodal.loading.source import ModelSource
from manymodal.serving.moves import Moves
from tests.daemon.test_lifecycle import admin, footprint, states
from tests.support.http import CHAT, error_of, serving_on_demand, user

PROMPT = [5, 9, 21, 40, 77, 13]
CACHE = 1 << 20


def scores(api, name):
    reply = api.complete(model=name, prompt=PROMPT, max_tokens=1, echo=True, logprobs=0, temperature=0)
    assert reply["model"] == name
    return reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(PROMPT)]


def expected(model):
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    return pytest.approx([logits[place, token].item() for place, token in enumerate(PROMPT[1:])], abs=1e-3)


def entry(base, adapters, name="a", **keys):
    paths = {adapter_name: str(adapter.folder) for adapter_name, adapter in adapters.items()}
    return ModelEntry(model=str(base), name=name, adapters=paths, dtype="float32", **keys)


def size_of(base, adapter):
    return ModelSource(entry(base, {}), Settings()).read_adapter("any", str(adapter.folder)).size


def in_memory(api):
    return {name for name, state in states(api).items() if state["state"] == "loaded"}


def test_a_requests_model_picks_the_adapter_on_every_route(tiny_text, loras, caplog):
    caplog.set_level("INFO", "manymodal")
    with serving_on_demand(entry(tiny_text, loras)) as api:
        cards = api.http.get("/v1/models").json()["data"]
        assert [(card["id"], card["parent"], card["max_model_len"]) for card in cards] == [
            ("a", None, 512),
            *((name, "a", 512) for name in loras),
        ]
        assert scores(api, "sql") == expected(loras["sql"].model)
        assert in_memory(api) == {"a", "sql"}
        assert scores(api, "a") != expected(loras["sql"].model)

        def texts(name):
            fields = {"model": name, "temperature": 0}
            chat = api.chat(**fields)
            message = api.post("/v1/messages", messages=[user("Hello")], prompt=None, **fields).json()
            response = api.sdk.responses.create(input="Hello", max_output_tokens=8, **fields)
            assert (chat["model"], message["model"], response.model) == (name, name, name)
            return {chat["choices"][0]["message"]["content"], message["content"][0]["text"], response.output_text}

        assert len(said := texts("poet")) == 1 and said != texts("a")
        assert api.http.post("/tokenize", json={"model": "poet", "prompt": "Hi"}).json()["tokens"]
        assert api.http.post(CHAT, json={"messages": [user("Hi")], "max_tokens": 1}).json()["model"] == "a"
        assert "'poet' is a chat model" in error_of(api.post("/v1/embeddings", model="poet", input="x"))["message"]

        assert admin(api, "a", "unload").is_success and in_memory(api) == set()
        assert scores(api, "sql") == expected(loras["sql"].model)
        assert admin(api, "sql", "unload").is_success and in_memory(api) == {"a"}
        metrics = api.http.get("/metrics").text
    assert 'completion_tokens_total{model="sql"} 2.0' in metrics
    assert 'model_loads_total{model="sql",outcome="ok"} 2.0' in metrics
    assert "model=poet" in caplog.text


def test_even_two_names_for_one_adapter_share_no_prefix(tiny_text, loras):
    with serving_on_demand(entry(tiny_text, dict.fromkeys("xy", loras["sql"]))) as api:
        usages = [api.complete(model=name, prompt=PROMPT * 9, max_tokens=1)["usage"] for name in "axyx"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, False, False, True]


def test_an_adapter_that_cannot_run_is_never_answered_by_its_base(tiny_text, loras, tmp_path):
    (tmp_path / "cut").mkdir()
    shutil.copy(loras["sql"].folder / "adapter_config.json", tmp_path / "cut")
    broken = ModelEntry(model=str(tiny_text), name="b", adapters={"cut": str(tmp_path / "cut")}, preload=True)
    with serving_on_demand(entry(tiny_text, loras, engine="reference"), broken) as api:
        assert "needs the batched engine" in error_of(api.post(model="sql"), 500)["message"]
        assert "the adapter cut" in error_of(api.post(model="cut", stream=True), 500)["message"]
        assert in_memory(api) == {"b"} and states(api)["cut"]["error"]


def test_a_crowd_takes_turns_within_a_budget_for_one_base_and_one_adapter(tiny_text, loras, monkeypatch):
    others = {"other": loras["poet"]}
    entries = [entry(tiny_text, *named, kv_cache_memory_bytes=CACHE) for named in ((loras, "a"), (others, "b"))]
    budget = footprint(entries[0]).total + size_of(tiny_text, loras["sql"]) * 3 // 2
    used, load = [], Moves.load

    def watched(moves, hosted):
        load(moves, hosted)
        used.append(sum(held.memory for held in moves._active))

    monkeypatch.setattr(Moves, "load", watched)
    wanted = {name: expected(adapter.model) for name, adapter in (loras | others).items()}
    names = random.Random(0).choices(list(wanted), k=18)
    with serving_on_demand(*entries, memory_budget=budget) as api, ThreadPoolExecutor(9) as pool:
        assert list(pool.map(lambda name: scores(api, name), names)) == [wanted[name] for name in names]
        assert len(in_memory(api)) == 2
    assert budget - size_of(tiny_text, loras["sql"]) < max(used) <= budget


def test_a_cache_that_fills_the_budget_gives_way_and_a_fixed_one_is_explained(tiny_text, loras):
    weights, size = footprint(entry(tiny_text, {})).weights, size_of(tiny_text, loras["sql"])
    budget = weights + 6 * size
    with serving_on_demand(entry(tiny_text, loras, max_num_seqs=1024), memory_budget=budget) as api:
        api.chat()
        assert scores(api, "sql") == expected(loras["sql"].model)
        assert sum(state["weights_bytes"] + state["kv_cache_bytes"] for state in states(api).values()) <= budget
    with serving_on_demand(entry(tiny_text, loras, kv_cache_memory_bytes=6 * size), memory_budget=budget) as api:
        assert "does not fit beside its base a" in error_of(api.post(model="sql"), 507)["message"]
        assert api.chat()
