"""The chat template in which a checkpoint wraps a text to embed, or a query and a document to score."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import InvalidRequest
from manymodal.prompting.control_tokens import ControlTokens
from manymodal.prompting.template_sources import template_sources
from manymodal.tokenizing.tokenizer import Tokenizer

Turns = Sequence[tuple[str, str]]  # roles and texts

PROBE = "probe0text"
_RESERVED = {"messages", *inspect.signature(render_jinja_template).parameters} - {"add_generation_prompt"}


class InputTemplate:
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Mapping[str, Any], roles: Sequence[str]
    ) -> None:
        """`settings` are those of sentence_bert_config.json, and `roles` those of an input's messages."""
        self._variables = dict((settings.get("processing_kwargs") or {}).get("chat_template", {}))
        sources, name = template_sources(checkpoint, tokenizer), self._variables.pop("chat_template", "default")
        self.source = sources.get("default" if checkpoint.has_given_template else name, "")
        self._controls = ControlTokens(tokenizer, self.source)
        self._special_tokens = tokenizer.pretrained.special_tokens_map
        stated = settings.get("modality_config", {}).get("message", {}).get("format")
        self._as_parts = stated == "structured"
        if stated not in ("flat", "structured"):
            self._as_parts = not self._shows(roles)
        self.shows_every_role = self._shows(roles)

    def _shows(self, roles: Sequence[str]) -> bool:
        shown = self.probe([(role, f"{PROBE}{role}") for role in roles])
        return all(f"{PROBE}{role}" in shown for role in roles)

    def probe(self, turns: Turns, variables: Mapping[str, Any] | None = None) -> str:
        """Empty if the template fails."""
        try:
            return self._render(turns, variables or {})
        except InvalidRequest:
            return ""

    def encode(self, turns: Turns, variables: Mapping[str, Any] | None = None) -> list[int]:
        """Control tokens that a client has typed stay text."""
        return self._controls.encode(self._render(turns, variables or {}))

    def _render(self, turns: Turns, variables: Mapping[str, Any]) -> str:
        if reserved := sorted(variables.keys() & {*_RESERVED, *self._special_tokens}):
            raise InvalidRequest(f"chat_template_kwargs cannot set '{reserved[0]}'.", "chat_template_kwargs")
        escape = self._controls.escape
        messages = [
            {"role": role, "content": [{"type": "text", "text": escape(text)}] if self._as_parts else escape(text)}
            for role, text in turns
        ]
        named = self._special_tokens | self._variables | escape(dict(variables))
        try:
            return render_jinja_template([messages], chat_template=self.source, **named)[0][0]
        except Exception as error:
            reason = self._controls.unescape(str(error))[:300]
            raise InvalidRequest(f"The model's chat template refused this input: {reason}") from error
