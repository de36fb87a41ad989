"""Reads the timed segments out of what the model wrote for one window."""

import itertools
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from manymodal.core.events import TokenLogprob
from manymodal.core.speech import Segment, WindowOutput, Word
from manymodal.families.whisper.passage import Passage
from manymodal.families.whisper.vocabulary import Vocabulary
from manymodal.families.whisper.word_times import group_words, token_starts
from manymodal.tokenizing.tokenizer import Tokenizer

_MOST_CHARACTERS_A_SECOND = 30  # twice what is usual


class Span(NamedTuple):
    """Text tokens, by their places in the output. Times are in frames."""

    tokens: range
    start: int
    end: int | None  # None if the model did not close it


@dataclass(frozen=True)
class Attempt:
    output: WindowOutput
    temperature: float
    tokenizer: Tokenizer
    vocabulary: Vocabulary

    @cached_property
    def spans(self) -> list[Span]:
        ids, first = self.output.token_ids, self.vocabulary.first_timestamp
        spans = []
        for is_text, run in itertools.groupby(range(len(ids)), lambda index: ids[index] < self.vocabulary.end):
            if is_text:
                places = list(run)
                start, stop = places[0], places[-1] + 1
                end = ids[stop] - first if stop < len(ids) and ids[stop] >= first else None
                spans.append(Span(range(start, stop), ids[start - 1] - first, end))
        return spans

    @property
    def ran_out(self) -> bool:
        return self.output.finish_reason == "length"

    @property
    def says_more_follows(self) -> bool:
        """It opened a segment that it did not close."""
        ids, first = self.output.token_ids, self.vocabulary.first_timestamp
        return self.ran_out or sum(token_id >= first for token_id in ids) % 2 == 1

    @property
    def avg_logprob(self) -> float:
        return sum(self.output.logprobs) / len(self.output.logprobs)

    @cached_property
    def compression_ratio(self) -> float:
        text = b"".join(piece for span in self.spans for piece in self._pieces(span)).strip()
        return len(text) / len(zlib.compress(text))

    @property
    def repeats(self) -> bool:
        """Shows in texts that are too short to compress well."""
        ids = [token_id for token_id in self.output.token_ids if token_id < self.vocabulary.end]
        return 3 * len(set(ids)) <= len(ids)

    def could_be_said(self, span: Span, passage: Passage) -> bool:
        """Whether there is time in the audio for its text."""
        seconds = passage.time(span.end or passage.frames) - passage.time(span.start)
        return len(b"".join(self._pieces(span)).decode(errors="ignore")) <= _MOST_CHARACTERS_A_SECOND * seconds

    def segment(self, span: Span, passage: Passage, *, spaced: bool) -> Segment:
        pieces, time = self._pieces(span), passage.time
        start, end = passage.bounds(span.start, span.end)
        words = []
        if (attention := self.output.attention) is not None:
            # The row after the text wrote the closing timestamp, and so marks where the last word ends.
            steps = token_starts(attention[span.tokens.start : span.tokens.stop + 1, :, start:end])
            grouped = group_words(pieces, spaced=spaced)
            bounds = [start + steps[first] for first, _ in grouped]
            bounds.append(start + steps[-1] if len(steps) > len(pieces) else end)
            words = [Word(text, time(bounds[i]), time(bounds[i + 1])) for i, (_, text) in enumerate(grouped)]
        scores = self.output.logprobs[span.tokens.start : span.tokens.stop]
        return Segment(
            b"".join(pieces).decode(errors="replace"),
            time(start),
            time(end),
            self.output.token_ids[span.tokens.start : span.tokens.stop],
            [TokenLogprob(piece, score, (), 0) for piece, score in zip(pieces, scores, strict=True)],
            words,
            time(0),
            self.temperature,
            self.avg_logprob,
            self.compression_ratio,
            self.output.no_speech_prob,
        )

    def _pieces(self, span: Span) -> list[bytes]:
        return [self.tokenizer.piece(self.output.token_ids[index]) for index in span.tokens]
