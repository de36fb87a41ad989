"""Fill-in-the-middle prompts, in whichever of the common spellings a tokenizer has."""

from typing import NamedTuple

from manymodal.core.errors import Unsupported
from manymodal.tokenizing.tokenizer import Tokenizer


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False


_BAR, _LOW = "\uff5c", "\u2581"
_SPELLINGS = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen and CodeGemma
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite and Stable Code
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers(
        f"<{_BAR}fim{_LOW}begin{_BAR}>", f"<{_BAR}fim{_LOW}hole{_BAR}>", f"<{_BAR}fim{_LOW}end{_BAR}>"
    ),  # DeepSeek
    _Markers(f"{_LOW}<PRE>", f"{_LOW}<SUF>", f"{_LOW}<MID>"),  # Code Llama
    _Markers("<PRE>", "<SUF>", "<MID>"),
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
    _Markers("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
)
# What models write when the gap is filled. An instruction-tuned checkpoint seldom lists these among its end tokens.
_ENDS = (
    *("<|endoftext|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|repo_name|>", "<|fim_pad|>"),
    *(f"{_LOW}<EOT>", "<EOT>", f"<{_BAR}end{_LOW}of{_LOW}sentence{_BAR}>"),
)
_UNMERGED = "\u263a"


def _without_opening_space(text: str, tokenizer: Tokenizer) -> list[int]:
    """SentencePiece puts a space before a text, which the text after a gap never had in training."""
    anchor = tokenizer.encode(_UNMERGED)
    if not tokenizer.piece(anchor[0]).startswith(b" "):
        return tokenizer.encode(text)
    return tokenizer.encode(_UNMERGED + text)[len(anchor) :]


def infill_ids(before: list[int], after: str, tokenizer: Tokenizer) -> tuple[list[int], frozenset[int]]:
    """The prompt, with no start token, and the tokens that end its reply."""
    for markers in _SPELLINGS:
        spellings = [spelling for spelling in (markers.prefix, markers.suffix, markers.middle) if spelling]
        ids = [token_id for token_id in map(tokenizer.id_of, spellings) if token_id is not None]
        if len(ids) == len(spellings):
            prefix, suffix = [ids[0], *before], [ids[1], *_without_opening_space(after, tokenizer)]
            ends = [token_id for token_id in map(tokenizer.id_of, _ENDS) if token_id is not None]
            return [*(suffix + prefix if markers.suffix_first else prefix + suffix), *ids[2:]], frozenset(ids + ends)
    raise Unsupported(
        "This model's tokenizer has no fill-in-the-middle tokens. Leave 'suffix' out, or use a code model.", "suffix"
    )
