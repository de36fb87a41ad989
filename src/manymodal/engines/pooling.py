"""The engine for embedding models and rerankers. Each batch takes inputs from every waiting request in turn."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.core.embedding import EmbeddingOutput, EmbeddingPrompt, TypedIds
from manymodal.core.errors import GenerationFailed
from manymodal.engines.sampler import NOT_FINITE
from manymodal.engines.worker import Delivery, Job, WorkerEngine, deliver, failure

# Gives [tokens, width] for each input, or only the row that is pooled.
TextEncoder = Callable[[Sequence[Sequence[int]]], Sequence[Tensor]]
# Gives a vector for each of those, leaving out so many tokens at its start.
Pool = Callable[[Sequence[Tensor], Sequence[int]], Tensor]


class BatchLimits(NamedTuple):
    tokens: int  # an input that is longer runs alone
    inputs: int


class EmbeddingModel(NamedTuple):
    encode: TextEncoder
    pool: Pool
    width: int
    normalises: bool


class _Request:
    def __init__(self, job: Job, width: int) -> None:
        self.job = job
        self.prompt = prompt = cast(EmbeddingPrompt, job.prompt)
        bounds = itertools.pairwise(itertools.accumulate(prompt.lengths, initial=0))
        ids, types = prompt.token_ids, prompt.type_ids
        inputs = enumerate(TypedIds(ids[a:b], types[a:b]) if types else ids[a:b] for a, b in bounds)
        self.left = sorted(inputs, key=lambda item: len(item[1]))  # so that a batch's lengths are alike
        self.vectors = torch.empty(len(self.left), prompt.dimensions or width)


class _Input(NamedTuple):
    request: _Request
    row: int  # in the request's vectors
    token_ids: Sequence[int]


class PoolingEngine(WorkerEngine):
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
        self._requests: deque[_Request] = deque()

    def _release(self) -> None:
        del self._model
        self._reset()

    def _add(self, job: Job) -> None:
        self._requests.append(_Request(job, self._model.width))

    def _advance(self) -> bool:
        self._requests = deque(request for request in self._requests if not request.job.abandoned)
        if batch := self._plan():
            deliver(self._run(batch))
        return bool(self._requests)

    def _run(self, batch: list[_Input]) -> list[Delivery]:
        requests = list(dict.fromkeys(one.request for one in batch))
        try:
            states = self._model.encode([one.token_ids for one in batch])
            vectors = self._model.pool(states, [one.request.prompt.unpooled for one in batch]).cpu()
        except Exception as error:
            if len(requests) == 1:
                self._requests = deque(request for request in self._requests if request is not requests[0])
                return [(requests[0].job, failure(error))]
        else:
            for (request, row, _), vector in zip(batch, vectors, strict=True):
                request.vectors[row] = vector[: request.vectors.shape[1]]
            return [self._finish(request) for request in requests if not request.left]
        # Each request runs by itself, so that only the one at fault fails.
        return [
            delivery for request in requests for delivery in self._run([one for one in batch if one.request is request])
        ]

    def _plan(self) -> list[_Input]:
        batch: list[_Input] = []
        room = self._limits.tokens
        while self._requests and len(batch) < self._limits.inputs:
            request = self._requests[0]
            if (room := room - len(request.left[-1][1])) < 0 and batch:
                break
            batch.append(_Input(self._requests.popleft(), *request.left.pop()))
            if request.left:
                self._requests.append(request)
        return batch

    def _finish(self, request: _Request) -> Delivery:
        is_renormalised = request.prompt.normalize or (self._model.normalises and request.prompt.dimensions)
        vectors = (F.normalize(request.vectors) if is_renormalised else request.vectors).numpy()
        if not np.isfinite(vectors).all():
            return request.job, GenerationFailed(NOT_FINITE)
        return request.job, EmbeddingOutput(None, finish_reason="stop", vectors=vectors)
