"""Qwen's first generation: a tiktoken vocabulary, ChatML within a window, and NTK by prompt length."""

import math
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from manymodal.core.call_syntax import CallSyntax
from manymodal.core.checkpoint import ConfigValues
from manymodal.core.engine import Engine
from manymodal.core.errors import Unsupported
from manymodal.core.events import Event
from manymodal.core.prompt import Prompt
from manymodal.core.request import Chat, Request
from manymodal.core.sampling import Sampling
from manymodal.families.chat import Family
from manymodal.families.qwen1.decoder import Qwen1
from manymodal.layers.model import Architecture
from manymodal.parsing.calls.known import react_for
from manymodal.parsing.events import trimmed
from manymodal.prompting.own_format import refuse_template_features
from manymodal.prompting.react import Exchange, fold, with_instruction
from manymodal.tokenizing.tiktoken_file import load_tiktoken, split_pattern
from manymodal.tokenizing.tokenizer import Tokenizer

_START, _END = "<|im_start|>", "<|im_end|>"
_SPECIALS = ["<|endoftext|>", _START, _END, *(f"<|extra_{index}|>" for index in range(205))]


class Qwen1Family(Family):
    runs_on_vllm = False
    auto_model_class = None

    def read_config(self) -> Any:
        return ConfigValues(**self.checkpoint.config)

    def load_tokenizer(self) -> Tokenizer:
        path = self.checkpoint.folder / "qwen.tiktoken"
        return load_tiktoken(path, split_pattern(r"\p{N}"), lambda first_id: _SPECIALS, nfc=True)

    def template_sources(self) -> dict[str, str]:
        return {}

    @property
    def chats_about_text(self) -> bool:
        return self.generation_config.get("chat_format", "chatml") == "chatml"

    def build_inputs(self, request: Request) -> Prompt:
        prompt = super().build_inputs(request)
        if not self.config.use_dynamic_ntk:
            return prompt
        doublings = math.ceil(math.log2(len(prompt.token_ids) / self.config.seq_length) + 1)
        return replace(prompt, ntk_alpha=max(1.0, 2.0**doublings - 1))

    def build_generate_kwargs(self, request: Request, prompt: Prompt) -> Sampling:
        sampling = super().build_generate_kwargs(request, prompt)
        if not isinstance(request.input, Chat):
            return sampling
        ends = set() if request.options.ignore_eos else {self.controls.id_of(_START), self.controls.id_of(_END)}
        return replace(sampling, stop_token_ids=sampling.stop_token_ids | ends)

    def build_streaming_iter(self, engine: Engine, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[Event, None]:
        events = super().build_streaming_iter(engine, prompt, sampling)
        return trimmed(events) if prompt.opens_reply and not sampling.reading.formatted else events

    def call_syntax(self, chat: Chat) -> CallSyntax:
        return react_for(chat)

    def with_tools_shown(self, chat: Chat) -> Chat:
        return chat  # where the instruction goes depends on the window

    def build_chat(self, chat: Chat) -> Prompt:
        if not self.chats_about_text:
            raise Unsupported("This is a base model. Send it a prompt at /v1/completions.", "messages")
        refuse_template_features(chat)
        system, exchanges = fold(chat)
        *earlier, last = exchanges
        if last.answer is not None:
            return self._continue_answer(chat, system, exchanges)

        opening = self._turn("system", system)
        if chat.tools and earlier:
            earlier[-1] = replace(earlier[-1], question=with_instruction(chat.tools, earlier[-1].question))
        kept = self._within_window(len(opening), earlier)
        # The instruction must not leave with the exchange that carried it.
        question = with_instruction(chat.tools, last.question) if chat.tools and not kept else last.question
        newline = self.tokenizer.encode("\n")
        ids = [*opening, *(token for pair in kept for token in pair), *newline, *self._turn("user", question)]
        ids += [*newline, *self._turn("assistant", "")[:-1]]
        dropped = sum(exchange.messages for exchange in earlier[: len(earlier) - len(kept)])
        return Prompt(ids, opens_reply=True, dropped_turns=dropped)

    def _turn(self, role: str, text: str) -> list[int]:
        parts = (token for part in (role, "\n", text) for token in self.controls.encode_as_text(part))
        return [self.controls.id_of(_START), *parts, self.controls.id_of(_END)]

    def _within_window(self, used: int, exchanges: list[Exchange]) -> list[list[int]]:
        """The tokens of the newest exchanges that fit."""
        window, newline = self.generation_config.get("max_window_size") or math.inf, self.tokenizer.encode("\n")
        kept = []
        for exchange in reversed(exchanges):
            question, answer = self._turn("user", exchange.question), self._turn("assistant", exchange.answer or "")
            pair = [*newline, *question, *newline, *answer]
            if (used := used + len(pair)) >= window:
                break
            kept.append(pair)
        return kept[::-1]

    def _continue_answer(self, chat: Chat, system: str, exchanges: list[Exchange]) -> Prompt:
        """The makers encode this prompt as one text, and apply no window to it."""
        if chat.tools:
            exchanges[-1].question = with_instruction(chat.tools, exchanges[-1].question)
        turns = [("system", system)]
        for exchange in exchanges:
            turns += [("user", exchange.question), ("assistant", exchange.answer or "")]
        text = f"{_END}\n".join(f"{_START}{role}\n{self.controls.escape(content)}" for role, content in turns)
        return Prompt(self.controls.encode(text))

    def own_architecture(self) -> Architecture:
        return Qwen1(self.config)
