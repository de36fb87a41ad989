"""Qwen3-VL's decoder: Qwen3's, with interleaved M-RoPE."""

from collections.abc import Sequence
from functools import cached_property

from manymodal.backends.rope import Rope
from manymodal.layers.llama import Llama, Variant
from manymodal.layers.rotary import rope_from_config, with_interleaved_sections


class Qwen3Vl(Llama):
    model_types: Sequence[str] = ("qwen3_vl_text", "qwen3_vl_moe_text")
    usual_sections = (24, 20, 20)

    def missing_feature(self) -> str | None:
        if self.config.rope_parameters.get("mrope_interleaved") is False:
            return "M-RoPE that is not interleaved in this decoder"
        if any(map(self.window, range(self.config.num_hidden_layers))):
            return "a sliding_window in this decoder"
        return super().missing_feature()

    def variant(self) -> Variant:
        return Variant(self.config.attention_bias, self.config.attention_bias, head_norms=True)

    @cached_property
    def shared_rope(self) -> Rope:
        stated = self.config.rope_parameters
        rope = rope_from_config(self.config, int(self.head_size * stated.get("partial_rotary_factor", 1)))
        return with_interleaved_sections(rope, stated.get("mrope_section", self.usual_sections))
