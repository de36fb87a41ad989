"""One choice's tokens, and how far the cache has got with them."""

import hashlib
import struct
from array import array

from manymodal.backends.ops import BLOCK_TOKENS, blocks_for
from manymodal.core.engine import Score
from manymodal.core.prompt import MediaSpan, Position, Prompt
from manymodal.engines.batched.proposers import Drafter


class Sequence:
    def __init__(self, prompt: Prompt, *, score_prompt: bool = False, drafter: Drafter | None = None) -> None:
        self.tokens = list(prompt.token_ids)
        self.prompt_length = len(self.tokens)
        self.media = prompt.media
        self.ntk_alpha = prompt.ntk_alpha
        self._positions = prompt.positions
        self.blocks: list[int] = []
        self.computed = 0  # tokens whose keys and values are in `blocks`
        self.cached_tokens = 0
        self.was_preempted = False
        self.score_prompt = score_prompt
        self.prompt_scores: list[Score] = []
        self.drafter = drafter
        self._keys: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def missing_blocks(self) -> int:
        return blocks_for(len(self.tokens)) - len(self.blocks)

    @property
    def unscored(self) -> range:
        """Positions whose logits are still needed to score the prompt token after them."""
        return range(len(self.prompt_scores), self.prompt_length - 1 if self.score_prompt else 0)

    def positions(self, start: int, end: int) -> list[Position]:
        given = self._positions
        shift = given[-1][0] + 1 - len(given) if given else 0
        return [*given[start:end], *((p, p, p) for p in range(max(start, len(given)) + shift, end + shift))]

    def media_in(self, start: int, end: int) -> list[MediaSpan]:
        return [span for span in self.media if span.start < end and span.end > start]

    def block_key(self, index: int) -> bytes:
        """A hash of all that a full block's contents depend on: the rotation, and every token and picture so far."""
        while len(self._keys) <= index:
            start = len(self._keys) * BLOCK_TOKENS
            digest = hashlib.blake2b(
                self._keys[-1] if self._keys else struct.pack("d8x", self.ntk_alpha), digest_size=16
            )
            digest.update(array("i", self.tokens[start : start + BLOCK_TOKENS]))
            for span in self.media_in(start, start + BLOCK_TOKENS):
                digest.update(span.start.to_bytes(4) + span.key)
            self._keys.append(digest.digest())
        return self._keys[index]

    def next_reusable_key(self) -> bytes | None:
        """The key of the next block, if a cached copy could stand in for computing it."""
        # A position whose logits are needed has to be run, and the last one's always are.
        limit = self.unscored.start if self.unscored else len(self.tokens) - 1
        index = len(self.blocks)
        at_boundary = self.computed == index * BLOCK_TOKENS
        return self.block_key(index) if at_boundary and self.computed + BLOCK_TOKENS <= limit else None
