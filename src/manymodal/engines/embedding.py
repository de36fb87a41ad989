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
from manymodal.engines.worker import Delivery, Job, WorkerEngine, deliver
from manymodal.nn.pooling import Pooler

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
            tasks, rows, inputs = zip(*batch, strict=True)
            vectors = self._model.pool(self._model.encode(inputs), [task.prompt.unpooled for task in tasks]).cpu()
            for task, row, vector in zip(tasks, rows, vectors, strict=True):
                task.vectors[row] = vector[: task.vectors.shape[1]]
            deliver([self._finish(task) for task in dict.fromkeys(tasks) if not task.left])
        return bool(self._tasks)

    def _plan(self) -> list[tuple[_Task, int, Sequence[int]]]:
        batch: list[tuple[_Task, int, Sequence[int]]] = []
        room = self._limits.tokens
        while self._tasks and len(batch) < self._limits.inputs:
            task = self._tasks[0]
            if (room := room - len(task.left[-1][1])) < 0 and batch:
                break
            batch.append((self._tasks.popleft(), *task.left.pop()))
            if task.left:
                self._tasks.append(task)
        return batch

    def _finish(self, task: _Task) -> Delivery:
        is_renormalised = self._model.normalises and task.prompt.dimensions
        vectors = (F.normalize(task.vectors) if is_renormalised else task.vectors).numpy()
        if not np.isfinite(vectors).all():
            return task.job, GenerationFailed("The model gave values that are not numbers. Try --dtype float32.")
        return task.job, EmbeddingOutput(None, finish_reason="stop", vectors=vectors)
