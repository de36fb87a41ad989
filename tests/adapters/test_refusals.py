"""Nothing in an adapter is ignored: what cannot be honoured is refused by name."""

import pytest
import torch

from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.errors import LoadError
from manymodal.loading.source import ModelSource
from tests.support.adapters import CONFIG, WEIGHTS, rewritten, trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def lora(tiny_text, tmp_path_factory):
    trained(tiny_text, folder := tmp_path_factory.mktemp("lora"))
    return folder


def read(base, folder):
    return ModelSource(ModelEntry(model=str(base)), Settings()).read_adapter("sql", str(folder))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_dora": True}, "DoRA"),
        ({"alora_invocation_tokens": [0]}, "aLoRA"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"target_parameters": ["gate_up_proj"]}, "stacked experts"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"from_a_later_peft": 2}, "from_a_later_peft"),
        *(({"init_lora_weights": init}, init) for init in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga")),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"r": 5}, "calls for rank 5"),
        ({"r": 0}, "r in .* is wrong"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "pattern"),
        ({"target_modules": ["q_proj"]}, "leaves out"),
        ({"layers_to_transform": 0}, r"layers\.1.* leaves out"),
    ],
    ids=str,
)
def test_a_config_is_refused_by_its_key(tiny_text, lora, tmp_path, config, named):
    with pytest.raises(LoadError, match=f"adapter sql .*{named}"):
        read(tiny_text, rewritten(lora, tmp_path / "lora", **config))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x: x | {f"{Q}.lora_magnitude_vector": torch.ones(72)}, "lora_magnitude_vector"),
        (lambda x: x | {f"{Q}.base_layer.bias": torch.ones(72)}, "trained bias"),
        (lambda x: x | {f"{Q}.lora_B.weight": torch.ones(70, 4)}, "another base"),
        (lambda x: x | {f"{Q}.lora_B.weight": torch.full((72, 4), torch.nan)}, "NaN"),
        (lambda x: {name: x[name] for name in x if name != f"{Q}.lora_B.weight"}, "lacks the tensor"),
        (lambda x: {name.replace("layers.1", "layers.2"): x[name] for name in x}, r"layers\.2.* no such layer"),
        (lambda x: x | {"base_model.model.lm_head.weight": torch.ones(437, 72)}, r"trained .*lm_head"),
        (lambda x: {}, "no LoRA factors"),
    ],
)
def test_a_tensor_is_refused_by_its_name(tiny_text, lora, tmp_path, change, named):
    with pytest.raises(LoadError, match=named):
        read(tiny_text, rewritten(lora, tmp_path / "lora", change))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "the embedding"),
        ({"trainable_token_indices": [5]}, "token embeddings"),
    ],
    ids=str,
)
def test_what_peft_really_saves_is_refused_too(tiny_text, tmp_path, config, named):
    trained(tiny_text, tmp_path, **config)
    with pytest.raises(LoadError, match=named):
        read(tiny_text, tmp_path)


def test_a_folder_that_is_no_whole_adapter_says_what_it_lacks(tiny_text, lora, tmp_path):
    with pytest.raises(LoadError, match=f"has no {CONFIG}"):
        read(tiny_text, tiny_text)
    with pytest.raises(LoadError, match="Name the folder"):
        read(tiny_text, lora / WEIGHTS)
    with pytest.raises(LoadError, match="no such folder"):
        read(tiny_text, tmp_path / "absent")
    (cut := rewritten(lora, tmp_path / "cut") / WEIGHTS).write_bytes((lora / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(LoadError, match="cut short"):
        read(tiny_text, cut.parent)
    cut.unlink()
    with pytest.raises(LoadError, match=f"{WEIGHTS} is missing"):
        read(tiny_text, cut.parent)


def test_its_key_follows_what_it_computes(tiny_text, lora, tmp_path):
    same = rewritten(lora, tmp_path / "same", lora_dropout=0.5, from_a_later_peft=None)
    (same / CONFIG).write_bytes(b"\xef\xbb\xbf" + (same / CONFIG).read_bytes())
    scaled = rewritten(lora, tmp_path / "scaled", lora_alpha=7)
    retrained = rewritten(lora, tmp_path / "retrained", lambda x: x | {f"{Q}.lora_B.weight": torch.ones(72, 4)})
    first, *others = (read(tiny_text, folder).key for folder in (lora, same, scaled, retrained))
    assert [key == first for key in others] == [True, False, False]
