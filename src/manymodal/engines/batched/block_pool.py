"""Who holds which KV block or recurrent state, and which prefixes those still hold. Integers only."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._never_used = 0  # blocks from here on have not been touched, so they take no memory
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # unheld but worth keeping, least recently used first
        self._expendable: OrderedDict[int, None] = OrderedDict()  # the same, but these go before any of those
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def allocate(self) -> int:
        """Take a block for writing. One must be available."""
        if self._empty:
            block = self._empty.pop()
        elif self._never_used < self.size:
            block = self._never_used
            self._never_used += 1
        else:
            block, _ = (self._expendable or self._idle).popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full block, which nobody will write to again, to other sequences."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def withdraw(self, key: bytes) -> None:
        """Free what is published under `key`, unless it is gone already or somebody holds it."""
        if (block := self._block_of.get(key)) is not None and block not in self._holders:
            self.share(key)
            del self._block_of[key], self._key_of[block]
            self.release([block])

    def share(self, key: bytes) -> int:
        """Take hold of the block that is published under `key`."""
        block = self._block_of[key]
        self._idle.pop(block, None)
        self._expendable.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1
        return block

    def release(self, blocks: Sequence[int], *, expendable: bool = False) -> None:
        # Last block first, so that a prefix is evicted from its end and the rest stays usable.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._key_of:
                    (self._expendable if expendable else self._idle)[block] = None
                else:
                    self._empty.append(block)
