"""A real server on a loopback socket, and a client that holds every reply to OpenAI's schemas."""

import asyncio
import copy
import json
import socket
import threading
from contextlib import contextmanager
from functools import cache, cached_property

import httpx
import openai
from jsonschema import Draft202012Validator

from manymodal.config.settings import ModelEntry, Settings
from manymodal.loading.footprint import Footprint
from manymodal.loading.loader import Plan
from manymodal.loading.source import ModelSource
from manymodal.server.app import create_server
from manymodal.serving.catalog import Catalog
from tests.support.outside import SHARED
from tests.support.running import wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_SCHEMAS = SHARED / "openai-schemas.json"


@cache
def _validator(name):
    return Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": json.loads(_SCHEMAS.read_text())["$defs"]})


def validate(reply, name):
    """Does nothing without the schemas; test_requests.py has a test that reports their absence."""
    if not _SCHEMAS.exists():
        return
    if name == "CreateCompletionResponse":
        # The schema forbids nulls that the real API sends: mid-stream, and for a prompt's first token.
        reply = copy.deepcopy(reply)
        for choice in reply["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
            if (scores := choice["logprobs"]) and scores["token_logprobs"][0] is None:
                del scores["token_logprobs"][0], scores["top_logprobs"][0]
        if "usage" in reply and reply["usage"] is None:
            del reply["usage"]
    _validator(name).validate(reply)


def user(content):
    return {"role": "user", "content": content}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    validate(response.json(), "ErrorResponse")
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


def data_events(text):
    return [event.removeprefix("data: ") for event in text.split("\n\n") if event.startswith("data: ")]


def deltas(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return [choice["delta"].get("content", "") if "delta" in choice else choice["text"] for choice in choices]


def content(reply, index=0):
    return reply["choices"][index]["message"]["content"]


class Api:
    def __init__(self, port, catalog):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.catalog = catalog
        self.model = catalog.default.model
        self.http = httpx.Client(
            base_url=self.url, timeout=120, trust_env=False, verify=False
        )  # no TLS, and certificates load slowly

    @cached_property
    def sdk(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", http_client=openai.DefaultHttpxClient(verify=False)
        )

    @property
    def in_flight(self):
        return sum(hosted.requests_in_flight for hosted in self.catalog)

    def body(self, route, fields):
        given = {"messages": [user("Hello")]} if route == CHAT else {"prompt": "Once upon a time"}
        return {"model": self.catalog.default.name, **given, "max_tokens": 8, **fields}

    def post(self, route=CHAT, **fields):
        return self.http.post(route, json=self.body(route, fields))

    def _whole(self, route, schema, fields):
        response = self.post(route, **fields)
        assert response.status_code == 200, response.text
        validate(response.json(), schema)
        return response.json()

    def chat(self, **fields):
        return self._whole(CHAT, "CreateChatCompletionResponse", fields)

    def complete(self, **fields):
        return self._whole(COMPLETIONS, "CreateCompletionResponse", fields)

    def stream(self, route=CHAT, **fields):
        response = self.post(route, stream=True, **fields)
        assert response.status_code == 200, response.text
        *events, last = data_events(response.text)
        assert last == "[DONE]"
        chunks = [json.loads(event) for event in events]
        for chunk in chunks:
            validate(chunk, "CreateChatCompletionStreamResponse" if route == CHAT else "CreateCompletionResponse")
        return chunks

    def open_socket(self, route=CHAT, **fields):
        """Send a request and read nothing."""
        body = json.dumps(self.body(route, fields)).encode()
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        return connection


class Loaded(ModelSource):
    """The source of a model that a test has made already."""

    def __init__(self, model, settings):
        super().__init__(ModelEntry(model=model.name, preload=True), settings)
        self.load_family = lambda: model.family
        self.plan = lambda family: Plan(None, Footprint(0, 0, "cpu", 1))
        self.load = lambda plan: model


def serving(*models, **settings):
    settings = Settings(**settings)
    return serving_catalog(Catalog([Loaded(model, settings) for model in models], settings))


def serving_on_demand(*entries, **settings):
    settings = Settings(models=list(entries), device="cpu", **settings)
    return serving_catalog(Catalog([ModelSource(entry, settings) for entry in settings.models], settings))


@contextmanager
def serving_catalog(catalog, reloading=None):
    assert asyncio.run(catalog.preload())
    server = create_server(catalog, reloading)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        api = Api(listener.getsockname()[1], catalog)
        try:
            yield api
        finally:
            api.http.close()
            if "sdk" in vars(api):
                api.sdk.close()
            server.should_exit = True
            thread.join()
