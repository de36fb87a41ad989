"""Qwen3-Next's decoder by itself, and with Qwen3-VL's pictures and video."""

from manymodal.families.chat import Family
from manymodal.families.qwen3_next.decoder import Qwen3Next
from manymodal.families.qwen3_vl.family import Qwen3VlFamily
from manymodal.layers.model import Architecture


class Qwen3NextFamily(Family):
    """Qwen3.5 too, where it is served for text alone."""

    unused_tensors = (r"^model\.visual\.",)

    def own_architecture(self) -> Architecture:
        tied = self.config.tie_word_embeddings or self.text_config.tie_word_embeddings
        return Qwen3Next(self.text_config, self.context_length, bodies=("model", "model.language_model"), tied=tied)


class Qwen35Family(Qwen3VlFamily):
    decoder_class = Qwen3Next
