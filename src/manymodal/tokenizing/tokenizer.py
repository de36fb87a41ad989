"""A checkpoint's tokenizer, as text to ids and ids to bytes."""

import codecs
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from transformers import AutoTokenizer

from manymodal.core import limits
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.tokenizing.turns import in_turn

_SLICE_CHARACTERS = 100_000
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others as U+0100 onward."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


BYTE_OF = _byte_level_alphabet()
_ALPHABET = frozenset(BYTE_OF)


def utf8_stream() -> codecs.IncrementalDecoder:
    """Holds back a character until all its bytes have come."""
    return codecs.getincrementaldecoder("utf-8")("replace")


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        # Using the Rust tokenizer directly is thread-safe; transformers' wrapper reconfigures it on each call.
        self.backend: Any = getattr(pretrained, "backend_tokenizer", None)
        if self.backend:
            self.backend.no_truncation()
            self.backend.no_padding()
        self.added: dict[int, Any] = dict(pretrained.added_tokens_decoder)
        self.special_ids = frozenset(pretrained.all_special_ids) | {i for i, t in self.added.items() if t.special}
        self._byte_level = "ByteLevel" in str(getattr(self.backend, "decoder", ""))
        self._anchor = self.encode("a")[-1:]
        self._pieces: dict[int, bytes] = {}

    @classmethod
    def load(cls, checkpoint: Checkpoint, kind: Any = AutoTokenizer, **options: Any) -> "Tokenizer":
        # Another's is read beside its own config.json, by which transformers chooses the class.
        folder = other.resolve() if (other := checkpoint.other_tokenizer) else checkpoint.folder
        try:
            tokenizer = cls(kind.from_pretrained(folder, trust_remote_code=False, **options))
        except Exception as error:
            raise LoadError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
        # Without its files, transformers builds a tokenizer that knows only the special tokens.
        if set(tokenizer.encode("a 1")) <= tokenizer.special_ids:
            raise LoadError(f"{folder} has no tokenizer vocabulary, such as tokenizer.json.")
        return tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Special tokens' spellings are parsed, so this is not for text that a user typed into a chat."""
        return in_turn(text, lambda: self._encode(text, add_special_tokens))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if not self.backend:
            return self.pretrained.encode(text, add_special_tokens=add_special_tokens)
        # The batch call releases the GIL.
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def surely_exceeds(self, texts: Iterable[str], tokens: int) -> bool:
        """A vast text is sized up in slices first, which takes less memory."""
        texts = list(texts)
        if sum(map(len, texts)) > limits.PROMPT_CHARACTERS:
            return True
        text = "".join(texts)
        if len(text) <= _SLICE_CHARACTERS * 4:
            return False
        slices = (text[start : start + _SLICE_CHARACTERS] for start in range(0, len(text), _SLICE_CHARACTERS))
        counts = itertools.accumulate(len(self.encode(part)) for part in slices)
        return any(count > 2 * tokens for count in counts)

    def enough_of(self, text: str, tokens: int, *, from_end: bool) -> str:
        """One end of a vast text, with well over so many tokens, so that the rest need not be tokenized."""
        length = count = 0
        while count <= 2 * tokens and length + _SLICE_CHARACTERS < len(text):
            start = len(text) - length - _SLICE_CHARACTERS if from_end else length
            count += len(self.encode(text[start : start + _SLICE_CHARACTERS]))
            length += _SLICE_CHARACTERS
        if count <= 2 * tokens:
            return text
        return text[-length:] if from_end else text[:length]

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that it adds before a text, and after it."""
        bare, framed = self.encode("a"), self.encode("a", add_special_tokens=True)
        for start in range(len(framed)):
            if framed[start : start + len(bare)] == bare:
                return framed[:start], framed[start + len(bare) :]
        return [], []

    def id_of(self, spelling: str) -> int | None:
        """By its spelling in the vocabulary."""
        return self.backend.token_to_id(spelling) if self.backend else self.pretrained.get_vocab().get(spelling)

    @cached_property
    def ids_by_piece(self) -> Mapping[bytes, Sequence[int]]:
        found: dict[bytes, tuple[int, ...]] = {}
        for token_id in self.pretrained.get_vocab().values():
            piece = self.piece(token_id)
            found[piece] = (*found.get(piece, ()), token_id)
        return found

    def piece(self, token_id: int, *, first: bool = False) -> bytes:
        """A token's bytes. SentencePiece drops the leading space of a text's `first` token."""
        if first:
            return self._find_piece(token_id, after=[])
        if token_id not in self._pieces:
            self._pieces[token_id] = self._find_piece(token_id, after=self._anchor)
        return self._pieces[token_id]

    def _find_piece(self, token_id: int, after: list[int]) -> bytes:
        # SentencePiece vocabularies add runs of their space mark, which the decoder must turn into spaces.
        if token_id in self.added and (self._byte_level or token_id in self.special_ids):
            return self.added[token_id].content.encode()
        if self.backend:
            spelling = self.backend.id_to_token(token_id)
        else:
            spelling = self.pretrained.convert_ids_to_tokens(token_id) if token_id < len(self.pretrained) else None
        if spelling is None:  # embeddings often have more rows than the tokenizer has tokens
            return b""
        if self._byte_level and _ALPHABET.issuperset(spelling):
            return bytes(map(BYTE_OF.__getitem__, spelling))
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return self._decode([*after, token_id]).removeprefix(self._decode(after)).encode()

    def _decode(self, ids: list[int]) -> str:
        if self.backend:
            return self.backend.decode(ids, skip_special_tokens=False)
        return self.pretrained.decode(ids, clean_up_tokenization_spaces=False)

    def decode(self, ids: Iterable[int]) -> tuple[str, list[int]]:
        """The text, special tokens included, and each token's offset in it."""
        stream, parts, offsets, length = utf8_stream(), [], [], 0
        for index, token_id in enumerate(ids):
            offsets.append(length)
            parts.append(stream.decode(self.piece(token_id, first=index == 0)))
            length += len(parts[-1])
        return "".join(parts) + stream.decode(b"", final=True), offsets

    def text_of(self, ids: Iterable[int]) -> str:
        """As `decode`, without the memory that offsets take."""
        data = bytearray()
        for index, token_id in enumerate(ids):
            data += self.piece(token_id, first=index == 0)
        return data.decode(errors="replace")

    def offsets_in(self, text: str, ids: Sequence[int], *, add_special_tokens: bool) -> list[int]:
        """Where each of a text's tokens starts in it."""
        decoded, offsets = self.decode(ids)
        if decoded == text or not self.backend:
            return [min(offset, len(text)) for offset in offsets]
        # Tokens were added or the text was normalised, and only the tokenizer can say how they line up.
        spans = in_turn(
            text, lambda: self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets
        )
        return [start for start, _ in spans]
