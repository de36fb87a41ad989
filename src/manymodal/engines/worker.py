"""The bridge between asyncio readers and an engine's own thread. No reader is ever left waiting."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import Future, InvalidStateError

import torch

from manymodal.backends.cuda.runtime import lost_gpu
from manymodal.core.adapter import TakesAdapters
from manymodal.core.engine import EngineLoad, Output
from manymodal.core.errors import ApiError, EngineUnavailable, GenerationFailed, InvalidRequest
from manymodal.core.prompt import Prompt
from manymodal.core.sampling import Sampling
from manymodal.engines.model_thread import ModelThread
from manymodal.engines.time_sharing import time_share_of

log = logging.getLogger(__name__)

_DIED = "The model's worker has died. It will be loaded again."
_SHUT_DOWN = "The model has been shut down."
_lost_gpus: set[int] = set()


class Job:
    """One choice being generated. Once `abandoned`, nobody is reading and the engine should drop it."""

    def __init__(self, prompt: Prompt, sampling: Sampling) -> None:
        self.prompt = prompt
        self.sampling = sampling
        self.abandoned = False
        self.loop = asyncio.get_running_loop()
        self.results: asyncio.Queue[Output | ApiError] = asyncio.Queue()


class _Errand:
    """Work for the engine's thread that is no job. It is done even if its caller has left."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self.outcome: Future[None] = Future()

    def run(self) -> None:
        try:
            self._work()
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # or they keep the weights
            self.end(error)
        else:
            self.end()

    def end(self, error: Exception | None = None) -> None:
        with contextlib.suppress(InvalidStateError):
            self.outcome.set_exception(error) if error else self.outcome.set_result(None)


Delivery = tuple[Job, Output | ApiError]


def _put_all(deliveries: list[Delivery]) -> None:
    for job, result in deliveries:
        job.results.put_nowait(result)


def deliver(deliveries: Iterable[Delivery]) -> None:
    """Hand results to their readers, waking each event loop once."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[Delivery]] = defaultdict(list)
    for delivery in deliveries:
        by_loop[delivery[0].loop].append(delivery)
    for loop, batch in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed, and its readers with it
            loop.call_soon_threadsafe(_put_all, batch)


def failure(error: BaseException) -> ApiError:
    if not isinstance(error, InvalidRequest):  # which may quote the request
        log.error("A request failed in the model.", exc_info=error)
        if (gpu := lost_gpu()) is not None:
            _lost_gpus.add(gpu)
    return error if isinstance(error, ApiError) else GenerationFailed.because(error)


class WorkerEngine(ABC):
    name: str
    description: str
    choices_at_once = 1

    def __init__(self, context_length: int, stall_timeout: float, device: str = "cpu") -> None:
        self.context_length = context_length
        self._stall_timeout = stall_timeout
        self._inbox: queue.SimpleQueue[Job | _Errand | None] = queue.SimpleQueue()
        self._open_jobs: set[Job] = set()
        self._open_errands: set[_Errand] = set()
        self._last_progress: float | None = None  # None while idle
        self._time_share = time_share_of(device)
        self._uses_cuda = device.startswith("cuda")
        self._closed = threading.Event()
        self._why_closed = _DIED
        self._thread = ModelThread(self._work, f"{self.name} engine", stop=lambda: self._shut(_SHUT_DOWN))
        self._thread.start()
        threading.Thread(target=self._watch, name="engine watchdog", daemon=True).start()

    @abstractmethod
    def _add(self, job: Job) -> None: ...

    @abstractmethod
    def _advance(self) -> bool:
        """Do a piece of work, and say whether more is left."""

    @abstractmethod
    def _reset(self) -> None:
        """Forget every job, after an error that no single one explains."""

    @abstractmethod
    def _release(self) -> None:
        """Let go of the weights, whoever may still hold the engine."""

    def load(self) -> EngineLoad:
        jobs = len(self._open_jobs)
        return EngineLoad(min(jobs, 1), max(jobs - 1, 0))

    @property
    def is_alive(self) -> bool:
        return not self._closed.is_set()

    async def generate(self, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[Output, None]:
        if sampling.adapter and not isinstance(self, TakesAdapters):
            raise InvalidRequest(f"Adapters need the batched engine, and this model is on {self.name}.", "model")
        job = Job(prompt, sampling)
        self._open_jobs.add(job)
        try:
            if fault := self.fault():
                raise EngineUnavailable(fault)
            self._inbox.put(job)
            while True:
                result = await job.results.get()
                if isinstance(result, ApiError):
                    raise result
                yield result
                if result.finish_reason:
                    return
        finally:
            job.abandoned = True
            self._open_jobs.discard(job)

    async def _between_steps(self, work: Callable[[], None]) -> None:
        """Run it on the engine's thread, and raise what it raises."""
        self._open_errands.add(errand := _Errand(work))
        try:
            self._inbox.put(errand)
            if fault := self.fault():
                raise EngineUnavailable(fault)
            await asyncio.wrap_future(errand.outcome)
        finally:
            self._open_errands.discard(errand)

    def fault(self) -> str | None:
        if self._closed.is_set():
            return self._why_closed
        if self._uses_cuda and _lost_gpus:
            return f"GPU {min(_lost_gpus)} has failed in a way that only restarting the server mends."
        since = self._last_progress
        if since is not None and time.monotonic() - since > self._stall_timeout:
            return f"The model has made no progress for {self._stall_timeout:g} s (--stall-timeout)."
        return None

    def stall(self) -> str | None:
        fault = self.fault()
        return fault if self.is_alive else None

    def close(self, reason: str = _SHUT_DOWN) -> None:
        self._shut(reason)
        self._thread.join(timeout=2)

    def _shut(self, reason: str) -> None:
        if not self._closed.is_set():
            self._why_closed = reason
            self._closed.set()
        self._wake()
        self._turn_away(self._why_closed)

    def _turn_away(self, reason: str) -> None:
        self._fail_open_jobs(EngineUnavailable(reason))
        for errand in self._open_errands.copy():
            errand.end(EngineUnavailable(reason))

    def _wake(self) -> None:
        self._inbox.put(None)

    def _wait_for_news(self) -> None:
        """Sleep until a job comes or `_wake` is called, but not so long that a departure goes unnoticed."""
        self._time_share.leave(self)
        with contextlib.suppress(queue.Empty):
            if job := self._inbox.get(timeout=min(0.1, self._stall_timeout / 4)):
                self._take(job)

    def _take(self, job: Job | _Errand) -> None:
        if isinstance(job, _Errand):
            job.run()
            return
        try:
            self._add(job)
        except Exception as error:
            deliver([(job, failure(error))])

    def _begin_step(self) -> None:
        self._time_share.take(self)
        self._last_progress = time.monotonic()

    def _fail_open_jobs(self, error: ApiError) -> None:
        jobs = self._open_jobs.copy()
        for job in jobs:
            job.abandoned = True
        deliver((job, error) for job in jobs)

    def _work(self) -> None:
        try:
            self._serve()
        except BaseException:
            log.exception("A model's worker has died.")
        finally:
            self._shut(_DIED)
            self._time_share.leave(self)
            self._release()

    @torch.inference_mode()
    def _serve(self) -> None:
        busy = False
        while not self._closed.is_set():
            try:
                if not busy:
                    self._last_progress = None
                    self._time_share.leave(self)
                while (not busy or not self._inbox.empty()) and (job := self._inbox.get()):
                    self._take(job)
                    busy = True
                self._begin_step()
                busy = self._advance()
            except Exception as error:
                self._fail_open_jobs(failure(error))
                self._reset()
                busy = False

    def _watch(self) -> None:
        while not self._closed.wait(min(1.0, self._stall_timeout / 4)):
            if fault := self.fault():
                self._turn_away(fault)
