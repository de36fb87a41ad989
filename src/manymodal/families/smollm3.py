"""SmolLM3: a Llama in which some layers have no RoPE."""

from manymodal.backends.rope import Rope
from manymodal.families.llama import LlamaFamily
from manymodal.layers.llama import Llama


class SmolLm3(Llama):
    model_types = ("smollm3",)

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.config.no_rope_layers[index] else None  # there, 0 stands for none


class SmolLm3Family(LlamaFamily):
    architecture_class = SmolLm3
