"""Follows one choice through its reasoning and its grammar, and says which tokens may come next."""

from collections import deque
from collections.abc import Callable, Mapping, Set
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from manymodal.constraints.cache import Grammar, GrammarCache
from manymodal.constraints.matcher import Matcher
from manymodal.constraints.vocabulary import Vocabulary
from manymodal.core.errors import InvalidRequest
from manymodal.core.reply_structure import ReasoningMarkers, ReplyStructure
from manymodal.core.sampling import TokenMask
from manymodal.parsing.reasoning import ReasoningSplitter
from manymodal.tokenizing.tokenizer import utf8_stream


@dataclass(frozen=True)
class Rules:
    """A compiled constraint. The grammar covers the answer, and the budget the reasoning before it."""

    vocabulary: Vocabulary
    structure: ReplyStructure
    grammar: Grammar | None = None
    reasoning_budget: int | None = None
    ends_after_calls: bool = False
    after_budget: Grammar | None = None  # for a model that could begin to reason again

    def start(self, stop_token_ids: Set[int]) -> "RulesGuide":
        return RulesGuide(self, stop_token_ids)

    def as_json(self) -> dict[str, Any]:
        return {
            "reasoning": self.structure.reasoning,
            "markers": asdict(self.structure.markers),
            "formatted": self.structure.formatted,
            "after_budget": self.after_budget and self.after_budget.source,
            "grammar": self.grammar and self.grammar.source,
            "reasoning_budget": self.reasoning_budget,
            "ends_after_calls": self.ends_after_calls,
        }

    @classmethod
    def from_json(cls, described: Mapping[str, Any], grammars: GrammarCache) -> "Rules":
        """Rules that another process has compiled and found sound."""
        markers = ReasoningMarkers(**described["markers"])
        structure = ReplyStructure(described["reasoning"], formatted=described["formatted"], markers=markers)
        grammar, after = (described[key] and grammars.trusted(described[key]) for key in ("grammar", "after_budget"))
        budget, ends_after_calls = described["reasoning_budget"], described["ends_after_calls"]
        return cls(grammars.vocabulary(), structure, grammar, budget, ends_after_calls, after)


class RulesGuide:
    def __init__(self, rules: Rules, stop_token_ids: Set[int]) -> None:
        self._rules = rules
        self._vocabulary = vocabulary = rules.vocabulary
        self._matcher = rules.grammar.start() if rules.grammar else None
        self._ends = [token_id for token_id in stop_token_ids if not vocabulary.tokens[token_id]]
        self._stops = list(stop_token_ids)
        self._splitter = ReasoningSplitter(rules.structure)
        self._utf8 = utf8_stream()
        self._forced: deque[int] = deque()
        # The tokens that would still open the reasoning, with and without the whitespace before it.
        opener, may_open = rules.structure.markers.opener, rules.grammar and rules.structure.reasoning == "may_open"
        self._openings = [vocabulary(text.encode()) for text in {opener, opener.lstrip()}] if may_open else []
        self._enforce_budget()

    @property
    def _answering(self) -> bool:
        return self._splitter.state != "inside" and not self._forced

    @property
    def satisfied(self) -> bool:
        return self._matcher is None or self._matcher.is_accepting()

    @property
    def exhausted(self) -> bool:
        matcher = self._matcher
        return bool(matcher and self._answering and matcher.is_stopped() and not matcher.is_error())

    def banned(self, favourite: Callable[[], int]) -> TokenMask | None:
        if self._forced:
            return self._all_but([self._forced[0]])
        if self._matcher is None:
            return None
        if not self._answering:
            return None if self.satisfied else ~self._all_but(self._ends)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InvalidRequest(
                f"The constraint is too complex to enforce: {self._matcher.get_error().splitlines()[0][:300]}"
            )
        banned = np.unpackbits(~bits, count=self._vocabulary.size, bitorder="little").view(np.bool_)
        if np.count_nonzero(bits) == 1:
            self._allow_whole_markers(self._matcher, banned)
        if self.satisfied:
            banned[self._stops] = False
            # A model that wants to chat after its calls would otherwise be pressed into one call after another.
            if self._rules.ends_after_calls and self._ends and banned[favourite()]:
                return self._all_but(self._ends)
        # Set against only the few tokens that a grammar allows, reasoning would win far too often.
        if self._openings and [wanted := favourite()] in [opening[:1] for opening in self._openings]:
            banned[wanted] = False
        if banned.all():
            raise InvalidRequest("The constraint has reached a point where none of the model's tokens can follow.")
        return banned

    def accept(self, token_id: int) -> None:
        was_answering, was_inside = self._answering, self._splitter.state == "inside"
        if self._forced:
            self._forced.popleft()
        _, answer = self._splitter.feed(self._utf8.decode(self._vocabulary.tokens[token_id]))
        may_open = self._splitter.state == "undecided"
        self._openings = [rest for first, *rest in self._openings if first == token_id and rest and may_open]
        if self._splitter.state == "inside":
            if not was_inside and self._rules.grammar:  # the grammar starts afresh after the reasoning
                self._matcher = self._rules.grammar.start()
            self._enforce_budget()
        elif self._matcher and was_answering:
            if self._openings and not self._matcher.validate_tokens([token_id]):  # only reasoning can follow it
                self._forced = deque(self._openings[0])
            else:
                self._matcher.consume_token(token_id)
        elif self._matcher and answer:  # the token that ended the reasoning began the answer
            self._matcher.consume_tokens(self._vocabulary(answer.encode()))
        elif self._matcher and was_inside:
            self._force_unfinished()

    def _allow_whole_markers(self, matcher: Matcher, banned: TokenMask) -> None:
        """Where two markers begin alike, llguidance forces that beginning, which no model would spell by itself."""
        tokens = self._vocabulary.tokens
        forced = tokens[int(banned.argmin())]
        for marker in self._vocabulary.markers:
            if banned[marker] and tokens[marker].startswith(forced) and matcher.validate_tokens([marker]):
                banned[marker] = False

    def _enforce_budget(self) -> None:
        budget, splitter = self._rules.reasoning_budget, self._splitter
        if budget is not None and splitter.state == "inside" and splitter.pieces >= budget and not self._forced:
            self._force_unfinished()
            if self._rules.after_budget:
                self._matcher = self._rules.after_budget.start()

    def _force_unfinished(self) -> None:
        self._forced = deque(self._vocabulary(self._splitter.unfinished.encode()))

    def _all_but(self, token_ids: list[int]) -> TokenMask:
        banned = np.ones(self._vocabulary.size, np.bool_)
        banned[token_ids] = False
        return banned
