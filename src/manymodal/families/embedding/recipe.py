"""Reads how a checkpoint turns token states into one vector, and refuses what would not be followed exactly."""

from dataclasses import dataclass
from typing import Any

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.families.embedding.pooling import ACTIVATIONS, POOLINGS, PostPooling

# The older spelling, in the order in which the results are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_HONOURED_SETTINGS = ("max_seq_length", "do_lower_case", "unpad_inputs")
_USUAL_SETTINGS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


@dataclass(frozen=True)
class Recipe:
    poolings: tuple[str, ...]
    steps: tuple[PostPooling, ...]
    width: int  # of the vectors that are served
    lower_case: bool
    prompt: str  # goes before every text
    pools_prompt: bool

    @property
    def normalises(self) -> bool:
        return bool(self.steps) and self.steps[-1].kind == "Normalize"


def _kind(module: dict[str, Any]) -> str:
    path = str(module.get("type"))
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def has_pooling(checkpoint: Checkpoint) -> bool:
    return any(_kind(module) in ("Pooling", "StaticEmbedding") for module in checkpoint.modules)


def encoder_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    names = ["sentence_bert_config.json", *sorted(p.name for p in checkpoint.folder.glob("sentence_*_config.json"))]
    return next(filter(None, map(checkpoint.read_json, names)), {})


def check_modules(checkpoint: Checkpoint) -> None:
    kinds = [kind for kind in map(_kind, checkpoint.modules) if kind != "Dropout"]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "LayerNorm", "Normalize"}:
        raise LoadError(
            f"modules.json lists {', '.join(kinds)}. What can be run is a Transformer, a Pooling, "
            "and then any of Dense, LayerNorm and Normalize."
        )
    if path := checkpoint.modules[0].get("path"):
        raise LoadError(f"Its transformer is in the subfolder {path}. Save it again with sentence-transformers.")
    if "AutoModel" in checkpoint.config.get("auto_map", {}):
        raise LoadError("Its embeddings come from code of its own, and code that comes with a checkpoint is never run.")


def read_recipe(checkpoint: Checkpoint, hidden_size: int) -> Recipe:
    settings = encoder_settings(checkpoint)
    for key, value in settings.items():
        if value and key not in _HONOURED_SETTINGS and value != _USUAL_SETTINGS.get(key):
            raise LoadError(f"sentence_bert_config.json sets {key} to {value}, which is not supported.")

    _, pooling_module, *later = (module for module in checkpoint.modules if _kind(module) != "Dropout")
    pooling = _config_of(checkpoint, pooling_module)
    poolings = _poolings(pooling)
    steps, width = [], hidden_size * len(poolings)
    for module in later:
        steps.append(step := _step(checkpoint, module, width))
        width = step.outputs

    extras = checkpoint.read_json("config_sentence_transformers.json")
    prompt_name = extras.get("default_prompt_name")
    if prompt_name and prompt_name not in extras.get("prompts", {}):
        raise LoadError(f"config_sentence_transformers.json has no prompt named '{prompt_name}', its default.")
    return Recipe(
        poolings,
        tuple(steps),
        min(width, extras.get("truncate_dim") or width),
        bool(settings.get("do_lower_case")),
        extras["prompts"][prompt_name] if prompt_name else "",
        pooling.get("include_prompt", True),
    )


def _config_of(checkpoint: Checkpoint, module: dict[str, Any]) -> dict[str, Any]:
    name = f"{module.get('path')}/config.json"
    if not (config := checkpoint.read_json(name)) and _kind(module) != "Normalize":
        raise LoadError(f"modules.json lists a {_kind(module)}, but {name} is missing.")
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, "sentence_embedding"):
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
    kind, config = _kind(module), _config_of(checkpoint, module)
    folder = checkpoint.folder / module.get("path", "")
    if kind != "Dense":
        return PostPooling(kind, folder, width, width)
    activation = config.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.") or (name := activation.rpartition(".")[2]) not in ACTIVATIONS:
        raise LoadError(f"The activation {activation} in {folder.name} is not supported.")
    bias, residual = config.get("bias", True), config.get("use_residual", False)
    return PostPooling(kind, folder, width, config["out_features"], bias, name, residual)
