"""What adapter_config.json says. A key that is set is honoured, known to be harmless, or refused."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt, ValidationError

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.weights.lora import CONFIG_FILE, MERGE_IT

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "aLoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "lora_bias": "a bias in its factors",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on stacked experts or other bare parameters",
    "trainable_token_indices": "trained token embeddings",
}
# These shape only the training, or go with a key that is judged by itself. A layer's own kind settles fan_in_fan_out.
_HARMLESS = re.compile(
    r"auto_mapping|peft_version|inference_mode|runtime_config|lora_dropout|fan_in_fan_out|merge_weights"
    r"|megatron_core|qalora_group_size|(loftq|eva|corda|astra|lora_ga)_config|lora_dtype|lorap_\w+"
)
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")


def _is_listed(module: str, names: str | list[str]) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _by_pattern(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    patterns = patterns or {}
    return patterns.get(next((key for key in patterns if re.match(rf"(.*\.)?({key})$", module)), module), default)


class LoraConfig(BaseModel):
    """The defaults are PEFT's."""

    model_config = ConfigDict(extra="allow", frozen=True)

    peft_type: str
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    use_rslora: bool | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] | None = None
    bias: str | None = None
    ensure_weight_tying: bool | None = None
    init_lora_weights: bool | str | None = None

    @classmethod
    def read(cls, folder: Path) -> "LoraConfig":
        if not (stated := Checkpoint(folder).read_json(CONFIG_FILE)):
            raise LoadError(f"{folder} has no {CONFIG_FILE}, so it is not a PEFT adapter.")
        if (method := stated.get("peft_type")) != "LORA":
            raise LoadError(f"Its peft_type is {method or 'not stated'}, and only PEFT's LORA is supported.")
        try:
            config = cls.model_validate(stated)
        except ValidationError as error:
            fault = error.errors()[0]
            raise LoadError(f"{fault['loc'][0]} in {folder / CONFIG_FILE} is wrong: {fault['msg']}.") from error
        config._refuse_variants()
        return config

    def _refuse_variants(self) -> None:
        for key, value in (self.model_extra or {}).items():
            if value and key in _UNSUPPORTED:
                raise LoadError(f"It uses {_UNSUPPORTED[key]} ({key}), which is not supported. {MERGE_IT}")
            if value and not _HARMLESS.fullmatch(key):
                raise LoadError(f"It sets {key} in {CONFIG_FILE}, which is not supported. {MERGE_IT}")
        if isinstance(init := self.init_lora_weights, str) and init.lower() not in _INITS_THAT_KEEP_THE_BASE:
            raise LoadError(
                f"It was trained with init_lora_weights={init}, which changes the base's weights too. "
                f"That is not supported. {MERGE_IT}"
            )

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        targets = self.target_modules
        if self.exclude_modules and _is_listed(module, self.exclude_modules):
            return False
        if targets is None or targets == "all-linear":  # PEFT then goes by the model, and so did the saved tensors
            return True
        is_in_any_layer = isinstance(targets, str) or module in targets or self.layers_to_transform in (None, [])
        return _is_listed(module, targets) and (is_in_any_layer or self._is_in_chosen_layer(module))

    def _is_in_chosen_layer(self, module: str) -> bool:
        lists, chosen = self.layers_pattern or r"[^.]*", self.layers_to_transform
        patterns = [lists] if isinstance(lists, str) else lists
        found = next(filter(None, (re.search(rf"(?:^|\.){name}\.(?P<index>\d+)\.", module) for name in patterns)), None)
        return bool(found and int(found["index"]) in (chosen if isinstance(chosen, list) else [chosen]))
