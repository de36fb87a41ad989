"""Finds every way in which tokens can spell the words that a reply must not hold."""

from collections import defaultdict
from collections.abc import Iterable

from manymodal.core.sampling import WORD_COMPLETE, BadWords
from manymodal.tokenizing.tokenizer import Tokenizer

_LONGEST_TOKEN = 128  # bytes


def spell_bad_words(words: Iterable[str], tokenizer: Tokenizer, vocabulary: int) -> BadWords:
    """A state is the bytes of a word so far. A model that is kept from one spelling would just take another."""
    bare = [(word.lstrip(" ") or word).encode() for word in words]
    whole = {space + word for word in bare for space in (b"", b" ")}
    states = {b"": 0}
    steps: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for word in sorted(whole):
        for start in range(len(word)):
            if (state := states.get(word[:start])) is None:  # no tokens lead here
                continue
            for end in range(start + 1, min(len(word), start + _LONGEST_TOKEN) + 1):
                for token_id in tokenizer.ids_by_piece.get(word[start:end], ()):
                    if token_id < vocabulary:
                        so_far = word[:end]
                        after = WORD_COMPLETE if so_far in whole else states.setdefault(so_far, len(states))
                        steps[state][token_id] = after
    return [steps[state] for state in range(len(states))]
