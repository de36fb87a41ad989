"""DeepSeek-V2, V2-Lite, V2.5 and Coder-V2."""

from typing import Any

from transformers import PreTrainedTokenizerFast

from manymodal.backends.ops import Kernels
from manymodal.families.chat import Family
from manymodal.families.deepseek_v2 import decoder as deepseek
from manymodal.layers.decoder import BatchedModel
from manymodal.parsing.calls.deepseek import TOOL_TEMPLATE
from manymodal.parsing.calls.reader import DEEPSEEK
from manymodal.tokenizing.tokenizer import Tokenizer
from manymodal.weights.store import Weights


class DeepseekV2Family(Family):
    def read_config(self) -> Any:
        return deepseek.read_config(self.checkpoint.config)

    def load_tokenizer(self) -> Tokenizer:
        # The Llama class that the files name would drop spaces, and transformers ignores their add_bos_token.
        add_bos = self.checkpoint.read_json("tokenizer_config.json").get("add_bos_token", True)
        return Tokenizer.load(self.checkpoint, PreTrainedTokenizerFast, add_bos_token=add_bos)

    def template_sources(self) -> dict[str, str]:
        sources = super().template_sources()
        return {"tool_use": TOOL_TEMPLATE} | sources if DEEPSEEK.opener in sources.get("default", "") else sources

    def missing_batched_feature(self) -> str | None:
        return deepseek.missing_feature(self.text_config)

    def load_batched(self, weights: Weights, kernels: Kernels) -> BatchedModel:
        return BatchedModel(deepseek.load_decoder(self.config, weights, kernels))
