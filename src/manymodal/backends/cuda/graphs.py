"""A decoder's small steps as CUDA graphs, one for each bucket of rows. A step is padded up to its bucket.

Steps with adapters have graphs of their own, so that the others launch nothing for them. Each of those is captured
when it is first needed, since the launches depend on which matrices have adapters.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from manymodal.backends.cache import Window, blocks_for
from manymodal.backends.cuda.agreement import check_agreement
from manymodal.backends.cuda.runtime import GraphRecorder
from manymodal.backends.cuda.step import DeviceStep, Needs, PackedStep
from manymodal.backends.step import Segment, Step, step_of

log = logging.getLogger(__name__)

# Padding rows are all alike, so together they wake only one row's experts. Even that is dear in the smallest steps.
_BUCKETS = (*range(1, 8), *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))


def _trial_step(windows: Sequence[Window | None], tokens: Sequence[int], adapter: int = 0) -> Step:
    """It writes to the cache's first block."""
    rows = range(len(tokens))
    segment = Segment(0, len(rows), {window: [0] for window in windows}, adapter=adapter)
    return step_of([segment], tokens=tokens, logit_rows=rows[::-1])


def _run_into(logits: Tensor, forward: Callable[[DeviceStep], Tensor], step: DeviceStep) -> None:
    logits[: len(step.tokens)] = forward(step)


class Graphs:
    def __init__(
        self,
        forward: Callable[[DeviceStep], Tensor],
        device: torch.device,
        dtype: torch.dtype,
        needs: Needs,
        max_rows: int,
        context_length: int,
    ) -> None:
        """Raises if a graph cannot be captured, or if its replay is wrong."""
        self._forward, self._device, self._dtype, self._needs = forward, device, dtype, needs
        self._buckets = _BUCKETS[: bisect_left(_BUCKETS, max_rows) + 1]
        blank, most = _trial_step(needs.windows, [0]), self._buckets[-1]
        fixed_words = len(PackedStep(_trial_step(needs.windows, [0], adapter=1), needs, most))
        table_words = most * blocks_for(context_length) * len(needs.windows)
        self._words = torch.empty(fixed_words + table_words, dtype=torch.int32, device=device)
        self._logits = forward(PackedStep(blank, needs, most).on(device))
        self._recorder = GraphRecorder(device)
        # The largest first, so that the others fit in its memory.
        self._replays = {rows: self._capture(blank, rows) for rows in reversed(self._buckets)}
        self._adapted_replays: dict[int, Callable[[], None]] = {}
        self._takes_adapters = True
        for rows in {self._buckets[0], most}:
            self._check(self._replays[rows], _trial_step(needs.windows, range(1, min(rows, 13) + 1)), rows)

    def take(self, step: Step) -> bool:
        """Whether it can run the step. For one with adapters it may first capture a graph."""
        if len(step.tokens) > self._buckets[-1] or step.media:
            return False
        if step.row_adapters is None:
            return True
        if self._takes_adapters and (rows := self._bucket_of(step)) not in self._adapted_replays:
            self._capture_adapted(step, rows)
        return self._takes_adapters

    def run(self, step: Step) -> Tensor:
        rows, replays = self._bucket_of(step), self._replays if step.row_adapters is None else self._adapted_replays
        return self._replay(replays[rows], step, rows)

    def forget_adapted(self) -> None:
        self._adapted_replays.clear()

    def _bucket_of(self, step: Step) -> int:
        return self._buckets[bisect_left(self._buckets, len(step.tokens))]

    def _capture(self, step: Step, rows: int) -> Callable[[], None]:
        packed = PackedStep(step, self._needs, rows)
        packed.send(self._device, self._words)
        return self._recorder.capture(partial(_run_into, self._logits, self._forward, packed.view(self._words)))

    def _capture_adapted(self, step: Step, rows: int) -> None:
        """The cache is in use, so the step itself is the trial. Running it again changes nothing."""
        try:
            self._check(replay := self._capture(step, rows), step, rows)
            self._adapted_replays[rows] = replay
        except torch.OutOfMemoryError:
            raise
        except Exception:
            log.exception("A CUDA graph failed its self-check. STEPS WITH ADAPTERS NOW RUN WITHOUT GRAPHS.")
            self._takes_adapters = False

    def _check(self, replay: Callable[[], None], step: Step, rows: int) -> None:
        self._logits.zero_()  # of what the capture's own run left
        replayed = self._replay(replay, step, rows)
        launched = self._forward(PackedStep(step, self._needs, rows).on(self._device))[: len(replayed)]
        check_agreement(f"the graph for {rows} rows", replayed, launched, self._dtype)

    def _replay(self, replay: Callable[[], None], step: Step, rows: int) -> Tensor:
        PackedStep(step, self._needs, rows).send(self._device, self._words)
        replay()
        return self._logits[: len(step.logit_rows)]
