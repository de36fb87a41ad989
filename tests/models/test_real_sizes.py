"""The published dimensions, built on the meta device, read exactly the published tensors."""

import json
import math
import shutil

import pytest
import torch

from manymodal.backends.cache import CacheLayout
from manymodal.backends.plain.backend import PlainBackend
from manymodal.core.checkpoint import Checkpoint
from manymodal.families.base import FamilyOptions
from manymodal.families.registry import family_for
from manymodal.weights.formats.file import TensorInfo
from manymodal.weights.store import Weights
from tests.support.layouts import tensors_of
from tests.support.real_sizes import MODELS, complete, published
from tests.support.tiers import slow_but_for


class MetaFile:
    def __init__(self, shapes):
        self.tensors = {name: TensorInfo(shape, 2, torch.bfloat16) for name, shape in shapes.items()}

    def read(self, name):
        return torch.empty(self.tensors[name].shape, device="meta", dtype=torch.bfloat16)


THOUSANDS_OF_EXPERTS = {"DeepSeek-V2", "DeepSeek-VL2-small", "DeepSeek-VL2", "Qwen1.5-MoE-A2.7B", "Qwen2-57B-A14B"}


@pytest.mark.parametrize("name", slow_but_for(MODELS.keys() - THOUSANDS_OF_EXPERTS, MODELS))
def test_real_sizes_fit(name, miniature, tmp_path):
    config, billions, cache_kib = MODELS[name]
    folder = shutil.copytree(miniature(config["model_type"]), tmp_path / "real")
    (folder / "config.json").write_text(json.dumps(published(config)))
    checkpoint, expected = Checkpoint(folder), tensors_of(complete(config))
    family = family_for(checkpoint)(checkpoint, FamilyOptions())
    architecture, weights = family.own_architecture(), Weights(folder, [MetaFile(expected)])
    assert (family.missing_encoder_feature(), architecture.missing_feature()) == (None, None)

    backend = PlainBackend(torch.device("meta"), torch.bfloat16)
    model = architecture.load(weights, backend)
    family.load_encoder(weights, backend)
    assert weights.claimed == expected.keys()  # each in its shape, or the load would have failed
    assert sum(map(math.prod, expected.values())) == pytest.approx(billions * 1e9, rel=0.005)
    assert model.cache_specs == architecture.cache_specs()
    by_token = [spec for spec in model.cache_specs if not spec.state_size]
    assert CacheLayout(by_token, torch.bfloat16).bytes_for(16) == cache_kib * 1024 * 16
