"""Metrics, readiness, request ids and the log."""

import json
import logging
import signal
import threading

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.daemon.test_command_line import SERVE, daemon
from tests.support.http import CHAT, data_events, serving, user
from tests.support.running import load, wait_until
from tests.support.scripting import say

FORGED = 'x"\nstatus=200 \x1b[31m'


def samples(api, name, **labels):
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    found = (sample for family in families for sample in family.samples if sample.name == f"manymodal_{name}")
    return [sample.value for sample in found if labels.items() <= sample.labels.items()]


def test_metrics_add_up_to_the_usage_that_clients_were_told(tiny_text):
    with serving(load(tiny_text, "a"), load(tiny_text, "b")) as api:
        usages = [api.chat(messages=[user("Hello " * 20)], n=n, ignore_eos=True)["usage"] for n in (1, 2)]
        api.post(n=0)
        wait_until(lambda: sum(samples(api, "requests_total", route=CHAT)) == 3)
        expected = {
            "prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages),
            "cached_tokens_total": usages[1]["prompt_tokens_details"]["cached_tokens"],
            "completion_tokens_total": 24,
            "time_to_first_token_seconds_count": 2,
            "time_per_output_token_seconds_count": 2,
        }
        for name, value in expected.items():
            assert samples(api, name, model="a") + samples(api, name, model="b") == [value, 0] != [0, 0]
        assert samples(api, "model_loads_total", outcome="ok") == samples(api, "model_loaded") == [1, 1]
        assert samples(api, "kv_cache_blocks_used") == samples(api, "sequences_waiting") == [0, 0]


def test_a_full_queue_shows_in_the_metrics_and_in_readiness_but_not_in_health(scripted_model):
    with serving(scripted_model(), max_num_queued_reqs=2) as api:
        say(api, gate := threading.Event(), "Hello")
        with api.open_socket(), api.open_socket():
            wait_until(lambda: samples(api, "sequences_waiting") == [1])
            assert samples(api, "requests_in_flight") == [2]
            assert [api.http.get(route).status_code for route in ("/health", "/ready")] == [200, 503]
        gate.set()
        wait_until(lambda: api.http.get("/ready").status_code == 200)


def test_every_reply_has_an_id_and_a_clients_own_is_kept_if_it_is_plain(scripted):
    ids = {reply.headers["x-request-id"] for reply in (scripted.post(), scripted.post(stream=True), scripted.post(n=0))}
    assert len(ids) == 3
    for offered, kept in (("trace-1", True), ("a b=c", False), ("x" * 999, False)):
        assert (
            scripted.http.get("/health", headers={"x-request-id": offered}).headers["x-request-id"] == offered
        ) == kept


def test_a_request_is_one_line_without_its_prompt_or_key_and_cannot_forge_more(scripted_model, caplog):
    caplog.set_level(logging.INFO, "manymodal.server")
    with serving(scripted_model(), api_key="hunter2") as api:
        api.http.headers["authorization"] = "Bearer hunter2"
        request_id = api.post(messages=[user("private")]).headers["x-request-id"]
        api.post(model=FORGED)
        api.http.get("/x%0Astatus=200%1B?key=hunter2")
        labels = api.http.get("/metrics").text
    first, second, third = (record.getMessage() for record in caplog.records if hasattr(record, "fields"))
    assert all(part in first for part in (f"id={request_id} ", "status=200", "model=scripted", "completion_tokens=3"))
    assert "error=model_not_found" in second
    assert 'path="/x\\nstatus=200\\u001b" status=404' in third
    assert not any(secret in caplog.text + labels for secret in ("private", "hunter2", "\x1b"))
    assert "status=200" not in labels


@pytest.mark.slow
def test_the_json_log_holds_prompts_when_asked_and_sigterm_lets_a_stream_finish(tiny_text):
    flags = ["--port", "0", "--device", "cpu", "--log-format", "json", "--enable-log-requests"]
    with daemon([*SERVE, str(tiny_text), *flags], until="is serving at") as (process, printed):
        url = json.loads(printed.splitlines()[-1])["message"].split()[-1]
        body = {"messages": [user(FORGED)], "stream": True, "max_tokens": 400, "ignore_eos": True, "n": 16}
        with httpx.stream("POST", f"{url}/chat/completions", json=body, trust_env=False, timeout=60) as response:
            process.send_signal(signal.SIGTERM)
            assert data_events(response.read().decode())[-1] == "[DONE]"
        lines = [json.loads(line) for line in (printed + process.communicate(timeout=30)[0]).splitlines()]
    (line,) = (line for line in lines if "body" in line)
    assert (json.loads(line["body"]), line["completion_tokens"]) == (body, 6400)
