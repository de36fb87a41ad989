"""Gives sequences their KV blocks, from a pool for each group of layers, and their states. Integers only."""

from collections.abc import Collection, Iterator, Mapping

from manymodal.backends.cache import BLOCK_TOKENS, NO_BLOCK, Window, blocks_for, first_visible
from manymodal.engines.batched.block_pool import BlockPool
from manymodal.engines.batched.sequence import Sequence
from manymodal.engines.batched.states import StateCache

# A follow-up may part from its prompt a little before the end, where a template opens the reply.
_PROMPT_TAIL = 4 * BLOCK_TOKENS


def _first_block(window: Window | None, position: int) -> int:
    return first_visible(window, position) // BLOCK_TOKENS


def _missing(sequence: Sequence, window: Window | None) -> int:
    """The blocks that it must be sure of, to get through the tokens that it has."""
    end = blocks_for(len(sequence.tokens))
    if window:
        at_once = window.size + sequence.longest_bidirectional_span
        end = min(end, _first_block(window, sequence.computed) + blocks_for(at_once) + 1)
    return max(end - len(sequence.block_tables[window]), 0)


def _is_likely_asked_again(sequence: Sequence, window: Window, index: int) -> bool:
    """Prefixes tend to end where a prompt did, or where one was reused before."""
    at_prompts_end = _first_block(window, max(sequence.prompt_length - _PROMPT_TAIL, 0)) <= index
    return index * BLOCK_TOKENS < (sequence.prompt_length if at_prompts_end else sequence.cached_tokens)


class PagedCache:
    def __init__(self, blocks: Mapping[Window | None, int], states: int = 0) -> None:
        self.pools = {window: BlockPool(count) for window, count in blocks.items()}
        self.states = StateCache(states) if states else None

    @property
    def size(self) -> int:
        return sum(pool.size for pool in self.pools.values())

    @property
    def used(self) -> int:
        return self.size - sum(pool.available for pool in self.pools.values())

    def spare_blocks(self, sequences: Collection[Sequence]) -> int:
        """What the tightest pool has left, once each of these has all that it must be sure of."""
        return min((self._spare(window, sequences) for window in self.pools), default=0)

    def reach(self, sequence: Sequence, running: Collection[Sequence]) -> int:
        """The most tokens that it can be extended to, with no other left short."""
        return BLOCK_TOKENS * min(
            len(sequence.block_tables[window]) + _missing(sequence, window) + self._spare(window, running)
            for window in self.pools
        )

    def extend(self, sequence: Sequence, tokens: int) -> None:
        for window, pool in self.pools.items():
            table = sequence.block_tables[window]
            table += [pool.allocate() for _ in range(blocks_for(tokens) - len(table))]
        if self.states:
            self.states.extend(sequence, tokens)

    def commit(self, sequence: Sequence, end: int) -> None:
        """Its keys and values are in the cache up to `end`."""
        filled = range(sequence.computed // BLOCK_TOKENS, end // BLOCK_TOKENS)
        for window, pool in self.pools.items():
            table = sequence.block_tables[window]
            for index in filled:
                pool.publish(table[index], sequence.block_key(index))
            if len(table) > (needed := blocks_for(len(sequence.tokens))):  # taken for a draft that was wrong
                pool.release(table[needed:])
                del table[needed:]
        if self.states:
            self.states.commit(sequence, end)
        self._advance(sequence, end)

    def reuse_prefix(self, sequence: Sequence) -> int:
        """Skips it ahead as far as published blocks allow. Returns the tokens that this saves."""
        start, ends = sequence.computed, list(self._cached_prefixes(sequence))
        if not ends or not (end := self.states.resume(sequence, ends) if self.states else ends[-1]):
            return 0
        skipped = range(start // BLOCK_TOKENS, end // BLOCK_TOKENS)
        for window, pool in self.pools.items():
            first, table = _first_block(window, end), sequence.block_tables[window]
            pool.release(table[skipped.start :])  # one that it had begun
            table[skipped.start :] = [pool.share(sequence.block_key(i)) if i >= first else NO_BLOCK for i in skipped]
        self._advance(sequence, end)
        return end - start

    def release(self, sequence: Sequence) -> None:
        for window, pool in self.pools.items():
            pool.release(sequence.block_tables[window][_first_block(window, sequence.computed) :])
        sequence.block_tables.clear()
        if self.states:
            self.states.release(sequence)
        sequence.computed = 0

    def _spare(self, window: Window | None, sequences: Collection[Sequence]) -> int:
        return self.pools[window].available - sum(_missing(sequence, window) for sequence in sequences)

    def _cached_prefixes(self, sequence: Sequence) -> Iterator[int]:
        """Their lengths. Going on from one takes all its blocks, or in a window only those that are still seen."""
        last_absent = dict.fromkeys(self.pools, -1)
        for index in sequence.reusable_blocks:
            key = sequence.block_key(index)
            last_absent |= {window: index for window, pool in self.pools.items() if key not in pool}
            if last_absent.get(None) == index:
                break
            end = (index + 1) * BLOCK_TOKENS
            if all(absent < min(_first_block(window, end), index) for window, absent in last_absent.items()):
                yield end

    def _advance(self, sequence: Sequence, end: int) -> None:
        """Lets go of the blocks that windows leave behind."""
        for window in filter(None, self.pools):
            table = sequence.block_tables[window]
            for index in range(_first_block(window, sequence.computed), _first_block(window, end)):
                if table[index] != NO_BLOCK:
                    is_expendable = not _is_likely_asked_again(sequence, window, index)
                    self.pools[window].release([table[index]], expendable=is_expendable)
                    table[index] = NO_BLOCK
        sequence.computed = end
