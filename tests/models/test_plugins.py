"""The example in docs/architecture.md, installed as another package."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest

from manymodal.core.errors import LoadError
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
