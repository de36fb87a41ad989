"""The engine for embedding models. Each batch takes inputs from every waiting request in turn."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.core.embedding import EmbeddingOutput, EmbeddingPrompt
from manymodal.core.errors import GenerationFailed
from manymodal.engines.sampler import NOT_FINITE
from manymodal.engines.worker import Delivery, Job, WorkerEngine, deliver, failure
from manymodal.families.embedding.pooling import Pooler

# Gives [tokens, width] for each input.
TextEncoder = Callable[[Sequence[Sequence[int]]], Sequence[Tensor]]


class BatchLimits(NamedTuple):
    tokens: int  # an input that is longer runs alone
    inputs: int


class EmbeddingModel(NamedTuple):
    encode: TextEncoder
    pool: Pooler
    width: int
    normalises: bool


class _Task:
    def __init__(self, job: Job, width: int) -> None:
        self.job = job
        self.prompt = prompt = cast(EmbeddingPrompt, job.prompt)
        bounds = itertools.pairwise(itertools.accumulate(prompt.lengths, initial=0))
        inputs = enumerate(prompt.token_ids[start:end] for start, end in bounds)
        self.left = sorted(inputs, key=lambda item: len(item[1]))  # so that a batch's lengths are alike
        self.vectors = torch.empty(len(self.left), prompt.dimensions or width)


class _Input(NamedTuple):
    task: _Task
    row: int  # in the task's vectors
    token_ids: Sequence[int]


class EmbeddingEngine(WorkerEngine):
    def __init__(
        self,
        model: EmbeddingModel,
        limits: BatchLimits,
        *,
        name: str,
        description: str,
        device: str,
        context_length: int,
        stall_timeout: float,
    ) -> None:
        self.name, self.description = name, description
        self._model, self._limits = model, limits
        self._reset()
        super().__init__(context_length, stall_timeout, device)

    def _reset(self) -> None:
        self._tasks: deque[_Task] = deque()

    def _release(self) -> None:
        del self._model
        self._reset()

    def _add(self, job: Job) -> None:
        self._tasks.append(_Task(job, self._model.width))

    def _advance(self) -> bool:
        self._tasks = deque(task for task in self._tasks if not task.job.abandoned)
        if batch := self._plan():
            deliver(self._run(batch))
        return bool(self._tasks)

    def _run(self, batch: list[_Input]) -> list[Delivery]:
        tasks = list(dict.fromkeys(one.task for one in batch))
        try:
            states = self._model.encode([one.token_ids for one in batch])
            vectors = self._model.pool(states, [one.task.prompt.unpooled for one in batch]).cpu()
        except Exception as error:
            if len(tasks) == 1:
                self._tasks = deque(task for task in self._tasks if task is not tasks[0])
                return [(tasks[0].job, failure(error))]
        else:
            for (task, row, _), vector in zip(batch, vectors, strict=True):
                task.vectors[row] = vector[: task.vectors.shape[1]]
            return [self._finish(task) for task in tasks if not task.left]
        # Each request runs by itself, so that only the one at fault fails.
        return [delivery for task in tasks for delivery in self._run([one for one in batch if one.task is task])]

    def _plan(self) -> list[_Input]:
        batch: list[_Input] = []
        room = self._limits.tokens
        while self._tasks and len(batch) < self._limits.inputs:
            task = self._tasks[0]
            if (room := room - len(task.left[-1][1])) < 0 and batch:
                break
            batch.append(_Input(self._tasks.popleft(), *task.left.pop()))
            if task.left:
                self._tasks.append(task)
        return batch

    def _finish(self, task: _Task) -> Delivery:
        is_renormalised = self._model.normalises and task.prompt.dimensions
        vectors = (F.normalize(task.vectors) if is_renormalised else task.vectors).numpy()
        if not np.isfinite(vectors).all():
            return task.job, GenerationFailed(NOT_FINITE)
        return task.job, EmbeddingOutput(None, finish_reason="stop", vectors=vectors)
