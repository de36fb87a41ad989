"""A tokenizer as llguidance sees it."""

from collections.abc import Set

from llguidance import LLTokenizer, TokenizerWrapper

from manymodal.tokenizing.tokenizer import Tokenizer

_LONGEST_PIECE = 32
_BYTES_LOOKED_AT = 256


class Vocabulary:
    """Grammars work on the very bytes that the reply will show, so a marker such as <tool_call> is text to them.

    llguidance's end token is one past the model's own ids, since which of those end a reply varies by request.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, hidden_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self.size = self.eos_token_id = size
        self.tokens = [b"" if i in hidden_ids else tokenizer.piece(i) for i in range(size)] + [b"<end>"]
        self.special_token_ids = [size]
        self._id_of = {piece: token_id for token_id, piece in enumerate(self.tokens[:size]) if piece}
        self.markers = [i for i in tokenizer.added if i < size and len(self.tokens[i]) > 1]
        self.compiled = LLTokenizer(TokenizerWrapper(self))  # holds the GIL, for about 3 ms a thousand tokens

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text: the tokenizer's own, unless it would add or change something.

        llguidance asks at every step for all the text that is forced, but uses only its first token.
        """
        if len(text) > _BYTES_LOOKED_AT:
            text = text[:_BYTES_LOOKED_AT].decode(errors="ignore").encode()
        decoded = text.decode(errors="replace")
        for ids in (self._tokenizer.encode(decoded), self._after_a_line_break(decoded)):
            if all(i < self.size and self.tokens[i] for i in ids) and b"".join(self.tokens[i] for i in ids) == text:
                return ids
        return self._longest_pieces(text)

    def _after_a_line_break(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text's first word."""
        return self._tokenizer.encode(f"\n{text}")[len(self._tokenizer.encode("\n")) :]

    def _longest_pieces(self, text: bytes) -> list[int]:
        ids, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + _LONGEST_PIECE), start, -1)
            if (end := next((end for end in ends if text[start:end] in self._id_of), None)) is None:
                break
            ids.append(self._id_of[text[start:end]])
            start = end
        return ids
