"""Follows one choice through its reasoning and its grammar, and says which tokens may come next."""

from collections import deque
from collections.abc import Callable, Set
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from manymodal.constraints.cache import Grammar
from manymodal.constraints.vocabulary import Vocabulary
from manymodal.core.errors import InvalidRequest
from manymodal.core.reply_structure import ReplyStructure
from manymodal.core.sampling import TokenMask
from manymodal.parsing.reasoning import CLOSER, GAP, OPENER, ReasoningSplitter
from manymodal.tokenizing.tokenizer import utf8_stream


@dataclass(frozen=True)
class Rules:
    """A compiled constraint. The grammar covers the answer, and the budget the reasoning before it."""

    vocabulary: Vocabulary
    structure: ReplyStructure
    grammar: Grammar | None = None
    reasoning_budget: int | None = None
    ends_after_calls: bool = False

    def start(self, stop_token_ids: Set[int]) -> "RulesGuide":
        return RulesGuide(self, stop_token_ids)

    def as_json(self) -> dict[str, Any]:
        return {
            "structure": asdict(self.structure) | {"tools": ()},
            "grammar": self.grammar and self.grammar.source,
            "reasoning_budget": self.reasoning_budget,
            "ends_after_calls": self.ends_after_calls,
        }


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
        self._is_first = True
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
        if self.satisfied:
            banned[self._stops] = False
            # A model that wants to chat after its calls would otherwise be pressed into one call after another.
            if self._rules.ends_after_calls and self._ends and banned[favourite()]:
                return self._all_but(self._ends)
        # Set against only the few tokens that a grammar allows, reasoning would win far too often.
        may_think = self._is_first and self._splitter.state == "undecided"
        if may_think and self._vocabulary.tokens[wanted := favourite()] == OPENER.encode():
            banned[wanted] = False
        if banned.all():
            raise InvalidRequest("The constraint has reached a point where none of the model's tokens can follow.")
        return banned

    def accept(self, token_id: int) -> None:
        was_answering, self._is_first = self._answering, False
        if self._forced:
            self._forced.popleft()
        was_inside = self._splitter.state == "inside"
        _, answer = self._splitter.feed(self._utf8.decode(self._vocabulary.tokens[token_id]))
        if self._splitter.state == "inside":
            if was_answering and self._rules.grammar:  # the grammar starts afresh after the reasoning
                self._matcher = self._rules.grammar.start()
            self._enforce_budget()
        elif self._matcher and was_answering:
            self._matcher.consume_token(token_id)
        elif self._matcher and answer:  # the token that ended the reasoning began the answer
            self._matcher.consume_tokens(self._vocabulary(answer.encode()))
        elif self._matcher and was_inside:
            self._forced = deque(self._vocabulary(GAP.encode()))

    def _enforce_budget(self) -> None:
        budget, splitter = self._rules.reasoning_budget, self._splitter
        if budget is not None and splitter.state == "inside" and splitter.pieces >= budget and not self._forced:
            self._forced.extend(self._vocabulary(CLOSER.encode()))

    def _all_but(self, token_ids: list[int]) -> TokenMask:
        banned = np.ones(self._vocabulary.size, np.bool_)
        banned[token_ids] = False
        return banned
