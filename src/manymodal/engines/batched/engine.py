"""The batched engine's step: plan the work, run it, record the results."""

import contextlib
import time
from collections.abc import Mapping
from functools import partial

import torch

from manymodal.backends.cache import BLOCK_TOKENS, Window
from manymodal.core.adapter import Adapter
from manymodal.core.engine import EngineLoad, Output
from manymodal.core.errors import ApiError, EngineUnavailable, GenerationFailed, InvalidRequest, LoadError
from manymodal.core.prompt import MediaSpan
from manymodal.engines.batched.cache import PagedCache
from manymodal.engines.batched.drafter import Drafter
from manymodal.engines.batched.media_cache import MediaCache
from manymodal.engines.batched.proposers import NgramProposer
from manymodal.engines.batched.runner import ChunkResult, LaunchedStep, Runner
from manymodal.engines.batched.scheduler import Chunk, Scheduler, StepLimits
from manymodal.engines.batched.sequence import Sequence
from manymodal.engines.sampler import Pick, Sampler
from manymodal.engines.worker import Delivery, Job, WorkerEngine, deliver, failure
from manymodal.layers.adapters import AdapterTable
from manymodal.layers.model import Model

_LONGEST_PAUSE = 0.4  # seconds for which streams give way to the encoder: about what a chunk of prefill takes


def _capacity(model: Model, blocks: Mapping[Window | None, int], states: int) -> str:
    def tokens(window: Window | None) -> str:
        layers = f" in layers that see {window.size:,}" if window else ""
        return f"{blocks[window] * BLOCK_TOKENS:,} tokens{layers}"

    parts = [f"{states:,} recurrent states"] if states else []
    if any(spec.values_per_token for spec in model.cache_specs):
        parts.append(f"KV cache of up to {' and '.join(map(tokens, sorted(blocks, key=bool)))}")
    return ", ".join(parts)


class BatchedEngine(WorkerEngine):
    name = "batched"

    def __init__(
        self,
        model: Model,
        *,
        blocks: Mapping[Window | None, int],
        limits: StepLimits,
        context_length: int,
        stall_timeout: float,
        states: int = 0,
        adapters: AdapterTable | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        """The `blocks` of each group of layers must be enough for one whole context."""
        self._blocks, self._states, self._adapters = blocks, states, adapters
        self._limits, self.drafter = limits, drafter
        # A drafted token shares the weights that the step reads anyway, except for the experts that it alone wakes.
        self._least_draft_chance = 0.7 if model.has_experts else 0.4
        self.runner = Runner(model, blocks, states, limits, context_length, MediaCache(model.encode, self._wake))
        self._last_step_ended = 0.0
        self._reset()
        self.choices_at_once = max(1, self.scheduler.max_sequences // 2)
        backend = model.backend
        self.description = (
            f"device {backend.device}, {str(backend.dtype).removeprefix('torch.')}, kernels {backend.name}"
            f"{' in graphs' if self.runner.has_graphs else ''}{model.remark and ', '}{model.remark}, "
            f"{_capacity(model, blocks, states)}{', a draft model' if drafter else ''}"
        )
        super().__init__(context_length, stall_timeout, str(backend.device))

    def _reset(self) -> None:
        self.runner.media.clear()
        if self.drafter:
            self.drafter.model.reset()
        self.scheduler = Scheduler(PagedCache(self._blocks, self._states), self._limits, self.runner.media)
        self._jobs: dict[Sequence, Job] = {}
        self._samplers: dict[Sequence, Sampler] = {}

    def _release(self) -> None:
        with contextlib.suppress(RuntimeError):  # the GPU may be lost
            self.runner.finish()
        del self.runner
        self._adapters = self.drafter = None
        self.scheduler = Scheduler(PagedCache({}), self._limits)
        self._jobs, self._samplers = {}, {}

    def load(self) -> EngineLoad:
        scheduler = self.scheduler
        waiting = len(scheduler.waiting) + self._inbox.qsize()
        return EngineLoad(len(scheduler.running), waiting, scheduler.cache.size, scheduler.cache.used)

    async def attach(self, adapter: Adapter) -> None:
        await self._between_steps(partial(self._attach, adapter))

    async def detach(self, adapter: Adapter) -> None:
        with contextlib.suppress(EngineUnavailable):  # it goes with the engine
            await self._between_steps(partial(self._detach, adapter))

    def _adapter_table(self) -> AdapterTable:
        if self._adapters is None:
            raise LoadError("This model was loaded with no place for adapters.")
        return self._adapters

    def _attach(self, adapter: Adapter) -> None:
        self.runner.finish()
        self._adapter_table().attach(adapter)

    def _detach(self, adapter: Adapter) -> None:
        # Its id may go to another adapter, which a request that is still here must not run with.
        users = [sequence for sequence, job in self._jobs.items() if job.sampling.adapter is adapter]
        gone = EngineUnavailable(f"The adapter {adapter.name} has been removed.")
        deliver([(self._remove(sequence), gone) for sequence in users])
        self.runner.finish()
        self._adapter_table().detach(adapter)

    def _add(self, job: Job) -> None:
        adapter, proposer = job.sampling.adapter, None
        if job.sampling.max_tokens > 1:
            proposer = NgramProposer(len(job.prompt.token_ids) + job.sampling.max_tokens, self._least_draft_chance)
        sequence = Sequence(
            job.prompt,
            score_prompt=job.sampling.score_prompt,
            proposer=proposer,
            long_rope=self.runner.model.long_rope,
            cache_salt=job.sampling.cache_salt,
            adapter_id=self._adapter_table().id_of(adapter) if adapter else 0,
            adapter_key=adapter.key if adapter else b"",
        )
        if (longest := sequence.longest_bidirectional_span) > (room := self._limits.bidirectional_span):
            raise InvalidRequest(f"A picture takes {longest:,} tokens, and this model can read {room:,} at once.")
        self._samplers[sequence] = Sampler(job.sampling, job.prompt.token_ids)
        self._jobs[sequence] = job
        self.runner.media.hold(sequence.media)
        self.scheduler.add(sequence)

    def _remove(self, sequence: Sequence) -> Job:
        self.scheduler.remove(sequence)
        self.runner.media.release(sequence.media)
        if self.drafter:
            self.drafter.model.forget(sequence)
        del self._samplers[sequence]
        return self._jobs.pop(sequence)

    def _advance(self) -> bool:
        for sequence in [sequence for sequence, job in self._jobs.items() if job.abandoned]:
            self._remove(sequence)
        self._collect_media()
        chunks = self.scheduler.plan()
        awaited = list(filter(None, map(self.scheduler.awaited_media, self.scheduler.running)))
        # On a CPU, steps and a queue of media take turns, which is faster than fighting over the cores.
        take_turns = len(awaited) > 1 and not self.runner.model.backend.is_asynchronous
        if not chunks or (take_turns and self._can_wait_for_more_rows(chunks)):
            self._encode_next(awaited)
            if self._jobs:
                assert self.runner.media.busy_seconds is not None, "requests are waiting, but none can be scheduled"
                self._wait_for_news()
        else:
            if not take_turns:
                self._encode_next(awaited)
            self._run_plan(chunks)
            self._last_step_ended = time.monotonic()
            if take_turns:
                self._encode_next(awaited)
        return bool(self._jobs)

    def _encode_next(self, awaited: list[MediaSpan]) -> None:
        if awaited and self.runner.media.busy_seconds is None:
            self.runner.media.start_encoding(awaited[0])

    def _can_wait_for_more_rows(self, chunks: list[Chunk]) -> bool:
        """A small step reads all the weights, as a full one does."""
        is_small = sum(chunk.rows for chunk in chunks) < self._limits.prefill_tokens_beside_streams
        return is_small and time.monotonic() < self._last_step_ended + _LONGEST_PAUSE

    def _run_plan(self, chunks: list[Chunk]) -> None:
        if self.drafter and (drafts := self.drafter.propose(chunks, self._samplers)):
            chunks = [self.scheduler.with_draft(c, drafts[c.sequence]) if c.sequence in drafts else c for c in chunks]
        # What was run ahead is finished first. A draft that has come up since then waits for the next step.
        begun = [chunk._replace(draft=()) for chunk in chunks if self.runner.has_run_ahead(chunk)]
        rest = [chunk for chunk in chunks if not self.runner.has_run_ahead(chunk)]
        for part in filter(None, (begun, rest)):
            deliver(self._step(part, run_ahead=part == chunks and self._only_streams_follow(chunks)))
        if self.drafter:
            self.drafter.record(begun + rest)

    def stall(self) -> str | None:
        media = runner.media if (runner := getattr(self, "runner", None)) else None  # it goes at a release
        if media is not None and media.is_encoding and (media.busy_seconds or 0) > self._stall_timeout:
            return f"The media encoder has been at one input for over {self._stall_timeout:g} s (--stall-timeout)."
        return super().stall()

    def _collect_media(self) -> None:
        """Fails only the requests that need what the encoder failed at, or is stuck on."""
        media, running = self.runner.media, self.scheduler.running
        if failed := media.collect():
            key, error = failed
            victims = [sequence for sequence in running if any(span.key == key for span in sequence.media)]
            deliver([(self._remove(sequence), failure(error)) for sequence in victims])
        elif (media.busy_seconds or 0) > self._stall_timeout:
            stuck = GenerationFailed(
                f"The media encoder has been at one input for over {self._stall_timeout:g} s (--stall-timeout). "
                "A smaller picture or a lower max_pixels would be quicker."
            )
            deliver(
                [(self._remove(sequence), stuck) for sequence in list(filter(self.scheduler.awaited_media, running))]
            )

    def _only_streams_follow(self, chunks: list[Chunk]) -> bool:
        """Whether the next step can be foreseen, on a backend that has the use of that."""
        return (
            self.runner.model.backend.is_asynchronous
            and len(chunks) == len(self.scheduler.running)
            and all(c.reaches_end and not c.draft and self._samplers[c.sequence].sampling.max_tokens for c in chunks)
        )

    def _run_ahead(self, chunks: list[Chunk], launched: LaunchedStep) -> None:
        """Keeps the device busy while the host records this step and plans the next."""
        samplers = (self._samplers[chunk.sequence] for chunk in chunks)
        rows = [row for row, sampler in enumerate(samplers) if sampler.generated + 1 < sampler.sampling.max_tokens]
        if ahead := self.scheduler.plan_ahead([chunks[row] for row in rows]):
            assert launched.token_ids is not None
            with contextlib.suppress(torch.OutOfMemoryError):  # it is tried again in its own turn
                self.runner.run_ahead(ahead, launched.token_ids, rows)

    def _step(self, chunks: list[Chunk], *, run_ahead: bool = False) -> list[Delivery]:
        media = self.runner.media
        was_encoding = media.is_encoding
        try:
            launched = self.runner.run(chunks, self._samplers)
            if run_ahead:
                self._run_ahead(chunks, launched)
            results = launched.wait()
        except Exception as error:
            is_crowded_out = was_encoding and isinstance(error, torch.OutOfMemoryError)
            if len(chunks) == 1 and not is_crowded_out:
                return [(self._remove(chunks[0].sequence), failure(error))]
        else:
            recorded = (self._record(chunk, result) for chunk, result in zip(chunks, results, strict=True))
            return [delivery for deliveries in recorded for delivery in deliveries]
        if is_crowded_out:  # by another request's picture, whose memory is soon free again
            media.wait()
            return self._step(chunks)
        # Halve the batch until the request at fault is alone.
        middle = len(chunks) // 2
        return self._step(chunks[:middle]) + self._step(chunks[middle:])

    def _record(self, chunk: Chunk, result: ChunkResult) -> list[Delivery]:
        sequence = chunk.sequence
        sequence.prompt_scores += result.prompt_scores
        if not chunk.reaches_end:
            self.scheduler.commit(chunk)
            return []
        outputs: list[Output | ApiError] = [last := self._accept(sequence, next(iter(result.picks), None))]
        # Each token is drawn just as it would be without a draft. One that equals the draft has had its step already.
        for index, drafted in enumerate(chunk.draft):
            if last.finish_reason or last.token_id != drafted:
                break
            try:
                pick = self.runner.pick_after_draft(result, index, self._samplers[sequence])
            except Exception as error:
                job = self._remove(sequence)
                return [(job, output) for output in (*outputs, failure(error))]
            outputs.append(last := self._accept(sequence, pick))
        self.scheduler.commit(chunk._replace(end=chunk.end + len(outputs) - 1))
        job = self._remove(sequence) if last.finish_reason else self._jobs[sequence]
        return [(job, output) for output in outputs]

    def _accept(self, sequence: Sequence, pick: Pick | None) -> Output:
        sampler = self._samplers[sequence]
        prompt_scores = sequence.prompt_scores if sampler.generated == 0 else ()
        if pick is None:
            return Output(None, None, "length", sequence.cached_tokens, prompt_scores)
        sequence.tokens.append(pick.token_id)
        return Output(*pick, sampler.accept(pick.token_id), sequence.cached_tokens, prompt_scores)
