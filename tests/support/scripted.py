"""An engine that says what a test tells it to, for the rules that lie above the model."""

import threading

from manymodal.core.engine import Output
from manymodal.engines.worker import WorkerEngine, deliver, failure


class ScriptedEngine(WorkerEngine):
    """Each step of `script` is a token id, an exception to raise, or a threading.Event to wait for."""

    name = description = "scripted"

    def __init__(self, context_length, stall_timeout=600):
        self.script = []
        self.jobs = []
        self._waiting = []
        super().__init__(context_length, stall_timeout)

    def _add(self, job):
        self.jobs.append(job)
        self._waiting.append(job)

    def _reset(self):
        self._waiting.clear()

    _release = _reset

    def _advance(self):
        if self._waiting:
            self._play(self._waiting.pop(0))
        return bool(self._waiting)

    def _play(self, job):
        generated = 0
        for step in self.script:
            if isinstance(step, Exception):
                return deliver([(job, failure(step))])
            if isinstance(step, threading.Event):
                step.wait(30)
                continue
            generated += 1
            reason = job.sampling.finish_reason(step, generated)
            deliver([(job, Output(step, finish_reason=reason))])
            if reason:
                return None
        return deliver([(job, failure(AssertionError("the script ran out")))])
