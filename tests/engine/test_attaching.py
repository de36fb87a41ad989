"""Adapters come and go on the engine's thread, and nobody who waits for that is left waiting."""

import asyncio
from dataclasses import replace

import pytest

from manymodal.core.adapter import Adapter, TakesAdapters
from manymodal.core.errors import EngineUnavailable, GenerationFailed, InvalidRequest
from manymodal.core.request import RawPrompt
from tests.support.running import alone, greedy, is_idle, load


def with_adapter(model, adapter, max_tokens=4):
    prompt, sampling = greedy(model, RawPrompt([9] * 40), max_tokens)
    return prompt, replace(sampling, adapter=adapter)


def test_an_adapter_that_takes_anothers_id_does_not_take_its_prefixes(tiny_text):
    model, cached = load(tiny_text), []
    for key in (b"a", b"b", b"a"):
        asyncio.run(model.engine.attach(adapter := Adapter("tuned", key, 0, {})))
        cached.append(alone(model, with_adapter(model, adapter))[0].cached_tokens)
        asyncio.run(model.engine.detach(adapter))
    assert cached == [0, 0, 32]
    with pytest.raises(GenerationFailed):
        alone(model, with_adapter(model, adapter))


def test_a_request_never_outlives_its_adapter(tiny_text):
    model, adapter = load(tiny_text), Adapter("tuned", b"a", 0, {})
    model.engine._advance = lambda: False  # so it stays in the queue

    async def detach_under_a_request():
        await model.engine.attach(adapter)
        await asyncio.gather(anext(model.engine.generate(*with_adapter(model, adapter))), model.engine.detach(adapter))

    with pytest.raises(EngineUnavailable, match="tuned has been removed"):
        asyncio.run(detach_under_a_request())
    assert is_idle(model.engine)


def test_a_closed_engine_refuses_to_attach_and_has_nothing_to_detach(tiny_text):
    engine, adapter = load(tiny_text).engine, Adapter("tuned", b"a", 0, {})
    engine.close()
    with pytest.raises(EngineUnavailable):
        asyncio.run(engine.attach(adapter))
    asyncio.run(engine.detach(adapter))


def test_another_engine_refuses_a_request_with_an_adapter(tiny_text):
    model = load(tiny_text, engine="reference")
    assert not isinstance(model.engine, TakesAdapters)
    with pytest.raises(InvalidRequest, match="batched engine"):
        alone(model, with_adapter(model, Adapter("tuned", b"a", 0, {})))
