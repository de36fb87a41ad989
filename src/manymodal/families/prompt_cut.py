"""Cuts a prompt to `truncate_prompt_tokens`."""

from dataclasses import dataclass, replace

from manymodal.core.errors import Unsupported
from manymodal.core.notices import Notice
from manymodal.core.options import Options
from manymodal.core.prompt import Prompt
from manymodal.tokenizing.cutting import cut
from manymodal.tokenizing.tokenizer import Tokenizer


@dataclass(frozen=True)
class PromptCut:
    tokens: int
    side: str

    @classmethod
    def of(cls, options: Options, context_length: int) -> "PromptCut | None":
        if not (asked := options.truncation):
            return None
        fits = options.max_tokens is not None and options.max_tokens < context_length
        reserved = options.max_tokens or 0 if fits else context_length // 4
        return cls(asked.tokens or context_length - reserved, asked.side)

    def applied(self, prompt: Prompt, subject: str, head: int, tail: int = 0) -> Prompt:
        if len(prompt.token_ids) <= self.tokens:
            return prompt
        notice = Notice("truncated", f"{subject} to {self.tokens} tokens")
        kept = cut(prompt.token_ids, self.tokens, self.side, head, tail)
        return replace(prompt, token_ids=kept, notices=(*prompt.notices, notice))

    def applied_to_chat(self, prompt: Prompt, tokenizer: Tokenizer) -> Prompt:
        if self.side == "right":
            reason = "A chat is cut only on the left, since its last tokens open the reply."
            raise Unsupported(reason, "truncation_side")
        if prompt.media and len(prompt.token_ids) > self.tokens:
            reason = "A chat that holds media is not cut by tokens. 'truncation': 'auto' drops its oldest turns."
            raise Unsupported(reason, "truncate_prompt_tokens")
        opening = tokenizer.frame[0]
        return self.applied(
            prompt, "messages", len(opening) if list(prompt.token_ids[: len(opening)]) == opening else 0
        )
