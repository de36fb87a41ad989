"""`manymodal cluster` on a real Ray of two nodes, through the openai SDK."""

import asyncio
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from manymodal.config.configure import settings_from_values
from manymodal.dialects.responses.store import ResponseStore
from tests.daemon.test_serving_adapters import PROMPT, expected
from tests.support.adapters import trained
from tests.support.encoders import saved_model
from tests.support.http import user
from tests.support.pictures import drawing, image_part
from tests.support.running import wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
LOCAL = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
LOCAL["RAY_AUTH_TOKEN"] = secrets.token_hex()
ENDLESS = {"max_tokens": 400, "n": 32, "extra_body": {"ignore_eos": True}}


@contextmanager
def running(log, *arguments, stop=signal.SIGTERM):
    """Yields a client, and the process."""
    command = [sys.executable, "-m", "manymodal", "cluster", *arguments, "--port", "0", "--api-key", "key"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=LOCAL) as process:
        try:
            wait_until(lambda: process.poll() is not None or "is serving at" in log.read_text(), 300)
            found = re.search(r"serving at (\S+)", log.read_text())
            assert found, log.read_text()
            with openai.OpenAI(base_url=found[1], api_key="key", max_retries=0) as client:
                yield client, process
        finally:
            process.send_signal(stop)
            assert process.wait(120) == 0


@pytest.fixture(scope="module")
def nodes():
    command = [sys.executable, Path(__file__).with_name("two_nodes.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=LOCAL) as ray:
        yield ray, ray.stdout.readline().strip()


@pytest.fixture(scope="module")
def client(nodes, tiny_vision, tmp_path_factory):
    log = tmp_path_factory.mktemp("cluster") / "log"
    arguments = [f"tiny={tiny_vision}", "--replicas", "2", "--address", nodes[1]]
    with running(log, *arguments, stop=signal.SIGHUP) as (
        client,
        _,
    ):
        yield client
    assert "Shutting down at SIGHUP" in log.read_text()


def operate(client, path, method="GET", **options):
    url = str(client.base_url).removesuffix("/v1/") + path
    return httpx.request(method, url, headers={"authorization": "Bearer key"}, trust_env=False, timeout=120, **options)


def replica_count(client):
    return operate(client, "/admin/models").json()["data"][0]["replicas"]


def replicas(nodes):
    children = psutil.Process(nodes[0].pid).children(recursive=True)
    return [p for p in children if p.status() != psutil.STATUS_ZOMBIE and "0-tiny" in " ".join(p.cmdline())]


def ask(client, text="Hello", **fields):
    return client.chat.completions.create(model="tiny", messages=[user(text)], **{"max_tokens": 8, **fields})


def test_two_replicas_on_two_nodes_serve_the_usual_routes(client, nodes):
    assert len({process.ppid() for process in replicas(nodes)}) == 2
    wait_until(lambda: replica_count(client) == 2)
    asked = {"text": [image_part(drawing("red")), {"type": "text", "text": "What?"}], "seed": 1}
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in ask(client, **asked, stream=True))
    assert streamed == ask(client, **asked).choices[0].message.content
    assert client.models.retrieve("tiny").max_model_len == 512
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        ask(client, "7" * 600, stream=True)
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="wrong"))
    assert 'completion_tokens_total{model="tiny"}' in operate(client, "/metrics").text
    assert operate(client, "/ready").status_code == 200


def test_requests_that_begin_alike_find_their_prefix_cached(client):
    for index in range(8):
        opening = f"{index} " + "Once upon a time a river ran to the sea. " * 13
        replies = [ask(client, opening + question, max_tokens=1) for question in ("Why?", "Where?", "When?")]
        assert [reply.usage.prompt_tokens_details.cached_tokens > 64 for reply in replies] == [False, True, True]


def test_a_response_can_be_continued_whichever_replica_takes_it(client):
    first = client.responses.create(model="tiny", input="One", max_output_tokens=2)
    for index in range(6):  # other instructions make another prefix
        fields = {"instructions": str(index), "input": "Two", "max_output_tokens": 1, "model": "tiny"}
        alone, continued = (client.responses.create(**fields, previous_response_id=x) for x in (None, first.id))
        assert continued.usage.input_tokens > alone.usage.input_tokens + 8


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_replicas_work(client, nodes, stream):
    def is_quiet():
        return all(process.cpu_percent(0.5) < 25 for process in replicas(nodes))

    body = {"model": "tiny", "prompt": ["Hi"] * 16, "n": 128, "max_tokens": 500, "extra_body": {"ignore_eos": True}}
    if stream:
        with client.completions.create(**body, stream=True) as chunks:
            next(iter(chunks))
    else:
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(**body, timeout=2)
    wait_until(is_quiet, 15)  # a million tokens would take minutes


def test_a_killed_replicas_requests_fail_clearly_new_ones_succeed_and_it_comes_back(client, nodes):
    started, count = threading.Semaphore(0), 12

    def read(index):
        try:
            with ask(client, f"Story {index}", stream=True, **ENDLESS | {"n": 4}) as chunks:
                next(iter(chunks))
                started.release()
                return sum(bool(chunk.choices[0].finish_reason) for chunk in chunks)
        except openai.APIError as error:
            return error.message

    victim, _ = replicas(nodes)
    with ThreadPoolExecutor(count) as pool:
        outcomes = pool.map(read, range(count))
        assert all(started.acquire(timeout=60) for _ in range(count))
        victim.kill()
        assert all(ask(client, f"New {index}").choices for index in range(8))
        assert set(outcomes) == {4, "The replica of tiny that had this request has died. Ray is replacing it."}
    wait_until(lambda: len(replicas(nodes)) == 2 and replica_count(client) == 2, 120)
    assert all(ask(client, f"Later {index}").choices for index in range(8))


def test_a_local_ray_scales_up_from_none_serves_every_kind_of_entry_and_leaves_its_responses(tiny_text, tmp_path):
    peft_model = trained(tiny_text, tmp_path / "sql")
    ranker = saved_model(tmp_path / "ranker", "bert", "AutoModelForSequenceClassification", num_labels=1)
    tiny = {"model": str(tiny_text), "name": "tiny", "replicas": 0, "dtype": "float32"}
    models = [tiny | {"adapters": {"sql": "sql"}, "draft_model": str(tiny_text)}, "ranker"]
    (config := tmp_path / "cluster.yaml").write_text(yaml.safe_dump({"models": models}))
    log, store = tmp_path / "log", tmp_path / "responses.db"
    with running(log, "--config", str(config), "--response-store-file", str(store)) as (client, process):
        wait_until(lambda: replica_count(client) == 0)
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: "SIGHUP does not reload the config file. On a cluster" in log.read_text())
        assert "On a cluster" in operate(client, "/admin/models/tiny", "DELETE").json()["error"]["message"]

        def scores(name):
            reply = client.completions.create(model=name, prompt=PROMPT, max_tokens=1, echo=True, logprobs=0)
            return reply.choices[0].logprobs.token_logprobs[1 : len(PROMPT)]

        assert scores("sql") == expected(peft_model) != scores("tiny")
        wait_until(lambda: replica_count(client) == 1)
        wait_until(lambda: re.search("Loaded tiny .*draft", log.read_text()))
        assert [(card.id, card.parent) for card in client.models.list()][:2] == [("tiny", None), ("sql", "tiny")]

        body = {"model": "ranker", "query": "a", "documents": ["b", "c d"]}
        ranked = operate(client, "/v1/rerank", "POST", json=body)
        pairs = AutoTokenizer.from_pretrained(ranker)(["a"] * 2, body["documents"], padding=True, return_tensors="pt")
        logits = AutoModelForSequenceClassification.from_pretrained(ranker)(**pairs).logits
        theirs = dict(enumerate(logits[:, 0].sigmoid().tolist()))
        assert {r["index"]: r["relevance_score"] for r in ranked.json()["results"]} == pytest.approx(theirs, abs=1e-4)
        stored = client.responses.create(model="tiny", input="One", max_output_tokens=2)
    assert asyncio.run(ResponseStore(1 << 20, store).conversation(stored.id))[0].content[0].text == "One"


def test_the_kuberay_example_holds_valid_settings():
    service = yaml.safe_load((ROOT / "docker/kuberay.yaml").read_text())
    (application,) = yaml.safe_load(service["spec"]["serveConfigV2"])["applications"]
    assert settings_from_values(application["args"]).models[0].most_replicas == 4
