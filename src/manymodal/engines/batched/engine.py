"""The batched engine's step: plan the work, run it, record the results."""

from collections.abc import Mapping

from manymodal.backends.cache import BLOCK_TOKENS, Window
from manymodal.core.engine import EngineLoad, Output, Score
from manymodal.core.errors import ApiError, GenerationFailed
from manymodal.engines.batched.cache import PagedCache
from manymodal.engines.batched.media_cache import MediaCache
from manymodal.engines.batched.proposers import NgramProposer
from manymodal.engines.batched.runner import ChunkResult, Runner
from manymodal.engines.batched.scheduler import Chunk, Scheduler, StepLimits
from manymodal.engines.batched.sequence import Sequence
from manymodal.engines.sampler import Sampler
from manymodal.engines.worker import Delivery, Job, WorkerEngine, deliver, failure
from manymodal.layers.model import Model


def _capacity(blocks: Mapping[Window | None, int]) -> str:
    def tokens(window: Window | None) -> str:
        layers = f" in layers that see {window.size:,}" if window else ""
        return f"{blocks[window] * BLOCK_TOKENS:,} tokens{layers}"

    return " and ".join(map(tokens, sorted(blocks, key=bool)))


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
    ) -> None:
        """The `blocks` of each group of layers must be enough for one whole context."""
        self._blocks = blocks
        self._limits = limits
        # A drafted token shares the weights that the step reads anyway, except for the experts that it alone wakes.
        self._least_draft_chance = 0.7 if model.has_experts else 0.4
        self.runner = Runner(model, blocks, limits, context_length, MediaCache(model.encode, self._wake))
        self.choices_at_once = max(1, limits.sequences // 2)
        self._reset()
        backend = model.backend
        self.description = (
            f"device {backend.device}, {str(backend.dtype).removeprefix('torch.')}, kernels {backend.name}"
            f"{model.remark and ', '}{model.remark}, KV cache of up to {_capacity(blocks)}"
        )
        super().__init__(context_length, stall_timeout, str(backend.device))

    def _reset(self) -> None:
        self.runner.media.clear()
        self.scheduler = Scheduler(PagedCache(self._blocks), self._limits, self.runner.media)
        self._jobs: dict[Sequence, Job] = {}
        self._samplers: dict[Sequence, Sampler] = {}

    def _release(self) -> None:
        del self.runner
        self.scheduler = Scheduler(PagedCache({}), self._limits)
        self._jobs, self._samplers = {}, {}

    def load(self) -> EngineLoad:
        scheduler = self.scheduler
        waiting = len(scheduler.waiting) + self._inbox.qsize()
        return EngineLoad(len(scheduler.running), waiting, scheduler.cache.size, scheduler.cache.used)

    def _add(self, job: Job) -> None:
        proposer = None
        if job.sampling.max_tokens > 1:
            proposer = NgramProposer(len(job.prompt.token_ids) + job.sampling.max_tokens, self._least_draft_chance)
        sequence = Sequence(
            job.prompt, score_prompt=job.sampling.score_prompt, proposer=proposer, long_rope=self.runner.model.long_rope
        )
        self._samplers[sequence] = Sampler(job.sampling, job.prompt.token_ids)
        self._jobs[sequence] = job
        self.runner.media.hold(sequence.media)
        self.scheduler.add(sequence)

    def _remove(self, sequence: Sequence) -> Job:
        self.scheduler.remove(sequence)
        self.runner.media.release(sequence.media)
        del self._samplers[sequence]
        return self._jobs.pop(sequence)

    def _advance(self) -> bool:
        for sequence in [sequence for sequence, job in self._jobs.items() if job.abandoned]:
            self._remove(sequence)
        self._collect_media()
        chunks = self.scheduler.plan()
        media = self.runner.media
        if media.busy_seconds is None:
            for span in filter(None, map(self.scheduler.awaited_media, self.scheduler.running)):
                media.start_encoding(span)
                break
        if chunks:
            deliver(self._step(chunks))
        elif self._jobs:
            assert media.busy_seconds is not None, "requests are waiting, but none can be scheduled"
            self._wait_for_news()
        return bool(self._jobs)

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

    def _step(self, chunks: list[Chunk]) -> list[Delivery]:
        try:
            results = self.runner.run(chunks, self._samplers)
        except Exception as error:
            if len(chunks) == 1:
                return [(self._remove(chunks[0].sequence), failure(error))]
        else:
            recorded = (self._record(chunk, result) for chunk, result in zip(chunks, results, strict=True))
            return [delivery for deliveries in recorded for delivery in deliveries]
        # Halve the batch until the request at fault is alone.
        middle = len(chunks) // 2
        return self._step(chunks[:middle]) + self._step(chunks[middle:])

    def _record(self, chunk: Chunk, result: ChunkResult) -> list[Delivery]:
        sequence = chunk.sequence
        sequence.prompt_scores += result.prompt_scores
        if not chunk.reaches_end:
            self.scheduler.commit(chunk)
            return []
        outputs: list[Output | ApiError] = [last := self._accept(sequence, result.token_id, result.score)]
        # Each token is drawn just as it would be without a draft. One that equals the draft has had its step already.
        for index, drafted in enumerate(chunk.draft):
            if last.finish_reason or last.token_id != drafted:
                break
            try:
                pick = self.runner.pick_after_draft(result, index, self._samplers[sequence])
            except Exception as error:
                job = self._remove(sequence)
                return [(job, output) for output in (*outputs, failure(error))]
            outputs.append(last := self._accept(sequence, *pick))
        self.scheduler.commit(chunk._replace(end=chunk.end + len(outputs) - 1))
        job = self._remove(sequence) if last.finish_reason else self._jobs[sequence]
        return [(job, output) for output in outputs]

    def _accept(self, sequence: Sequence, token_id: int | None, score: Score | None) -> Output:
        sampler = self._samplers[sequence]
        prompt_scores = sequence.prompt_scores if sampler.generated == 0 else ()
        if token_id is None:
            return Output(None, score, "length", sequence.cached_tokens, prompt_scores)
        sequence.tokens.append(token_id)
        return Output(token_id, score, sampler.accept(token_id), sequence.cached_tokens, prompt_scores)
