"""Text models in Llama's layout: Llama, SmolLM2, Mistral, and Qwen2, Qwen2.5 and Qwen3 with their MoE editions."""

from manymodal.families.base import Family
from manymodal.kernels.interface import Kernels
from manymodal.nn import llama
from manymodal.nn.decoder import BatchedModel
from manymodal.nn.weights import Weights


class LlamaFamily(Family):
    def missing_batched_feature(self) -> str | None:
        return llama.missing_feature(self.config, self.context_length)

    def load_batched(self, weights: Weights, kernels: Kernels) -> BatchedModel:
        tied = self.config.tie_word_embeddings
        return BatchedModel(llama.load_decoder(self.config, weights, kernels, body="model", tied=tied))
