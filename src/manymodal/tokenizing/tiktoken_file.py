"""Builds a tokenizer from a tiktoken vocabulary, whose other rules come only as code that we never run."""

import base64
from collections.abc import Callable, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from manymodal.core.errors import LoadError
from manymodal.tokenizing.tokenizer import BYTE_OF, Tokenizer

_SPELLING = {byte: char for char, byte in BYTE_OF.items()}


def split_pattern(digits: str) -> str:
    """The pattern that Qwen and GLM share, but for how many digits go together."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _read_ranks(path: Path) -> dict[str, int]:
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
        return {base64.b64decode(token).decode("latin-1").translate(_SPELLING): int(rank) for token, rank in lines}
    except (OSError, ValueError) as error:
        raise LoadError(f"{path} is missing, or is not a tiktoken vocabulary ({error}).") from error


def load_tiktoken(path: Path, pattern: str, specials: Callable[[int], Sequence[str]], *, nfc: bool) -> Tokenizer:
    """`specials` is given the first free id, and names the tokens from there on. The first of them ends a text."""
    ranks = _read_ranks(path)
    # tiktoken joins whichever neighbours make the lowest-ranked token, so every way to cut a token is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    backend = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    if nfc:
        backend.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    names = list(specials(len(ranks)))
    backend.add_special_tokens(names)
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=names[0]))
