"""Each step seats at most one new window, and writes one more token for every window that has a seat."""

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from manymodal.backends.ops import Kernels
from manymodal.core.engine import EngineLoad
from manymodal.core.errors import GenerationFailed
from manymodal.core.sampling import FinishReason
from manymodal.core.speech import Window, WindowOutput, WindowPrompt
from manymodal.engines.sampler import Sampler, sample_next
from manymodal.engines.worker import Delivery, Job, WorkerEngine, deliver, failure
from manymodal.families.whisper.model import AudioMemory, Feed, WhisperModel
from manymodal.families.whisper.rules import TimestampRules


@dataclass(eq=False)
class _Writer:
    job: Job
    prompt: WindowPrompt
    sampler: Sampler
    seat: int
    memory: AudioMemory
    attention: list[Tensor] | None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    no_speech_prob: float = 0.0

    def feed(self) -> Feed:
        unread = self.token_ids[-1:] or self.prompt.token_ids
        past = len(self.prompt.token_ids) + len(self.token_ids) - len(unread)
        return Feed(unread, past, self.seat, self.memory, self.attention)

    def output(self, reason: FinishReason) -> WindowOutput:
        attention = None
        if self.attention:
            attention = torch.cat(self.attention).unflatten(0, (len(self.token_ids), -1)).cpu().numpy()
        return WindowOutput(
            None,
            finish_reason=reason,
            token_ids=self.token_ids,
            logprobs=self.logprobs,
            no_speech_prob=self.no_speech_prob,
            attention=attention,
        )


class SpeechEngine(WorkerEngine):
    name = "batched"

    def __init__(
        self,
        model: WhisperModel,
        rules: TimestampRules,
        kernels: Kernels,
        *,
        seats: int,
        description: str,
        context_length: int,
        stall_timeout: float,
    ) -> None:
        self.description = description
        self.choices_at_once = max(1, seats // 2)
        self._model, self._rules, self._kernels, self._seats = model, rules, kernels, seats
        self._reset()
        super().__init__(context_length, stall_timeout, str(kernels.device))

    def load(self) -> EngineLoad:
        return EngineLoad(len(self._writers), len(self._waiting) + self._inbox.qsize())

    def _reset(self) -> None:
        self._waiting: deque[Job] = deque()
        self._writers: list[_Writer] = []

    def _release(self) -> None:
        del self._model, self._kernels
        self._reset()

    def _add(self, job: Job) -> None:
        # A further attempt goes first, so that few encodings wait in memory.
        is_further_attempt = cast(WindowPrompt, job.prompt).window.encoded is not None
        self._waiting.insert(0 if is_further_attempt else len(self._waiting), job)

    def _advance(self) -> bool:
        self._writers = [writer for writer in self._writers if not writer.job.abandoned]
        while self._waiting and self._waiting[0].abandoned:
            self._waiting.popleft()
        if self._waiting and len(self._writers) < self._seats:
            job = self._waiting.popleft()
            try:
                self._writers.append(self._seat(job))
            except Exception as error:
                deliver([(job, failure(error))])
        if self._writers:
            deliver(self._step())
        return bool(self._writers or self._waiting)

    def _seat(self, job: Job) -> _Writer:
        prompt = cast(WindowPrompt, job.prompt)
        seat = min(set(range(self._seats)) - {writer.seat for writer in self._writers})
        memory = self._model.decoder.remember(self._encoded(prompt.window))
        sampler = Sampler(job.sampling, prompt.token_ids)
        return _Writer(job, prompt, sampler, seat, memory, [] if prompt.keep_attention else None)

    def _encoded(self, window: Window) -> Tensor:
        if window.encoded is None:
            window.encoded = self._model.encoder(self._model.spectrogram(torch.from_numpy(window.samples)))
        return window.encoded

    def _step(self) -> list[Delivery]:
        writers, newest = self._writers, self._writers[-1]
        feeds = [writer.feed() for writer in writers]
        rows = [end - 1 for end in itertools.accumulate(len(feed.token_ids) for feed in feeds)]
        if is_new := not newest.token_ids:
            rows.append(rows[-1] + 1 - len(newest.prompt.token_ids) + newest.prompt.start_index)
        logits = self._model.decoder(feeds, rows).cpu()
        if is_new:
            newest.no_speech_prob = float(logits[-1].softmax(0)[self._rules.no_speech])
        finished = {
            writer: end for writer, row in zip(writers, logits, strict=False) if (end := self._write(writer, row))
        }
        self._writers = [writer for writer in writers if writer not in finished]
        return list(finished.values())

    def _write(self, writer: _Writer, logits: Tensor) -> Delivery | None:
        """Adds one token. Gives the job's result if that was its last."""
        if choices := list(writer.prompt.choose_among):
            logits = logits[choices]
        else:
            self._rules.apply(logits, writer.token_ids)
        try:
            ((picked, _),) = sample_next(self._kernels, logits[None], [writer.sampler])
        except GenerationFailed as error:
            return writer.job, error
        writer.token_ids.append(choices[picked] if choices else picked)
        writer.logprobs.append(float(logits.log_softmax(0)[picked]))
        reason = writer.sampler.accept(writer.token_ids[-1])
        return (writer.job, writer.output(reason)) if reason else None
