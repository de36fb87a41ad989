"""The prompt of a completion, which gets no chat template."""

from dataclasses import replace

from manymodal.core.infill import Infill
from manymodal.core.prompt import Echo, Prompt
from manymodal.core.request import RawPrompt
from manymodal.families.defaults import check_token_ids
from manymodal.families.prompt_cut import PromptCut
from manymodal.tokenizing.infill import infill_ids
from manymodal.tokenizing.tokenizer import Tokenizer


def build_raw(raw: RawPrompt, tokenizer: Tokenizer, vocabulary: int, cut: PromptCut | None = None) -> Prompt:
    text = raw.content if isinstance(raw.content, str) else None
    if not isinstance(raw.content, str):
        check_token_ids(raw.content, vocabulary, "prompt")
    opening, closing = tokenizer.frame if text is not None and raw.add_special_tokens else ([], [])
    if isinstance(raw, Infill):
        before = tokenizer.encode(raw.content) if isinstance(raw.content, str) else list(raw.content)
        filled, ends = infill_ids(before, raw.suffix, tokenizer)
        return Prompt([*opening, *filled], end_ids=frozenset(end for end in ends if end < vocabulary))
    ids = raw.content
    if isinstance(ids, str):
        enough = tokenizer.enough_of(ids, cut.tokens, from_end=cut.side == "left") if cut else ids
        ids = tokenizer.encode(enough, add_special_tokens=raw.add_special_tokens)
    prompt = cut.applied(Prompt(ids), "prompt", len(opening), len(closing)) if cut else Prompt(ids)
    if not raw.echo:
        return prompt
    if text is None or prompt.notices:
        return replace(prompt, echo=Echo(*tokenizer.decode(prompt.token_ids)))
    return Prompt(ids, echo=Echo(text, tokenizer.offsets_in(text, ids, add_special_tokens=raw.add_special_tokens)))
