"""A crowd that is spread over LoRA adapters, against the same crowd on their base, on one server."""

import json
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from bench.client import Client
from bench.contenders import download, manymodal
from bench.prompts import user
from bench.results import Figures, Run
from bench.rounds import Recorder
from bench.sections.variants import compare_rates
from bench.tables import Target
from bench.workloads import crowd

_ADAPTED, _BASE = "on eight adapters", "on the base"
_NAMES = [f"adapter-{index}" for index in range(8)]
_RANK = 16
_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def write_random_adapter(model: Path, folder: Path) -> None:
    """In float32, as PEFT saves them. It is weak enough that replies stay as long as the base's."""
    factors = {}
    for shard in model.glob("*.safetensors"):
        with safe_open(shard, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118
                if (module := name.removesuffix(".weight")).endswith(tuple(_TARGETS)):
                    outputs, inputs = stored.get_slice(name).get_shape()
                    factors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(_RANK, inputs) * inputs**-0.5
                    factors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(outputs, _RANK) * 0.005
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 2 * _RANK, "target_modules": _TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))


async def _load_adapters(client: Client) -> Figures:
    for name in _NAMES:
        await client.chat([user("Hello.")], 1, model=name)
    return {}


def measure(recorder: Recorder) -> None:
    model = download(recorder.choices.text_model)
    with tempfile.TemporaryDirectory() as folder:
        for name in _NAMES:
            write_random_adapter(model, Path(folder, name))
        server = manymodal(model, "--lora-modules", *(f"{name}={folder}/{name}" for name in _NAMES))
        adapted = server.contender(_ADAPTED, _load_adapters, partial(crowd, models=_NAMES))
        recorder.alternate([adapted, server.contender(_BASE, crowd)])


def report(run: Run) -> str:
    return compare_rates(run, _ADAPTED, _BASE, {"crowd": Target("at least", 0.8)})
