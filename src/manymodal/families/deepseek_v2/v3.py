"""DeepSeek-V3, and the models that share its layout, such as R1 and GLM-4.7-Flash."""

from dataclasses import replace
from typing import Any

from manymodal.backends.ops import Routing
from manymodal.families.chat import Family
from manymodal.families.deepseek_v2.decoder import DeepseekV2, with_defaults
from manymodal.families.deepseek_v2.family import load_deepseek_tokenizer
from manymodal.families.deepseek_v2.tool_template import CALLS_BEGIN, TOOL_TEMPLATE
from manymodal.layers.model import Architecture
from manymodal.tokenizing.tokenizer import Tokenizer

_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}  # which transformers does not save


class DeepseekV3(DeepseekV2):
    known_values = {**DeepseekV2.known_values, **{key: (value,) for key, value in _ROUTING.items()}}  # noqa: RUF012

    def __init__(self, config: Any, context_length: int) -> None:
        super().__init__(with_defaults(_ROUTING | config.to_dict()), context_length)
        self.rope_interleave = config.rope_interleave

    def is_sparse(self, index: int) -> bool:
        if types := getattr(self.config, "mlp_layer_types", None):
            return bool(types[index] == "sparse")
        return super().is_sparse(index)

    def routing(self) -> Routing:
        config = self.config
        return replace(super().routing(), normalise=bool(config.norm_topk_prob), scale=config.routed_scaling_factor)


class DeepseekV3Family(Family):
    def load_tokenizer(self) -> Tokenizer:
        named = str(self.checkpoint.read_json("tokenizer_config.json").get("tokenizer_class"))
        return load_deepseek_tokenizer(self.checkpoint) if named.startswith("Llama") else super().load_tokenizer()

    def template_sources(self) -> dict[str, str]:
        """V3 has V2.5's template and its faults. R1's must stay for its reasoning, and V3.1 writes calls otherwise."""
        default = (sources := super().template_sources()).get("default", "")
        is_like_v2 = CALLS_BEGIN in default and "```json" in default and "</think>" not in default
        return {"tool_use": TOOL_TEMPLATE} | sources if is_like_v2 else sources

    def own_architecture(self) -> Architecture:
        return DeepseekV3(self.config, self.context_length)
