"""Reads how a checkpoint turns token states into one vector, and refuses what would not be followed exactly."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.families.embedding.encoder import PickToken, first_token, last_token
from manymodal.families.embedding.pooling import POOLINGS, Pooler, PostPooling, activation_named, load_step

# The older spelling, in the order in which the results are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_HONOURED_SETTINGS = ("max_seq_length", "do_lower_case", "unpad_inputs", "module_output_name")
# Of a template's own settings, those that would cut an input or mend a cut one.
_CUTTING_SETTINGS = {"max_length", "truncation", "restore_suffix"}


@dataclass(frozen=True)
class Recipe:
    poolings: tuple[str, ...]
    steps: tuple[PostPooling, ...]
    width: int  # of the vectors that are served
    prompt: str  # goes before every text
    pools_prompt: bool

    @property
    def normalises(self) -> bool:
        return bool(self.steps) and self.steps[-1].kind == "Normalize"

    @property
    def only_token(self) -> PickToken | None:
        picks = {("cls",): first_token, ("lasttoken",): last_token}
        return next((pick for key, pick in picks.items() if key == self.poolings and self.pools_prompt), None)

    def load_pooler(self, device: torch.device) -> Pooler:
        return Pooler(self.poolings, [load_step(step, device) for step in self.steps])


def _kind(module: dict[str, Any]) -> str:
    path = str(module.get("type"))
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def module_kinds(checkpoint: Checkpoint) -> list[str]:
    return [kind for kind in map(_kind, checkpoint.modules) if kind != "Dropout"]


def has_pooling(checkpoint: Checkpoint) -> bool:
    return not {"Pooling", "StaticEmbedding"}.isdisjoint(module_kinds(checkpoint))


def encoder_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    names = ["sentence_bert_config.json", *sorted(p.name for p in checkpoint.folder.glob("sentence_*_config.json"))]
    return next(filter(None, map(checkpoint.read_json, names)), {})


def takes_messages(settings: Mapping[str, Any]) -> bool:
    """If so, sentence-transformers puts even plain texts through the chat template."""
    return "message" in settings.get("modality_config", ())


def extras_of(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.read_json("config_sentence_transformers.json")


def default_prompt(checkpoint: Checkpoint) -> str:
    extras = extras_of(checkpoint)
    if (name := extras.get("default_prompt_name")) and name not in extras.get("prompts", {}):
        raise LoadError(f"config_sentence_transformers.json has no prompt named '{name}', its default.")
    return (name and extras["prompts"][name]) or ""


def check_modules(checkpoint: Checkpoint, *, pools: bool = True) -> None:
    kinds = module_kinds(checkpoint)
    is_pooled = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "LayerNorm", "Normalize"}
    if not (is_pooled if pools else kinds in ([], ["Transformer"], ["Transformer", "LogitScore"])):
        raise LoadError(
            f"modules.json lists {', '.join(kinds)}. What can be run is a Transformer, a Pooling, and then any of "
            "Dense, LayerNorm and Normalize. A reranker may also be a Transformer alone, or with a LogitScore."
        )
    if kinds and (path := checkpoint.modules[0].get("path")):
        raise LoadError(f"Its transformer is in the subfolder {path}. Save it again with sentence-transformers.")


def check_settings(checkpoint: Checkpoint, task: str, output: str) -> None:
    """The transformer must be loaded for that task, and the next module must read that output of it."""
    for key, value in encoder_settings(checkpoint).items():
        if key == "modality_config":
            used = value.get("message") or value.get("text") or {}
            is_usual = (used.get("method"), used.get("method_output_name")) == ("forward", output)
        elif key == "processing_kwargs" and value:
            is_usual = "text" not in value and "common" not in value
            is_usual = is_usual and _CUTTING_SETTINGS.isdisjoint(value.get("chat_template", ()))
        else:
            is_usual = not value or key in _HONOURED_SETTINGS or (key, value) == ("transformer_task", task)
        if not is_usual:
            raise LoadError(f"sentence_bert_config.json sets {key} to {value}, which is not supported.")


def read_recipe(checkpoint: Checkpoint, hidden_size: int) -> Recipe:
    check_settings(checkpoint, "feature-extraction", "last_hidden_state")
    _, pooling_module, *later = (module for module in checkpoint.modules if _kind(module) != "Dropout")
    pooling = config_of(checkpoint, pooling_module)
    poolings = _poolings(pooling)
    steps, width = [], hidden_size * len(poolings)
    for module in later:
        steps.append(step := _step(checkpoint, module, width))
        width = step.outputs
    prompt, width = default_prompt(checkpoint), min(width, extras_of(checkpoint).get("truncate_dim") or width)
    return Recipe(poolings, tuple(steps), width, prompt, pooling.get("include_prompt", True) or not prompt)


def config_of(checkpoint: Checkpoint, module: dict[str, Any]) -> dict[str, Any]:
    name = f"{module.get('path')}/config.json"
    if not (config := checkpoint.read_json(name)) and _kind(module) != "Normalize":
        raise LoadError(f"modules.json lists a {_kind(module)}, but {name} is missing.")
    ends_in_a_score = module is checkpoint.modules[-1] and extras_of(checkpoint).get("model_type") == "CrossEncoder"
    for key, also in (("module_input_name", "causal_logits"), ("module_output_name", ends_in_a_score and "scores")):
        if config.get(key) not in (None, "sentence_embedding", also):
            raise LoadError(f"{name} sets {key} to {config[key]}, which is not supported.")
    return config


def _poolings(config: dict[str, Any]) -> tuple[str, ...]:
    stated = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    modes = (stated,) if isinstance(stated, str) else tuple(stated) or ("mean",)
    strange_flags = [key for key in config if key.startswith("pooling_mode_") and key not in _POOLING_FLAGS]
    if unknown := [mode for mode in modes if mode not in POOLINGS] + [key for key in strange_flags if config[key]]:
        raise LoadError(f"The pooling '{unknown[0]}' is not supported. These are: {', '.join(POOLINGS)}.")
    return modes


def _step(checkpoint: Checkpoint, module: dict[str, Any], width: int) -> PostPooling:
    kind, config = _kind(module), config_of(checkpoint, module)
    folder = checkpoint.folder / module.get("path", "")
    if kind != "Dense":
        return PostPooling(kind, folder, width, width)
    name = activation_named(config.get("activation_function", "torch.nn.Tanh"))
    bias, residual = config.get("bias", True), config.get("use_residual", False)
    return PostPooling(kind, folder, width, config["out_features"], bias, name, residual)
