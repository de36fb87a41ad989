"""Divides a long text into stretches whose tokens, end to end, are those of the whole."""

import re
from collections.abc import Iterator
from itertools import islice

from manymodal.tokenizing.tokenizer import Tokenizer

STRETCH_CHARACTERS = 65_536
_WORD_END = re.compile(r"(?<=\w)[ \u3002\uff0c]")  # Chinese has full stops and commas, but no spaces
_CONTEXT = 256
_TRIES = 4


def stretches(text: str, tokenizer: Tokenizer) -> Iterator[str]:
    """One is longer than usual where the text has no word's end at which the tokenizer starts afresh."""
    start = 0
    for target in range(STRETCH_CHARACTERS, len(text), STRETCH_CHARACTERS):
        ends = (found.start() for found in _WORD_END.finditer(text, target, target + STRETCH_CHARACTERS // 2))
        # SentencePiece writes a space of its own before a text, which then stands for the one that is left out.
        seams = ((end, resume) for end in islice(ends, _TRIES) for resume in {end, end + (text[end] == " ")})
        if seam := next((seam for seam in seams if _is_seamless(text, *seam, tokenizer)), None):
            yield text[start : seam[0]]
            start = seam[1]
    yield text[start:]


def _is_seamless(text: str, end: int, resume: int, tokenizer: Tokenizer) -> bool:
    first, last = max(0, end - _CONTEXT), end + _CONTEXT
    return tokenizer.encode(text[first:end]) + tokenizer.encode(text[resume:last]) == tokenizer.encode(text[first:last])
