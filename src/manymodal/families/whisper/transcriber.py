"""Gets one clip transcribed. It is cut at pauses into passages, which the engine then works on side by side.

No passage is shown the text of the one before. That is what lets them share a batch, and it keeps one passage's
mistake from being copied through the rest.
"""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import cast

from transformers.models.whisper.tokenization_whisper import LANGUAGES

from manymodal.core.engine import Engine
from manymodal.core.events import Usage
from manymodal.core.prompt import Prompt
from manymodal.core.sampling import Sampling
from manymodal.core.speech import Samples, Segment, SpeechRequest, Transcribed, Window, WindowOutput, WindowPrompt
from manymodal.families.whisper.passage import RATE, Passage
from manymodal.families.whisper.segments import Attempt
from manymodal.families.whisper.vocabulary import Vocabulary
from manymodal.tokenizing.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_UNSPACED_LANGUAGES = ("zh", "yue", "ja", "th", "lo", "my")
# Whisper's own thresholds, and its ladder of temperatures.
_LOWEST_LOGPROB, _HIGHEST_COMPRESSION, _NO_SPEECH = -1.0, 2.4, 0.6
_WARMER = (0.2, 0.4, 0.6, 0.8, 1.0)
_SHORTEST_TO_HALVE_SECONDS = 6
_FEWEST_FRAMES = 10  # that can hold a word


@dataclass(frozen=True, kw_only=True)
class Clip(Prompt):
    """The token ids are those of the request's prompt, which every window is shown at first."""

    request: SpeechRequest
    runs: Iterator[Samples]  # decoded as they are asked for
    duration: float
    languages: Sequence[str]  # that it may be in


class Transcriber:
    def __init__(
        self, clip: Clip, sampling: Sampling, engine: Engine, tokenizer: Tokenizer, vocabulary: Vocabulary
    ) -> None:
        self._clip, self._engine, self._tokenizer, self._vocabulary = clip, engine, tokenizer, vocabulary
        self._sampling, self._language = sampling, clip.languages[0] if len(clip.languages) == 1 else None
        self._detecting = asyncio.Lock()
        self._usage = Usage()
        self._lost: list[tuple[float, float]] = []

    async def events(self) -> AsyncGenerator[Transcribed, None]:
        pending: deque[tuple[asyncio.Task[list[Segment]], int]] = deque()
        passages = self._passages()
        try:
            while found := await asyncio.to_thread(next, passages, None):
                passage, end = found
                pending.append((asyncio.create_task(self._transcribe(passage)), end))
                while pending and (pending[0][0].done() or len(pending) >= self._engine.choices_at_once):
                    yield await self._report(*pending.popleft())
            while pending:
                yield await self._report(*pending.popleft())
        finally:
            for work, _ in pending:
                if not work.cancel() and not work.cancelled():
                    work.exception()  # or asyncio would log it as never retrieved

    def _passages(self) -> Iterator[tuple[Passage | None, int]]:
        """Each with the place in the clip that has been reached."""
        position = 0
        for samples in self._clip.runs:
            yield Passage.within(samples, position), (position := position + len(samples))

    async def _report(self, work: asyncio.Task[list[Segment]], end: int) -> Transcribed:
        segments = await work
        usage = replace(self._usage, audio_seconds=end / RATE)
        return Transcribed(segments, LANGUAGES[self._written_language], self._clip.duration, usage, sorted(self._lost))

    @property
    def _written_language(self) -> str:
        return self._language if self._language and self._clip.request.task == "transcription" else "en"

    async def _transcribe(self, passage: Passage | None, *, doubted: bool = False) -> list[Segment]:
        """A `doubted` passage is part of a window in which the model heard no speech, or is what it left of one."""
        if passage is None:
            return []  # given silence, Whisper makes something up
        window = Window(passage.samples)
        language = await self._language_in(window)
        context = self._clip.token_ids
        attempt = await self._attempt(window, context, language, self._sampling.temperature)
        if context and _may_be_misled(attempt, passage):
            context = ()
            attempt = await self._attempt(window, context, language, self._sampling.temperature)
        if _is_not_speech(attempt, passage, doubted=doubted):
            return []
        if _is_stuck(attempt) and passage.seconds >= _SHORTEST_TO_HALVE_SECONDS:
            # Real repetition is heard rightly in shorter windows, where a warmer attempt would garble it.
            window.encoded = None
            first, second = await asyncio.to_thread(passage.halves)
            doubted = attempt.output.no_speech_prob > _NO_SPEECH
            return await self._transcribe(first, doubted=doubted) + await self._transcribe(second, doubted=doubted)
        attempt = await self._best_of_warmer(attempt, window, context, language)
        window.encoded = None

        spans = attempt.spans
        if _is_stuck(attempt):
            spans = list(takewhile(lambda span: attempt.could_be_said(span, passage), spans))
        closed = [span for span in spans if span.end is not None]
        if not closed and _is_stuck(attempt):
            log.warning("No text is given for %.1f s of a clip, on which the model repeats itself.", passage.seconds)
            self._lost.append((passage.time(0), passage.time(passage.frames)))
            return []
        if spans:
            self._language = self._language or language
        reached = max(closed[-1].end or 0, _FEWEST_FRAMES) if closed else passage.frames
        # Whisper sometimes stops early, whether or not it says that more follows.
        is_loud = passage.loud_seconds_from(reached) >= (0.2 if attempt.says_more_follows else 0.6)
        # What it promised and did not write may be quiet too, as the far end of a call is.
        is_owed = attempt.says_more_follows and (attempt.ran_out or closed == spans)
        has_more = is_loud or (is_owed and passage.sounding_seconds_from(reached) >= 0.6)
        kept = closed if has_more or attempt.ran_out else spans
        spaced = self._written_language not in _UNSPACED_LANGUAGES
        segments = await asyncio.to_thread(lambda: [attempt.segment(span, passage, spaced=spaced) for span in kept])
        if has_more:
            rest = await asyncio.to_thread(passage.rest_from, reached)
            segments += await self._transcribe(rest, doubted=not (is_loud and attempt.says_more_follows))
        return [segment for segment in segments if segment.text.strip()]

    async def _language_in(self, window: Window) -> str:
        """The first window with speech decides for the clip."""
        async with self._detecting:
            if self._language is None:
                languages = {i: code for i, code in self._vocabulary.languages.items() if code in self._clip.languages}
                prompt = WindowPrompt([self._vocabulary.start], window=window, start_index=0, choose_among=[*languages])
                output = await self._run(prompt, Sampling(max_tokens=1))
                if output.no_speech_prob > _NO_SPEECH:
                    return languages[output.token_ids[0]]  # a guess, which other windows need not share
                self._language = languages[output.token_ids[0]]
            return self._language

    async def _best_of_warmer(self, first: Attempt, window: Window, context: Sequence[int], language: str) -> Attempt:
        """A temperature that the request gave is raised only for a window that would otherwise be lost."""
        if first.temperature and not (first.ran_out and all(span.end is None for span in first.spans)):
            return first
        attempts = [first]
        for temperature in (warmer for warmer in _WARMER if warmer > first.temperature):
            if _is_sound(attempts[-1]):
                break
            attempts.append(await self._attempt(window, context, language, temperature))
        if _is_stuck(first):  # enough heat breaks any loop, but with words that nobody said
            return attempts[-1] if _is_sound(attempts[-1]) else first
        return max(attempts, key=lambda attempt: (not attempt.ran_out, not _is_stuck(attempt), attempt.avg_logprob))

    async def _attempt(self, window: Window, context: Sequence[int], language: str, temperature: float) -> Attempt:
        request = self._clip.request
        ids, start = self._vocabulary.opening(context, language, request.task)
        seed = secrets.randbits(63) if self._sampling.temperature else round(10 * temperature)
        room = self._sampling.max_tokens - len(ids)
        sampling = replace(self._sampling, max_tokens=room, temperature=temperature, seed=seed)
        prompt = WindowPrompt(ids, window=window, start_index=start, keep_attention=request.time_words)
        return Attempt(await self._run(prompt, sampling), temperature, self._tokenizer, self._vocabulary)

    async def _run(self, prompt: WindowPrompt, sampling: Sampling) -> WindowOutput:
        async with aclosing(self._engine.generate(prompt, sampling)) as outputs:
            output = cast(WindowOutput, await anext(outputs))
        read, written = self._usage.prompt_tokens, self._usage.completion_tokens
        self._usage = Usage(read + len(prompt.token_ids), written + len(output.token_ids))
        return output


def _is_stuck(attempt: Attempt) -> bool:
    if attempt.output.no_speech_prob > _NO_SPEECH and attempt.repeats:
        return True
    return attempt.ran_out or attempt.compression_ratio > _HIGHEST_COMPRESSION


def _is_sound(attempt: Attempt) -> bool:
    return not _is_stuck(attempt) and attempt.avg_logprob >= _LOWEST_LOGPROB


def _may_be_misled(attempt: Attempt, passage: Passage) -> bool:
    """A prompt can make the model go on with it, or write nothing. Fast speech only runs out of room."""
    if not attempt.spans or _is_not_speech(attempt, passage, doubted=False):
        return True
    is_timed = any(span.end is not None for span in attempt.spans)
    return attempt.compression_ratio > _HIGHEST_COMPRESSION or (attempt.ran_out and not is_timed)


def _is_not_speech(attempt: Attempt, passage: Passage, *, doubted: bool) -> bool:
    is_unsure = attempt.avg_logprob < _LOWEST_LOGPROB
    if attempt.output.no_speech_prob > _NO_SPEECH:
        # A model that repeats itself is sure of every token. A long window may still have speech in one half.
        is_babble = _is_stuck(attempt) and passage.seconds < _SHORTEST_TO_HALVE_SECONDS
        return is_unsure or is_babble or doubted or len(passage.sounding) < _FEWEST_FRAMES
    return is_unsure and doubted
