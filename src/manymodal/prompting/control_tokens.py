"""Keeps typed text from becoming control tokens, without changing how any other text is tokenized.

Before the template runs, `escape` swaps each control token's spelling for a run of digits that no client can guess.
Whatever control tokens are in the rendered prompt are then the template's own, and `encode` puts the spellings back
as ordinary text.
"""

import copy
import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken

from manymodal.core.errors import LoadError
from manymodal.parsing.lexemes import MARKER
from manymodal.tokenizing.tokenizer import Tokenizer
from manymodal.tokenizing.turns import in_turn

_BARRED_MARKER = re.compile("<[|\uff5c].+[|\uff5c]>")
_ABOUT_TOOLS_OR_REASONING = re.compile("tool|function.?call|think", re.IGNORECASE)


def _steers(spelling: str, template_source: str) -> bool:
    """Some vocabularies also add ordinary tags, such as HTML's."""
    is_marker = spelling[0] in "<[" or bool(MARKER.fullmatch(spelling))
    return is_marker and (spelling in template_source or bool(_ABOUT_TOOLS_OR_REASONING.search(spelling)))


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _secret_digits() -> str:
    """Digits come through a template's filters (tojson, trim, upper) unchanged."""
    return str(10**30 + secrets.randbelow(10**30))


def _respelled(token: Any, spelling: str, *, special: bool) -> AddedToken:
    return AddedToken(spelling, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized, special=special)


class Verbatim(str):
    """Text of our own within a message, whose markers stay live. Any client's text in it is escaped already."""


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template_source: str, typable: Collection[str] = ()) -> None:
        self._tokenizer = tokenizer
        # Markers such as <tool_call> steer the model although they are not flagged special.
        self._id_of = {
            token.content: token_id
            for token_id, token in tokenizer.added.items()
            if token_id in tokenizer.special_ids
            or _BARRED_MARKER.fullmatch(token.content)
            or _steers(token.content, template_source)
        }
        self._ids = set(self._id_of.values()) - {tokenizer.pretrained.unk_token_id}
        self._ids |= {tokenizer.pretrained.eos_token_id} & set(self._id_of.values())  # it may double as unknown
        self._controls = _any_of(self._id_of)
        guarded = {spelling: token_id for spelling, token_id in self._id_of.items() if spelling not in typable}
        self._guarded = _any_of(guarded)
        self._specials = _any_of(spelling for spelling, i in guarded.items() if i in tokenizer.special_ids)
        secret = _secret_digits()
        self.escapes = {spelling: f"{secret}{token_id:08}" for spelling, token_id in guarded.items()}
        self._escaped = re.compile(rf"{secret}(\d{{8}})")

    def escape(self, value: Any) -> Any:
        """Escape every string in a JSON value, keys included."""
        if isinstance(value, str):
            return self._guarded.sub(lambda match: self.escapes[match[0]], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def escape_reply(self, text: str) -> str:
        """Markers such as <think> reach clients as text, so in a replayed reply they are the model's own."""
        return self._specials.sub(lambda match: self.escapes[match[0]], text)

    def unescape(self, text: str) -> str:
        return self._escaped.sub(lambda match: self._tokenizer.added[int(match[1])].content, text)

    def encode(self, rendered: str) -> list[int]:
        if not self._escaped.search(rendered):
            ids = self._tokenizer.encode(rendered)
            # More would mean that normalisation turned a lookalike into the real thing.
            written = sum(self._id_of[spelling] in self._ids for spelling in self._controls.findall(rendered))
            if sum(token_id in self._ids for token_id in ids) <= written:
                return ids
        return self._encode_with_aliases(rendered) if self._tokenizer.backend else self._encode_in_pieces(rendered)

    def encode_as_text(self, text: str) -> list[int]:
        return self.encode(self.escape(text))

    def id_of(self, spelling: str) -> int:
        if spelling not in self._id_of:
            raise LoadError(f"The tokenizer lacks the token {spelling}.")
        return self._id_of[spelling]

    @cached_property
    def _aliased(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """A copy of the tokenizer in which control tokens answer only to secret names."""
        backend, secret = copy.deepcopy(self._tokenizer.backend), _secret_digits()
        tokens = {token_id: self._tokenizer.added[token_id] for token_id in self._id_of.values()}
        alias_of = {token.content: f"<{secret}{token_id}>" for token_id, token in tokens.items()}
        backend.add_special_tokens([_respelled(token, token.content, special=True) for token in tokens.values()])
        backend.add_tokens([_respelled(token, alias_of[token.content], special=False) for token in tokens.values()])
        backend.encode_special_tokens = True  # that is, as ordinary text
        real_id = {backend.token_to_id(alias): self._id_of[spelling] for spelling, alias in alias_of.items()}
        return backend, alias_of, real_id

    def _encode_with_aliases(self, rendered: str) -> list[int]:
        backend, alias_of, real_id = self._aliased
        text = self.unescape(self._controls.sub(lambda match: alias_of[match[0]], rendered))
        ids = []
        for token_id in in_turn(text, lambda: backend.encode_batch_fast([text], add_special_tokens=False)[0].ids):
            if token_id in self._ids:  # a Unigram vocabulary can match a whole spelling by itself
                spelling = self._tokenizer.added[token_id].content
                ids += [piece.id for char in spelling for piece in backend.model.tokenize(char)]
            else:
                ids.append(real_id.get(token_id, token_id))
        return ids

    def _encode_in_pieces(self, rendered: str) -> list[int]:
        ids: list[int] = []
        pretrained = self._tokenizer.pretrained
        for index, piece in enumerate(re.split(f"({self._controls.pattern})", rendered)):
            if index % 2:
                ids.append(self._id_of[piece])
            else:
                ids += pretrained.encode(self.unescape(piece), add_special_tokens=False, split_special_tokens=True)
        return ids
