"""The prompt of a completion, which gets no chat template."""

from manymodal.core.prompt import Echo, Prompt
from manymodal.core.request import RawPrompt
from manymodal.families.defaults import check_token_ids
from manymodal.tokenizing.tokenizer import Tokenizer


def build_raw(raw: RawPrompt, tokenizer: Tokenizer, vocabulary: int) -> Prompt:
    if not isinstance(raw.content, str):
        check_token_ids(raw.content, vocabulary, "prompt")
        return Prompt(raw.content, echo=Echo(*tokenizer.decode(raw.content)) if raw.echo else None)
    ids = tokenizer.encode(raw.content, add_special_tokens=raw.add_special_tokens)
    if not raw.echo:
        return Prompt(ids)
    offsets = tokenizer.offsets_in(raw.content, ids, add_special_tokens=raw.add_special_tokens)
    return Prompt(ids, echo=Echo(raw.content, offsets))
