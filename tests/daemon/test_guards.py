"""Keys, origins and limits. The guards on text and media are in tests/text and tests/media."""

import json
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from manymodal.core import limits
from manymodal.loading import hub
from manymodal.server import bodies, generation, outbox
from tests.protocol.test_failures import ENDLESS
from tests.support.http import CHAT, COMPLETIONS, error_of, serving, user
from tests.support.pictures import drawing, image_part
from tests.support.running import is_idle, load, wait_until
from tests.support.scripting import last_prompt, say, turn
from tests.support.tools import CLOCK, past_call, tool


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_every_route_but_health_needs_the_key(scripted_model):
    with serving(scripted_model(), api_key="secret") as api:
        paths = api.http.get("/openapi.json", headers=bearer("secret")).json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        open_routes = [path for method, path in routes if api.http.request(method, path).status_code != 401]
        assert (len(routes) > 15, open_routes) == (True, ["/health"])
        assert api.http.get("/admin/models", headers=bearer("secret")).status_code == 200


@pytest.mark.parametrize("api_key", [None, "user"])
def test_admin_routes_can_have_a_key_of_their_own(scripted_model, api_key):
    with serving(scripted_model(), api_key=api_key, admin_key="boss") as api:
        routes = ("/v1/models", "/admin/models")
        statuses = [api.http.get(r, headers=bearer(key)).status_code for key in ("user", "boss") for r in routes]
        assert statuses == [200, 401, 200, 200]


def test_cors_is_off_until_it_is_configured(scripted, scripted_model):
    page = {"origin": "https://app.example"}
    preflight = page | {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert "access-control-allow-origin" not in scripted.http.options(CHAT, headers=preflight).headers
    assert scripted.http.post("/admin/models/scripted/unload", headers=page).status_code == 403
    with serving(scripted_model(), api_key="secret", allowed_origins="https://app.example") as api:
        assert api.http.options(CHAT, headers=preflight).headers["access-control-allow-origin"] == page["origin"]
        assert (
            "access-control-allow-origin"
            not in api.http.get("/health", headers={"origin": "https://x.example"}).headers
        )


def test_a_request_cannot_name_a_repository_or_a_folder(scripted, tiny_text, monkeypatch):
    monkeypatch.setattr(hub.Origin, "locate", lambda *_, **__: pytest.fail("a request reached the hub"))
    for name in ("org/other", str(tiny_text)):
        assert error_of(scripted.post(model=name, trust_remote_code=True), 404)["code"] == "model_not_found"
        assert scripted.http.post(f"/admin/models/{name}/load").status_code == 404


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, "/v1/responses", "/v1/messages", "/tokenize", "/detokenize"])
@pytest.mark.parametrize("fields", [{"chat_template": "{{ 1 }}"}, {"chat_template_kwargs": {"chat_template": "x"}}])
def test_no_route_takes_a_template(scripted, route, fields):
    valid = {"messages": [user("Hi")], "input": "Hi", "prompt": "", "tokens": [], "max_tokens": 1}
    response = scripted.http.post(route, json=valid | fields)
    assert response.status_code == 400
    assert "own chat template" in response.text


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


PICTURE = {"type": "image_url", "image_url": "data:,"}
PAST_THE_LIMITS = {
    "nesting": lambda: {"metadata": nested(300, lambda x: [x], 1)},
    "values": lambda: {"metadata": [1] * (limits.JSON_VALUES + 2)},
    "objects": lambda: {"messages": [{}] * limits.JSON_OBJECTS},
    "messages": lambda: {"messages": [user("")] * (limits.MESSAGES + 1)},
    "parts": lambda: {"messages": [user([""] * (limits.PARTS // 10))] * 11},
    "keys": lambda: dict.fromkeys(map(str, range(limits.JSON_KEYS)), 1),
    "characters": lambda: {"messages": [user(" " * (limits.PROMPT_CHARACTERS + 1))]},
    "media": lambda: {"messages": [user([PICTURE] * (limits.MEDIA_PARTS + 1))]},
    "n": lambda: {"n": 10**9},
    "stops": lambda: {"stop": ["x"] * (limits.STOP_STRINGS + 1)},
    "stop length": lambda: {"stop": "x" * (limits.STOP_STRING_CHARACTERS + 1)},
    "logit_bias": lambda: {"logit_bias": dict.fromkeys(range(limits.TOKEN_IDS_IN_AN_OPTION + 1), 1)},
    "tools": lambda: {"tools": [tool(f"t{index}") for index in range(limits.TOOLS + 1)]},
    "schema": lambda: {"guided_json": {"description": "x" * limits.SCHEMA_BYTES}},
    "schema in a string": lambda: {"guided_json": '{"items":' * 900 + "{}" + "}" * 900},
    "prompts": lambda: {"prompt": ["x"] * (limits.CHOICES + 1)},
    "prompts together": lambda: {"prompt": ["x" * (limits.PROMPT_CHARACTERS // 100)] * 101},
}


@pytest.mark.parametrize("name", PAST_THE_LIMITS)
def test_input_past_a_limit_is_refused_untokenized_and_in_little_memory(scripted, monkeypatch, name):
    fields = PAST_THE_LIMITS[name]()
    route = COMPLETIONS if "prompt" in fields else CHAT
    raw = json.dumps(scripted.body(route, fields)).encode()
    monkeypatch.setattr(scripted.model.family.tokenizer, "encode", lambda *_, **__: pytest.fail("it was tokenized"))
    tracemalloc.start()
    response = scripted.http.post(route, content=raw)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert response.status_code in (400, 413), response.text
    assert peak < 64 << 20


def raw_exchange(api, head, body=b""):
    with socket.create_connection(("127.0.0.1", api.port), timeout=20) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\n{head}\r\n\r\n".encode() + body)
        return connection.recv(100).split()[1]


def test_a_body_is_refused_by_its_stated_length_its_real_length_or_its_slowness(scripted, monkeypatch):
    assert raw_exchange(scripted, f"Content-Length: {10**12}") == b"413"
    monkeypatch.setattr(limits, "BODY_BYTES", 10)
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.2)
    assert raw_exchange(scripted, "Transfer-Encoding: chunked", b"10\r\n" + b"x" * 16 + b"\r\n") == b"413"
    assert raw_exchange(scripted, "Content-Length: 9", b"{") == b"408"


def test_large_bodies_share_one_allowance(scripted, monkeypatch):
    monkeypatch.setattr(limits, "ALL_BODIES_BYTES", 300_000)
    large = {"user": "x" * 200_000}
    say(scripted, gate := threading.Event(), "Hello")
    with scripted.open_socket(**large):
        wait_until(lambda: scripted.in_flight)
        assert error_of(scripted.post(**large), 429)["code"] == "queue_full"
    gate.set()
    wait_until(lambda: scripted.post(**large).status_code == 200)


CHAIN = 4000
DEEP_GRAMMARS = {
    "regex": {"guided_regex": "(" * 50_000 + "a" + ")" * 50_000},
    "regex repeats": {"guided_regex": "((a{999}){999}){999}"},
    "long regex": {"guided_regex": "a?" * 200_000},
    "lark": {"guided_grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000},
    "gbnf": {"guided_grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000},
    "rules": {"guided_grammar": "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(40_000)) + 'r40000: "a"'},
    "terminals": {
        "guided_grammar": "start: T0\n" + "".join(f"T{i}: T{i + 1}\n" for i in range(40_000)) + 'T40000: "a"'
    },
    "references": {
        "guided_json": {
            "$ref": "#/$defs/0",
            "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(20_000)} | {"20000": {}},
        }
    },
    "intersections": {
        "guided_json": {
            "$ref": "#/$defs/0",
            "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}", "type": "object"} for i in range(CHAIN)} | {str(CHAIN): {}},
        }
    },
    "properties": {"guided_json": {"type": "object", "properties": {f"p{i}": {} for i in range(40_000)}}},
    "nesting": {"guided_json": nested(95, lambda x: {"type": "object", "properties": {"a": x}}, {})},
}


@pytest.fixture(scope="module")
def batched(tiny_text):
    with serving(load(tiny_text)) as api:
        yield api


@pytest.mark.parametrize("name", DEEP_GRAMMARS)
def test_a_vast_grammar_is_enforced_or_refused_and_the_daemon_lives(batched, name):
    assert batched.post(**DEEP_GRAMMARS[name]).status_code in (200, 400)
    batched.chat()


def test_deep_arguments_in_the_history_are_rendered_as_text(scripted):
    arguments = '{"":' + "[" * 220 + "]" * 220 + "}"
    scripted.model.family.context_length = 9999
    scripted.chat(
        messages=[user("Go"), turn("assistant", None, tool_calls=[past_call("clock", arguments)])], tools=[CLOCK]
    )
    assert "[" * 220 in last_prompt(scripted)


def test_a_client_that_stops_reading_is_cut_off_and_its_work_stops(tiny_text, monkeypatch):
    monkeypatch.setattr(outbox, "BUFFER_BYTES", 1000)
    monkeypatch.setattr(outbox, "_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(generation, "SEND_SECONDS", 2)
    with serving(load(tiny_text)) as api:
        with api.open_socket(stream=True, n=128, logprobs=True, top_logprobs=20, **ENDLESS):
            wait_until(lambda: api.in_flight)
            wait_until(lambda: is_idle(api.model.engine) and not api.in_flight, 60)
        metrics = api.http.get("/metrics").text
        assert 'error="client_too_slow"' in metrics
        generated = float(metrics.partition('completion_tokens_total{model="tiny"} ')[2].split()[0])
        assert generated < 128 * ENDLESS["max_tokens"] / 2


def test_five_requests_of_twenty_pictures_are_decoded_off_the_event_loop(api, monkeypatch):
    media = api.catalog.find("vision").model.family.media
    gate, waiting, fetch = threading.Event(), [], media.load
    monkeypatch.setattr(media, "load", lambda *given: (waiting.append(1), gate.wait(30), fetch(*given))[-1])
    pictures = [user([image_part(drawing("red", size=(40 + index, 40)), detail="low") for index in range(20)])]
    with ThreadPoolExecutor(5) as pool:
        replies = [pool.submit(api.chat, model="vision", messages=pictures) for _ in range(5)]
        wait_until(lambda: len(waiting) == 5)
        assert api.http.get("/health").status_code == 200
        assert api.stream(model="vision")
        gate.set()
        assert all(reply.result()["usage"]["prompt_tokens"] > 180 for reply in replies)
