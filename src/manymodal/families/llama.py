"""Text models in Llama's layout: Llama, SmolLM2, Mistral, and Qwen2, Qwen2.5 and Qwen3 with their MoE editions."""

from manymodal.backends.ops import Kernels
from manymodal.core.request import Chat
from manymodal.families.chat import Family
from manymodal.layers import llama
from manymodal.layers.decoder import BatchedModel
from manymodal.parsing.calls.reader import react_for
from manymodal.parsing.calls.syntax import CallSyntax
from manymodal.prompting.tools import with_react_tools
from manymodal.weights.store import Weights


class LlamaFamily(Family):
    def missing_batched_feature(self) -> str | None:
        return llama.missing_feature(self.config, self.context_length)

    def load_batched(self, weights: Weights, kernels: Kernels) -> BatchedModel:
        tied = self.config.tie_word_embeddings
        return BatchedModel(llama.load_decoder(self.config, weights, kernels, body="model", tied=tied))


class Qwen2Family(LlamaFamily):
    """Qwen2.5 has the same model type, and a template that knows tools. Qwen2 was trained on ReAct."""

    def call_syntax(self, chat: Chat) -> CallSyntax:
        return self._native_calls or react_for(chat)

    def with_tools_shown(self, chat: Chat) -> Chat:
        return chat if self._native_calls else with_react_tools(chat, self.controls.escape)
