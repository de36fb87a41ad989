"""Families written against `manymodal.plugin` alone. The first is the example in docs/architecture.md."""

import json
import re
import shutil
import tomllib
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from manymodal.core.errors import LoadError
from manymodal.families.registry import FAMILIES
from manymodal.plugin import Engine, Family, Finish, Reasoning, Text, Usage
from tests.support.http import serving, user
from tests.support.running import load

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


def example(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


def test_another_package_adds_a_family(tiny_text, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_text, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "acme", "architectures": ["AcmeForCausalLM"]})
    )
    with pytest.raises(LoadError, match="No family serves the model type 'acme'"):
        load(folder)

    (metadata := tmp_path / "site/acme_family-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-family\nVersion: 1.0\n")
    ((group, entries),) = tomllib.loads(example("toml"))["project"]["entry-points"].items()
    (metadata / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()))
    (tmp_path / "site/acme_family.py").write_text(example("python"))
    monkeypatch.syspath_prepend(tmp_path / "site")

    with serving(load(folder)) as api:
        assert api.model.engine.name == "batched"
        chat = api.chat(messages=[user("Hello")], temperature=0)
        raw = api.complete(prompt="<|endoftext|>user: Hello\nassistant:", temperature=0, stop="\nuser:")
    assert chat["choices"][0]["message"]["content"] == raw["choices"][0]["text"]
    assert chat["usage"]["prompt_tokens"] == raw["usage"]["prompt_tokens"]


class Shouting(Family):
    async def build_streaming_iter(self, engine: Engine, prompt, sampling):
        usage = Usage(len(prompt.token_ids))
        yield Reasoning("Louder.", usage)
        async with aclosing(engine.generate(prompt, sampling)) as outputs:
            async for output in outputs:
                usage = replace(usage, completion_tokens=usage.completion_tokens + 1)
                yield Text(f"{output.token_id}! ", (), usage)
        yield Finish(output.finish_reason, usage)


class WithItsOwnModel(Family):
    def load_reference(self, device, dtype, **options):
        model = super().load_reference(device, dtype, **options)
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor([70]), 1e4))
        return model


def test_a_plugin_streams_events_of_its_own(tiny_text, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", Shouting)
    with serving(load(tiny_text)) as api:
        assert api.model.engine.name == "batched"
        reply = api.chat(messages=[user("Hello")], max_tokens=3, logit_bias={"70": 100})
    (choice,) = reply["choices"]
    assert choice["message"]["content"] == "70! 70! 70! "
    assert choice["message"]["reasoning_content"] == "Louder."
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 3)


def test_a_plugin_that_loads_its_own_model_is_served_by_that_model(tiny_text, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", WithItsOwnModel)
    with serving(load(tiny_text)) as api:
        reply = api.complete(prompt="Hello", max_tokens=3)
        assert reply["choices"][0]["text"] == api.model.family.tokenizer.decode([70] * 3)[0]
