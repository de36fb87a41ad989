"""Loading a model and running requests through it, with no HTTP."""

import asyncio
import time

from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.options import Options
from manymodal.core.request import Request
from manymodal.loading.source import load_model

loaded = []


def load(folder, name="tiny", **settings):
    loaded.append(load_model(ModelEntry(model=str(folder), name=name), Settings(**{"device": "cpu", **settings})))
    return loaded[-1]


def greedy(model, given, max_tokens=12, **options):
    """A (prompt, sampling) pair."""
    request = Request(given, Options(max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=0, **options))
    prompt = model.family.build_inputs(request)
    return prompt, model.family.build_generate_kwargs(request, prompt)


def together(model, jobs, *, return_exceptions=False):
    """Each job's outputs, all submitted at once."""

    async def one(prompt, sampling):
        return [output async for output in model.engine.generate(prompt, sampling)]

    async def gather():
        return await asyncio.gather(*(one(*job) for job in jobs), return_exceptions=return_exceptions)

    return asyncio.run(gather())


def alone(model, job):
    return together(model, [job])[0]


def tokens_and_scores(outputs):
    return [output.token_id for output in outputs], [output.score.logprob for output in outputs]


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def is_idle(engine):
    scheduler = engine.scheduler
    return not scheduler.running and not scheduler.waiting and not scheduler.cache.used
