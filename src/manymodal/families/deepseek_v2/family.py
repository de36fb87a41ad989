"""DeepSeek-V2's tokenizer and templates."""

from typing import Any

from transformers import PreTrainedTokenizerFast

from manymodal.core.checkpoint import Checkpoint
from manymodal.families.chat import Family
from manymodal.families.deepseek_v2.decoder import DeepseekV2, with_defaults
from manymodal.families.deepseek_v2.tool_template import CALLS_BEGIN, TOOL_TEMPLATE
from manymodal.layers.model import Architecture
from manymodal.tokenizing.tokenizer import Tokenizer


def load_deepseek_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """The Llama class that the files name would drop spaces, and transformers ignores their add_bos_token."""
    add_bos = checkpoint.read_json("tokenizer_config.json").get("add_bos_token", True)
    return Tokenizer.load(checkpoint, PreTrainedTokenizerFast, add_bos_token=add_bos)


class DeepseekV2Family(Family):
    def read_config(self) -> Any:
        return with_defaults(self.checkpoint.config)

    def load_tokenizer(self) -> Tokenizer:
        return load_deepseek_tokenizer(self.checkpoint)

    def template_sources(self) -> dict[str, str]:
        sources = super().template_sources()
        return {"tool_use": TOOL_TEMPLATE} | sources if CALLS_BEGIN in sources.get("default", "") else sources

    def own_architecture(self) -> Architecture:
        return DeepseekV2(self.config, self.context_length)
