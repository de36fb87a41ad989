"""Tokenizes a text that no context bounds, in bounded memory."""

import torch

from manymodal.core.errors import InvalidRequest
from manymodal.loading.hardware import free_memory
from manymodal.media.allowance import DECODING
from manymodal.tokenizing.stretches import STRETCH_CHARACTERS, stretches
from manymodal.tokenizing.tokenizer import Tokenizer
from manymodal.tokenizing.turns import MEMORY_A_BYTE

UNBROKEN_BYTES = 2_000_000


def encode_long(text: str, tokenizer: Tokenizer, *, add_special_tokens: bool) -> list[int]:
    opening, closing = tokenizer.frame if add_special_tokens else ([], [])
    ids = list(opening)
    for stretch in stretches(text, tokenizer):
        is_usual = len(stretch) <= 2 * STRETCH_CHARACTERS
        ids += tokenizer.encode(stretch) if is_usual else _encode_unbroken(stretch, tokenizer)
    ids += closing
    return ids


def _encode_unbroken(text: str, tokenizer: Tokenizer) -> list[int]:
    if (size := len(text.encode())) > UNBROKEN_BYTES:
        reason = f"The prompt has {size:,} bytes with no break between words; the limit is {UNBROKEN_BYTES:,}."
        raise InvalidRequest(f"{reason} Send it in parts.", "prompt")
    with DECODING.reserved(memory := size * MEMORY_A_BYTE):
        if memory > free_memory(torch.device("cpu")):  # the tokenizer would abort the process
            raise InvalidRequest("The server has too little memory for this prompt. Send it in parts.", "prompt")
        return tokenizer.encode(text)
