"""Gives sequences their recurrent states, and keeps some as snapshots of a prefix. Integers only.

A step reads one state and writes another, so a snapshot is just a state that is published instead of used again.
It costs no copy, but a step has to end where it is wanted.
"""

from bisect import bisect_left
from collections.abc import Iterable

from manymodal.backends.cache import BLOCK_TOKENS, STATES_PER_SEQUENCE
from manymodal.engines.batched.block_pool import BlockPool
from manymodal.engines.batched.sequence import Sequence

_REWRITTEN_TAIL = 8  # tokens that open the reply, such as <think>, and that a template leaves out of the next turn
_WORTH_A_STEP = 2 * BLOCK_TOKENS


def _block_start(position: int) -> int:
    return position - position % BLOCK_TOKENS


def _key(sequence: Sequence, position: int) -> bytes:
    return sequence.block_key(position // BLOCK_TOKENS - 1)


def _snapshot_points(sequence: Sequence) -> set[int]:
    """Where another prompt is likely to part from this one: the next turn, or another question about its media."""
    next_turn = max(sequence.prompt_length - _REWRITTEN_TAIL, BLOCK_TOKENS)  # a short prompt has no earlier place
    ends = [next_turn, *(span.end for span in sequence.media[-1:])]
    return {*map(_block_start, ends), *sequence.branch_points}


def _shared_length(one: Sequence, other: Sequence) -> int:
    both = range(min(one.reusable_blocks.stop, other.reusable_blocks.stop))
    return BLOCK_TOKENS * bisect_left(both, True, key=lambda index: one.block_key(index) != other.block_key(index))


class StateCache:
    def __init__(self, size: int) -> None:
        self.pool = BlockPool(size)
        self.max_sequences = size // STATES_PER_SEQUENCE

    def chunk_end(self, sequence: Sequence, end: int, neighbours: Iterable[Sequence]) -> int:
        """Brings it forward to where a snapshot is wanted, or to where one can be had for nothing."""
        start = sequence.computed
        for other in neighbours:
            if other is not sequence and other.computed == start:
                self._note_branch(sequence, start, _shared_length(sequence, other))
        if end < len(sequence.tokens) and _block_start(end) > start:
            end = _block_start(end)
        return min([end, *(point for point in _snapshot_points(sequence) if point > start)])

    def extend(self, sequence: Sequence, end: int) -> None:
        if end not in sequence.states:
            sequence.states[end] = self.pool.allocate()

    def commit(self, sequence: Sequence, end: int) -> None:
        self._let_go(sequence, [position for position in sequence.states if position < end])
        if end % BLOCK_TOKENS == 0:
            self.pool.publish(sequence.states[end], key := _key(sequence, end))
            # Of a reply, only the latest is of use.
            if end >= sequence.prompt_length and end not in _snapshot_points(sequence):
                if sequence.reply_snapshot != key:
                    self.pool.withdraw(sequence.reply_snapshot)
                sequence.reply_snapshot = key

    def resume(self, sequence: Sequence, ends: list[int]) -> int | None:
        """Moves it to the last of `ends` that has a snapshot. They are where it could go on from, but for that."""
        end = next((end for end in reversed(ends) if _key(sequence, end) in self.pool), None)
        self._note_branch(sequence, end or sequence.computed, ends[-1])
        if end:
            state = self.pool.share(_key(sequence, end))
            self.release(sequence)
            sequence.states[end] = state
            sequence.branch_points.add(end)
        return end

    def release(self, sequence: Sequence) -> None:
        self._let_go(sequence, list(sequence.states))

    @staticmethod
    def _note_branch(sequence: Sequence, start: int, shared: int) -> None:
        """A prefix that two prompts share, such as a system prompt, is likely to come a third time."""
        if shared - start >= _WORTH_A_STEP:
            sequence.branch_points.add(shared)

    def _let_go(self, sequence: Sequence, positions: list[int]) -> None:
        for position in positions:
            is_by_the_way = position < sequence.prompt_length and position not in _snapshot_points(sequence)
            self.pool.release([sequence.states.pop(position)], expendable=is_by_the_way)
