"""Tells a model's own token ids from OpenAI's, which LangChain sends by default whatever the model."""

from collections.abc import Sequence

from manymodal.tokenizing.tokenizer import Tokenizer

SEND_TEXT = "With LangChain, set check_embedding_ctx_length=False, so that it sends text."

# Of OpenAI's cl100k_base: its tokens of text, and those among them that are printable ASCII characters.
_OPENAI_TOKENS = 100_256
_OPENAI_CHARACTERS = 94


def why_not_own(ids: Sequence[int], tokenizer: Tokenizer) -> str | None:
    """None if the ids are recognisably this tokenizer's."""
    opening, closing = tokenizer.frame
    if not (frame := opening + closing):
        return "this model adds no special tokens by which its own could be told from another tokenizer's"
    end = len(ids) - len(closing)
    if end < len(opening) or [*ids[: len(opening)], *ids[end:]] != frame:
        around = ", ".join(map(str, [*opening, "...", *closing]))
        return f"they lack this model's special tokens, as in [{around}], so they may be another tokenizer's"
    if max(frame) >= _OPENAI_TOKENS or (len(frame) > 1 and max(frame) >= _OPENAI_CHARACTERS):
        return None
    # An ordinary text can have these at its ends: to OpenAI, 1 and 2 are a quotation mark and a hash.
    inner = list(ids[len(opening) : end])
    if tokenizer.encode(tokenizer.text_of(inner)) != inner:
        return "this model's tokenizer would not write their text so, so they may be another tokenizer's"
    return None
