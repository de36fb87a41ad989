"""The ways in which a query and a document become one input."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

from manymodal.core.embedding import TypedIds
from manymodal.core.errors import Unsupported
from manymodal.core.rerank import ScoreRequest
from manymodal.families.embedding.template import PROBE, InputTemplate
from manymodal.tokenizing.tokenizer import Tokenizer


class Piece(NamedTuple):
    """A query or a document, of which only some tokens may be kept."""

    text: str
    ids: Sequence[int]  # of the whole text
    kept: int
    side: Literal["left", "right"]  # the end that is cut off

    @property
    def is_cut(self) -> bool:
        return self.kept < len(self.ids)

    def at_most(self, tokens: int | None) -> "Piece":
        return self if tokens is None else self._replace(kept=min(self.kept, tokens))

    def kept_ids(self) -> Sequence[int]:
        return self.ids[: self.kept] if self.side == "right" else self.ids[len(self.ids) - self.kept :]

    def kept_text(self, tokenizer: Tokenizer) -> str:
        if not self.is_cut:
            return self.text
        starts = [*tokenizer.offsets_in(self.text, self.ids, add_special_tokens=False), len(self.text)]
        return self.text[: starts[self.kept]] if self.side == "right" else self.text[starts[-1 - self.kept] :]


def longest_first(query: Piece, document: Piece, room: int) -> tuple[Piece, Piece]:
    """As tokenizers cuts a pair: the longer gives way, until both have half."""
    if query.kept > document.kept:
        return longest_first(document, query, room)[::-1]
    query = query.at_most(room // 2)
    return query, document.at_most(room - query.kept)


class PairFormat(ABC):
    def __init__(self, tokenizer: Tokenizer, prompt: str, *, takes_prompts: bool) -> None:
        """`prompt` is the checkpoint's default instruction."""
        self._tokenizer, self._prompt, self._takes_prompts = tokenizer, prompt, takes_prompts

    def query_prefix(self, request: ScoreRequest) -> str:
        """Refuses the options that this format has no place for."""
        if request.template_variables:
            raise Unsupported("This model has no score template to take variables.", "chat_template_kwargs")
        if request.instruction and not self._takes_prompts:
            raise Unsupported("This model takes no instruction. Leave it out.", "instruction")
        return request.instruction or self._prompt

    @abstractmethod
    def join(self, query: Piece, document: Piece, request: ScoreRequest) -> Sequence[int]: ...


class TokenizerPair(PairFormat):
    """With the tokenizer's own special tokens and token types, as in [CLS] query [SEP] document [SEP]."""

    def __init__(self, tokenizer: Tokenizer, prompt: str, *, takes_prompts: bool, has_types: bool) -> None:
        super().__init__(tokenizer, prompt, takes_prompts=takes_prompts)
        sample = tokenizer.backend.encode("a", "b")
        has_types = has_types and "token_type_ids" in tokenizer.pretrained.model_input_names
        # A special token's id or a text's number, with its token type.
        self._layout: list[tuple[int, int | None, int]] = []
        for token_id, text, kind in zip(sample.ids, sample.sequence_ids, sample.type_ids, strict=True):
            if text is None or not self._layout or self._layout[-1][1] != text:
                self._layout.append((token_id, text, kind if has_types else 0))

    def join(self, query: Piece, document: Piece, request: ScoreRequest) -> Sequence[int]:
        ids: list[int] = []
        types: list[int] = []
        for token_id, text, kind in self._layout:
            ids += [token_id] if text is None else (query, document)[text].kept_ids()
            types += [kind] * (len(ids) - len(types))
        return TypedIds(ids, types)


class Concatenation(PairFormat):
    """vLLM's way with a language model that has no template. Its clients write the control tokens themselves."""

    def join(self, query: Piece, document: Piece, request: ScoreRequest) -> Sequence[int]:
        text = query.kept_text(self._tokenizer) + document.kept_text(self._tokenizer)
        return self._tokenizer.encode(text, add_special_tokens=True)


class ScoreTemplate(PairFormat):
    """A chat template over the roles query and document. An instruction is its variable, or else a system message."""

    def __init__(self, tokenizer: Tokenizer, prompt: str, template: InputTemplate, *, framed: bool) -> None:
        """If it is `framed`, the tokenizer's special tokens go round it, where it does not write them itself."""
        pair = [("query", "a"), ("document", "b")]
        self._has_variable = PROBE in template.probe(pair, {"instruction": PROBE})
        takes_prompts = self._has_variable or PROBE in template.probe([("system", PROBE), *pair])
        super().__init__(tokenizer, prompt, takes_prompts=takes_prompts)
        self._template = template
        (opening, closing), sample = tokenizer.frame if framed else ([], []), template.encode(pair)
        self._opening = [] if sample[: len(opening)] == opening else opening
        self._closing = [] if sample[-len(closing) :] == closing else closing

    def query_prefix(self, request: ScoreRequest) -> str:
        if request.instruction and not self._takes_prompts:
            raise Unsupported("This model's score template has no place for an instruction.", "instruction")
        return ""

    def join(self, query: Piece, document: Piece, request: ScoreRequest) -> Sequence[int]:
        variables, system = dict(request.template_variables), request.instruction or self._prompt
        if request.instruction and self._has_variable:
            variables["instruction"], system = request.instruction, ""
        turns = [("query", query.kept_text(self._tokenizer)), ("document", document.kept_text(self._tokenizer))]
        ids = self._template.encode([("system", system), *turns] if system else turns, variables)
        return [*self._opening, *ids, *self._closing]
