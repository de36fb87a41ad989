"""One choice's tokens, and how far the cache has got with them."""

import hashlib
import struct
from array import array
from collections import defaultdict
from dataclasses import replace

from manymodal.backends.cache import BLOCK_TOKENS, Window
from manymodal.core.engine import Score
from manymodal.core.prompt import MediaSpan, Position, Prompt
from manymodal.engines.batched.proposers import NgramProposer
from manymodal.layers.model import LongRope


class Sequence:
    def __init__(
        self,
        prompt: Prompt,
        *,
        score_prompt: bool = False,
        proposer: NgramProposer | None = None,
        long_rope: LongRope | None = None,
        cache_salt: bytes = b"",
        adapter_id: int = 0,
        adapter_key: bytes = b"",
    ) -> None:
        self.tokens = list(prompt.token_ids)
        self.prompt_length = len(self.tokens)
        self.media = [replace(span, key=span.key + cache_salt) for span in prompt.media]
        self._cache_salt = cache_salt
        self.adapter_id, self._adapter_key = adapter_id, adapter_key
        self._bidirectional = [span for span in self.media if span.bidirectional]
        self.rope_stretch = long_rope.stretch_for(self.prompt_length) if long_rope else prompt.ntk_alpha
        self._long_rope = long_rope
        self._positions = prompt.positions
        self.block_tables: defaultdict[Window | None, list[int]] = defaultdict(list)
        self.computed = 0  # tokens whose keys and values have been put in those blocks
        self.states: dict[int, int] = {}  # the recurrent state after so many tokens, whether or not it is written yet
        self.branch_points: set[int] = set()  # where other prompts are known to part from this one
        self.reply_snapshot = b""
        self.cached_tokens = 0
        self.restarts = 0
        self.score_prompt = score_prompt
        self.prompt_scores: list[Score] = []
        self.proposer = proposer
        self._keys: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def longest_with_these_keys(self) -> float:
        """Past this many tokens, the keys that it has are no use."""
        long_rope = self._long_rope
        return long_rope.after if long_rope and long_rope.recomputes and self.rope_stretch == 1 else float("inf")

    def switch_to_long_rope(self) -> None:
        assert self._long_rope and not self.computed
        self.rope_stretch, self._keys = self._long_rope.stretch_for(len(self.tokens)), []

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

    def bidirectional_span_around(self, position: int) -> MediaSpan | None:
        """The one that a step would split if it ended there."""
        return next((span for span in self._bidirectional if span.start < position < span.end), None)

    @property
    def longest_bidirectional_span(self) -> int:
        """Of those that it has yet to pass."""
        spans = self._bidirectional
        return max((span.length for span in spans if span.end > self.computed), default=0) if spans else 0

    def block_key(self, index: int) -> bytes:
        """A hash of all that a full block's contents depend on: the salt, and every token and picture so far."""
        while len(self._keys) <= index:
            start = len(self._keys) * BLOCK_TOKENS
            digest = hashlib.blake2b(self._keys[-1] if self._keys else self._salt(), digest_size=16)
            digest.update(array("i", self.tokens[start : start + BLOCK_TOKENS]))
            for span in self.media_in(start, start + BLOCK_TOKENS):
                digest.update(span.start.to_bytes(4) + span.key)
            self._keys.append(digest.digest())
        return self._keys[index]

    @property
    def reusable_blocks(self) -> range:
        """Those ahead for which a cached copy could stand in."""
        # A position whose logits are needed has to be run, and the last one's always are.
        limit = self.unscored.start if self.unscored else len(self.tokens) - 1
        return range(self.computed // BLOCK_TOKENS, limit // BLOCK_TOKENS)

    def _salt(self) -> bytes:
        """Whatever else sets its blocks apart from those of the same tokens."""
        head = struct.pack("dI", self.rope_stretch, len(self._adapter_key))
        return hashlib.blake2b(head + self._adapter_key + self._cache_salt, digest_size=16).digest()
