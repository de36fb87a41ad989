"""Tells the operator what is being served, and how to try it."""

import json
import logging
import shlex

from manymodal.cli.address import url_of
from manymodal.serving.catalog import Catalog

log = logging.getLogger(__name__)


def announce(catalog: Catalog, port: int) -> None:
    settings = catalog.settings
    url = url_of(settings.host, port, https=bool(settings.ssl_certfile))
    if settings.log_format == "json":
        return log.info("manymodal is serving at %s", url)
    lines = ["", f"manymodal is serving at {url}", ""]
    for hosted in catalog:
        engine = hosted.model.engine if hosted.model else None
        state = f"engine {engine.name}, {engine.description}" if engine else "loads at its first request"
        lines += [f"  {hosted.name}", f"    {'failed to load, as logged above' if hosted.last_error else state}"]
        for adapter in hosted.adapters.values():
            lines += [f"    adapter {adapter.name}{': failed to load, as logged above' if adapter.last_error else ''}"]

    page = url.removesuffix("v1")
    print("\n".join([*lines, "", f"Open {page} in a browser, or try:", "", *_examples(catalog, url), ""]), flush=True)


def _examples(catalog: Catalog, url: str) -> list[str]:
    """Commands that suit the first model that is loaded."""
    hosted = next((hosted for hosted in catalog if hosted.model), catalog.default)
    task = known.tasks[0] if (known := hosted.known_description()) else "chat"
    key = ' -H "Authorization: Bearer $MANYMODAL_API_KEY"' if catalog.settings.api_key else ""

    def post(route: str, **fields: object) -> str:
        body = shlex.quote(json.dumps({"model": hosted.name, **fields}))
        return f"  curl {url}/{route} -H 'Content-Type: application/json'{key} \\\n    -d {body}"

    if task == "transcription":
        model = shlex.quote(f"model={hosted.name}")
        return [f"  curl {url}/audio/transcriptions{key} \\\n    --form-string {model} -F file=@speech.wav"]
    if task == "embedding":
        return [post("embeddings", input="Hello!")]
    if task == "rerank":
        return [post("rerank", query="Where is Oslo?", documents=["Cats purr.", "Oslo is in Norway."])]
    if hosted.model and not hosted.model.family.chats_about_text:
        return [post("completions", prompt="Once upon a time", max_tokens=64)]
    hello = [{"role": "user", "content": "Hello!"}]
    return [f"  manymodal chat --url {url}", post("chat/completions", messages=hello, max_tokens=64)]
