"""The decoder of Qwen2-VL and Qwen2.5-VL: Qwen2's, with M-RoPE."""

from functools import cached_property

from manymodal.backends.rope import Rope
from manymodal.layers.llama import Llama, Variant
from manymodal.layers.rotary import rope_from_config, with_sections

_SECTIONS = (16, 24, 24)


class Qwen2Vl(Llama):
    model_types = ("qwen2_vl_text", "qwen2_5_vl_text")

    def variant(self) -> Variant:
        return Variant(qkv_bias=True)

    def missing_rope_feature(self) -> str | None:
        if self.config.rope_parameters.get("mrope_interleaved"):
            return "interleaved M-RoPE in this decoder"
        if 2 * sum(self._sections) != self.head_size:
            return f"an mrope_section of {list(self._sections)} for heads of {self.head_size}"
        return super().missing_rope_feature()

    @property
    def _sections(self) -> tuple[int, ...]:
        return tuple(self.config.rope_parameters.get("mrope_section", _SECTIONS))

    @cached_property
    def shared_rope(self) -> Rope:
        return with_sections(rope_from_config(self.config, self.head_size), self._sections)
