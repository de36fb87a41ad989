"""Text models in Llama's layout: Llama, SmolLM2, Mistral, and Qwen2, Qwen2.5 and Qwen3 with their MoE editions."""

from typing import ClassVar

from manymodal.core.call_syntax import CallSyntax
from manymodal.core.request import Chat
from manymodal.families.chat import Family
from manymodal.layers.llama import Llama
from manymodal.layers.model import Architecture
from manymodal.parsing.calls.known import react_for
from manymodal.prompting.react import with_react_tools


class LlamaFamily(Family):
    architecture_class: ClassVar[type[Llama]] = Llama

    def own_architecture(self) -> Architecture:
        return self.architecture_class(self.config, self.context_length)


class Qwen2Family(LlamaFamily):
    """Qwen2.5 has the same model type, and a template that knows tools. Qwen2 was trained on ReAct."""

    def call_syntax(self, chat: Chat) -> CallSyntax:
        return self._own_calls or react_for(chat)

    def with_tools_shown(self, chat: Chat) -> Chat:
        return super().with_tools_shown(chat) if self._own_calls else with_react_tools(chat, self.controls.escape)
