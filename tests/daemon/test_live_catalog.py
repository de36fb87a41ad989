"""A catalog that changes while it serves: by route, by command and from its config file."""

import json
import os
import pty
import re
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from typer.testing import CliRunner

from manymodal.cli.main import app
from manymodal.config.configure import load_settings
from manymodal.config.settings import ModelEntry
from manymodal.loading.source import ModelSource
from manymodal.server.reloading import Reloading
from manymodal.serving import editor
from manymodal.serving.catalog import Catalog
from tests.daemon.test_lifecycle import footprint, running_slowly, states
from tests.daemon.test_serving_adapters import CACHE, entry, expected, in_memory, scores
from tests.support.http import error_of, serving_catalog, serving_on_demand
from tests.support.local_hub import local_hub
from tests.support.running import wait_until

ADMIN = {"authorization": "Bearer boss"}


@contextmanager
def administered(*entries, **settings):
    with serving_on_demand(*entries, admin_key="boss", **settings) as api:
        api.http.headers.update(ADMIN)
        yield api


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def names(api):
    return [card["id"] for card in api.http.get("/v1/models").json()["data"]]


def command(api, *words):
    return CliRunner().invoke(app, [*map(str, words), "--url", api.url], env={"MANYMODAL_ADMIN_KEY": "boss"})


@pytest.mark.parametrize(("admin_key", "status"), [(None, 403), ("boss", 401)])
def test_only_an_admin_key_opens_the_routes(tiny_text, admin_key, status):
    routes = [("POST", f"/admin/{end}") for end in ("models", "adapters", "reload")]
    routes += [("POST", f"/v1/{verb}_lora_adapter") for verb in ("load", "unload")]
    routes += [(method, f"/admin/{kind}/a") for method in ("PUT", "DELETE") for kind in ("models", "adapters")]
    with serving_on_demand(entry(tiny_text, {}), api_key="user", admin_key=admin_key) as api:
        api.http.headers["authorization"] = "Bearer user"
        for method, route in [*routes, ("PATCH", "/admin/models/a")]:
            reply = api.http.request(method, route, json={"model": str(tiny_text), "lora_name": "x"})
            assert "admin key" in error_of(reply, status)["message"]
        assert names(api) == ["a"]


def test_the_commands_add_change_and_remove(tiny_text, loras, loads, monkeypatch):
    monkeypatch.chdir(tiny_text.parent)
    typed = f"./{tiny_text.name}"
    with administered(entry(tiny_text, {}, preload=True)) as api:
        added = command(api, "add", typed, "max-model-len=99", "sampling.max_tokens=3", "aliases=b,c")
        assert added.stdout == f"{typed} is served, and loads at its first request.\n"
        assert api.chat(model="b", max_tokens=None, ignore_eos=True)["usage"]["completion_tokens"] == 3
        assert "is taken" in command(api, "add", f"c={typed}").stderr
        assert "not a model's own name" in command(api, "remove", "b").stderr

        assert command(api, "change", typed, "aliases=d", "pinned=true").exit_code == 0
        assert (api.chat(model="d")["model"], api.post(model="b").status_code) == ("d", 404)
        assert loads.names == ["a", typed, typed]  # its trial, and its first request
        assert command(api, "change", typed, "max_model_len=").stdout.endswith("is loaded.\n")
        assert api.sdk.models.retrieve("d").max_model_len == 512

        for folder, more in (("sql", ()), ("poet", ("--replace",))):
            assert command(api, "add", f"x={loras[folder].folder}", "--adapter-of", "a", *more).exit_code == 0
            assert scores(api, "x") == expected(loras[folder].model)
        assert re.search(r"^x +adapter of a .* loaded", command(api, "models").stdout, re.MULTILINE)
        assert loads.names == ["a", typed, typed, typed]

        assert [command(api, "remove", name).exit_code for name in (typed, "a", "x")] == [0, 0, 1]
        assert names(api) == [] and error_of(api.http.post("/tokenize", json={"prompt": "x"}), 404)
        wait_until(lambda: not api.catalog.residency.active)
        assert "without --config" in command(api, "reload").stderr


def test_vllms_routes_load_replace_and_unload_an_adapter(tiny_text, loras, pool, monkeypatch):
    with administered(entry(tiny_text, {})) as api:

        def load(folder, **fields):
            body = {"lora_name": "x", "lora_path": str(loras[folder].folder), **fields}
            return api.http.post("/v1/load_lora_adapter", json=body)

        assert load("sql").text == "Success: LoRA adapter 'x' added successfully."
        assert "already been loaded" in error_of(load("poet"))["message"]
        fields = {"max_tokens": 20, "temperature": 0, "n": 1, "ignore_eos": True}
        whole = api.chat(model="x", **fields)["choices"]
        running = running_slowly(api, "x", pool, monkeypatch, **fields)
        assert load("poet", load_inplace=True).is_success
        assert scores(api, "x") == expected(loras["poet"].model)
        assert api.http.post("/v1/unload_lora_adapter", json={"lora_name": "x"}).is_success
        assert running.result().json()["choices"] == whole
        assert api.post(model="x").status_code == 404
        assert api.http.post("/v1/unload_lora_adapter", json={"lora_name": "a"}).status_code == 404
        wait_until(lambda: [held.name for held in api.catalog.residency.active] == ["a"])


def test_replacing_a_model_reads_its_changed_files_and_its_adapters_again(tiny_text, loras, loads, tmp_path):
    tuned, beside = (shutil.copytree(loras["sql"].folder, tmp_path / name) for name in ("tuned", "beside"))
    entries = {"a": {"model": str(tuned)}, "b": {"model": str(tiny_text), "adapters": {"x": str(beside)}}}
    with administered(
        *(ModelEntry(name=n, preload=True, **keys) for n, keys in entries.items()), dtype="float32"
    ) as api:
        for folder in (tuned, beside):
            shutil.copytree(loras["poet"].folder, folder, dirs_exist_ok=True)
        for name in "abab":
            assert api.http.put(f"/admin/models/{name}", json=entries[name]).is_success
        assert [scores(api, name) for name in "ax"] == [expected(loras["poet"].model)] * 2
        assert loads.names == ["a", "b", "a"]


def test_a_bad_entry_changes_nothing_and_is_explained(tiny_text, loras, loads, tmp_path):
    def copy(source, name, file, edit):
        shutil.copytree(source, folder := tmp_path / name)
        (folder / file).write_bytes(edit((folder / file).read_bytes()))
        return str(folder)

    def changed(**keys):
        return lambda raw: json.dumps(json.loads(raw) | keys).encode()

    text, sql = str(tiny_text), loras["sql"].folder
    weights, shard = "adapter_model.safetensors", min(tiny_text.glob("*.safetensors")).name
    stranger = copy(sql, "stranger", weights, lambda raw: raw.replace(b"layers.1.", b"layers.9."))
    cases = [
        ({"model": text, "max_len": 9}, 400, "Did you mean 'max_model_len'"),
        ({"model": text, "dtype": "int3"}, 400, "dtype: "),
        ({}, 400, "model: This is required"),
        ({"model": str(tmp_path / "absent")}, 400, "no such folder"),
        ({"model": "~no-such-user/model"}, 400, "no such folder"),
        ({"model": text, "aliases": ["two\nlines"]}, 400, "control character"),
        ({"model": "org/absent"}, 400, "offline mode is on"),
        ({"model": copy(text, "novel", "config.json", changed(model_type="novel"))}, 400, "novel"),
        ({"model": copy(text, "cut", shard, lambda raw: raw[:-99])}, 400, shard),
        ({"model": copy(text, "wide", "config.json", changed(intermediate_size=8))}, 400, "shape"),
        ({"model": text, "aliases": ["b"]}, 409, "'b' is taken"),
        ({"model": text, "kv_cache_memory_bytes": "9TiB"}, 507, "The budget is"),
        ({"model": text, "engine": "reference", "adapters": {"sql": str(sql)}}, 400, "batched engine"),
        ({"model": text, "adapters": {"x": stranger}}, 400, "layers.9"),
    ]
    with administered(entry(tiny_text, loras, preload=True), entry(tiny_text, {}, "b"), offline=True) as api:
        before, engine = states(api), api.catalog.find("a").model.engine
        for keys, status, cause in cases:
            assert cause in error_of(api.http.put("/admin/models/a", json=keys), status)["message"]
        assert "zz" in error_of(api.http.put("/admin/models/c", json={"model": text, "kernels": "zz"}))["message"]
        dora = copy(sql, "dora", "adapter_config.json", changed(use_dora=True))
        for path, cause in ((dora, "DoRA"), (stranger, "layers.9"), (text, "adapter_config.json")):
            assert cause in error_of(api.http.put("/admin/adapters/sql", json={"path": path}))["message"]
        assert "Choose one of: a, b" in error_of(api.http.put("/admin/adapters/y", json={"path": text}))["message"]
        assert error_of(api.http.post("/admin/models", content=b'{"model": "cu'))["code"] == "invalid_entry"
        assert states(api) == before and api.catalog.find("a").model.engine is engine
        assert scores(api, "sql") == expected(loras["sql"].model)
        wait_until(lambda: len(api.catalog.residency.active) == 3)


def test_with_room_for_one_requests_finish_on_the_old_entry_and_a_failure_brings_it_back(
    tiny_text, loads, pool, monkeypatch
):
    old = entry(tiny_text, {}, pinned=True, kv_cache_memory_bytes=CACHE, max_num_seqs=1, sampling={"max_tokens": 12})
    fields = {"n": 1, "max_tokens": None, "ignore_eos": True}
    with administered(old, memory_budget=(budget := footprint(old).total * 3 // 2)) as api:
        begun = [running_slowly(api, "a", pool, monkeypatch, **fields), pool.submit(api.post, **fields)]
        wait_until(lambda: api.in_flight == 2)
        change = pool.submit(api.http.patch, "/admin/models/a", json={"sampling": {"max_tokens": 5}})
        while not change.done():
            assert float(re.search(r'memory_bytes{model="a"} (\S+)', api.http.get("/metrics").text)[1]) <= budget
        assert [reply.result().json()["usage"]["completion_tokens"] for reply in begun] == [12, 12]
        assert (change.result().json()["state"], api.chat(**fields)["usage"]["completion_tokens"]) == ("loaded", 5)

        loads.errors.append(RuntimeError("a bad block"))
        assert "a bad block" in error_of(api.http.patch("/admin/models/a", json={"sampling": None}))["message"]
        assert (in_memory(api), api.chat(**fields)["usage"]["completion_tokens"]) == ({"a"}, 5)


def test_a_bad_change_to_an_unloaded_model_is_found_though_there_is_no_room_for_it(tiny_text, tmp_path, monkeypatch):
    with local_hub(tmp_path / "repository", tmp_path / "cache", monkeypatch) as hub:
        shutil.copytree(tiny_text, hub.folder, dirs_exist_ok=True)
        entries = (
            ModelEntry(model="org/name", name="cached"),
            entry(tiny_text, {}, "local"),
            entry(tiny_text, {}, "hot"),
        )
        with administered(*entries, max_loaded_models=1) as api:
            assert api.chat(model="cached") and api.chat(model="hot")
            for name in ("cached", "local"):
                reply = api.http.patch(f"/admin/models/{name}", json={"hf_overrides": {"intermediate_size": 8}})
                assert "shape" in error_of(reply)["message"] and in_memory(api) == {"hot"}
            assert api.http.patch("/admin/models/local", json={"max_num_seqs": 2}).is_success
            assert api.chat(model="cached") and api.chat(model="local")


def test_a_reload_follows_the_file_and_keeps_what_else_was_added(tiny_text, loras, loads, tmp_path, monkeypatch):
    monkeypatch.setattr(editor, "_SETTLING_SECONDS", 0)
    config, rest_of_the_file = tmp_path / "config.yaml", []

    def write(*entries, top=""):
        lines = (f"  - {{model: {tiny_text}, preload: true, name: {entry}}}\n" for entry in entries)
        config.write_text(f"{top}\nmax_model_len: 64\nmodels:\n{''.join(lines)}")

    def read():
        settings = load_settings({"admin_key": "boss", "device": "cpu", "max_model_len": 99}, config)
        if rest_of_the_file:
            config.write_text(rest_of_the_file.pop())
        return settings

    write("same", "changed", "gone")
    catalog = Catalog([ModelSource(entry, read()) for entry in read().models], read())
    with serving_catalog(catalog, Reloading(read)) as api:
        api.http.headers.update(ADMIN)
        api.http.post("/admin/models", json={"model": str(tiny_text), "name": "extra"}).raise_for_status()
        api.http.put("/admin/adapters/x", json={"path": str(loras["sql"].folder), "parent": "same"}).raise_for_status()
        write("same", "changed, max_num_seqs: 2", "new", top="port: 1")
        assert api.http.post("/admin/reload").json() == {
            "added": ["new"],
            "changed": ["changed"],
            "removed": ["gone"],
            "needs_restart": ["port"],
        }
        assert (after := names(api)) == ["same", "x", "changed", "new", "extra"]
        assert (loads.names[4:], api.sdk.models.retrieve("new").max_model_len) == (["changed", "new"], 99)

        whole = config.read_text()
        for text, cause in (("", "Name a model"), (whole[:-9], "not valid YAML"), (whole + "  - ./abs", "./abs")):
            config.write_text(text)
            assert cause in error_of(api.http.post("/admin/reload"))["message"]

        write("same")
        rest_of_the_file.append(whole)
        assert "still being written" in error_of(api.http.post("/admin/reload"))["message"]
        assert names(api) == after


def test_a_model_reads_downloading_from_its_config_to_its_weights(tiny_text, tmp_path, pool, monkeypatch):
    gates = {name: threading.Event() for name in ("tokenizer.json", min(tiny_text.glob("*.safetensors")).name)}
    with local_hub(tmp_path / "repository", tmp_path / "cache", monkeypatch) as hub:
        shutil.copytree(tiny_text, hub.folder, dirs_exist_ok=True)
        hub.midway = lambda name: name in gates and gates[name].wait(30)
        monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 1024)
        with administered(ModelEntry(model="org/name", name="a"), ModelEntry(model="org/name", name="twin")) as api:
            reply = pool.submit(api.chat)
            for name, gate in gates.items():
                half = (tiny_text / name).stat().st_size // 2

                def is_halfway(half=half):
                    download = states(api)["twin"].get("download", {"downloaded_bytes": 0, "total_bytes": 0})
                    return 0 <= download["total_bytes"] - download["downloaded_bytes"] - half <= 1024

                wait_until(is_halfway)
                assert api.http.get("/v1/models/a").json()["state"] == "downloading"
                assert re.search(r"^a .* downloading [\d.]+ .iB of [\d.]+ .iB", command(api, "models").stdout, re.M)
                gate.set()
            assert reply.result() and [state["state"] for state in states(api).values()] == ["loaded", "unloaded"]


@pytest.mark.slow
def test_sighup_reloads_the_file_until_the_terminal_closes(tiny_text, tmp_path):
    (config := tmp_path / "config.yaml").write_text(f"models: [a={tiny_text}]")
    (log := tmp_path / "log").touch()
    terminal, its_end = pty.openpty()
    words = [sys.executable, "-m", "manymodal", "serve", "--config", str(config), "--port", "0", "--device", "cpu"]
    # A session's leader takes the first terminal that it opens as its own.
    files = [(os.POSIX_SPAWN_OPEN, 0, os.ttyname(its_end), os.O_RDWR, 0)]
    files += [(os.POSIX_SPAWN_OPEN, stream, str(log), os.O_WRONLY | os.O_APPEND, 0) for stream in (1, 2)]
    process = os.posix_spawn(sys.executable, words, os.environ, file_actions=files, setsid=True)
    try:
        wait_until(lambda: "is serving at" in log.read_text(), 120)
        url = re.search(r"serving at (\S+)", log.read_text())[1]
        for text, line in ((f"models: [b={tiny_text}]", "added b; removed a"), ("models: [", "was not reloaded")):
            config.write_text(text)
            os.kill(process, signal.SIGHUP)
            wait_until(lambda line=line: line in log.read_text(), 60)
            assert [card["id"] for card in httpx.get(f"{url}/models", trust_env=False).json()["data"]] == ["b"]
        os.close(terminal)
        wait_until(lambda: "Shutting down at SIGHUP" in log.read_text())
    finally:
        os.close(its_end)
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)
