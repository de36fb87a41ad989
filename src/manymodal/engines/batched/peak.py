"""Measures the GPU memory that a model needs beside its weights and its cache, by running the worst that it can get."""

from collections.abc import Collection
from typing import Any

import torch

from manymodal.backends.cache import NO_STATE, CacheLayout, blocks_for
from manymodal.backends.cuda.runtime import release_cached_memory
from manymodal.backends.step import Segment, step_of
from manymodal.core.sampling import Sampling
from manymodal.engines.batched.scheduler import StepLimits
from manymodal.engines.sampler import Sampler, start_picking
from manymodal.layers.model import Model

_MARGIN = 1.15  # steps of other sizes leave gaps in the allocator's blocks


def run_largest_step(model: Model, limits: StepLimits, context_length: int) -> None:
    """A full batch beside a full chunk, all at the end of the context. Every page is the cache's first block."""
    layout = CacheLayout(model.cache_specs, model.backend.dtype)
    tables = {window: [0] * blocks_for(context_length) for window in layout.block_bytes}
    states = (0 if layout.state_bytes else NO_STATE, NO_STATE)
    chunk = min(limits.prefill_tokens + limits.bidirectional_span, context_length)
    segments = [Segment(context_length - 1, 1, tables, states=states)] * (limits.sequences - 1)
    segments.append(Segment(context_length - chunk, chunk, tables, states=states))
    scored = limits.scored_tokens + limits.bidirectional_span
    logit_rows = range(min(limits.sequences + scored, len(segments) - 1 + chunk))
    sampler = Sampler(Sampling(1, temperature=1, top_p=0.9, logprobs=20), ())
    with model.backend.running_steps():
        logits = model.forward(step_of(segments, logit_rows=logit_rows))
        start_picking(model.backend, logits, [sampler] * len(logits)).wait()


def _outside_the_allocator(gpu: int) -> int:
    free, total = torch.cuda.mem_get_info(gpu)
    return total - free - torch.cuda.memory_reserved(gpu)


@torch.inference_mode()
def measure_peak(
    model: Model, limits: StepLimits, context_length: int, largest_media: Any, gpus: Collection[int]
) -> dict[int, int] | None:
    """In bytes, for each GPU, or None if it does not fit even with next to no cache. The model must be allocated.

    Steps, graphs and the encoder each keep memory of their own, so their peaks add up.
    """
    release_cached_memory()
    before = {gpu: (torch.cuda.memory_reserved(gpu), _outside_the_allocator(gpu)) for gpu in gpus}
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    if limits.graph_rows:
        model.capture(limits.graph_rows, context_length)
    try:
        run_largest_step(model, limits, context_length)
        if largest_media is not None:
            model.encode(largest_media)
    except torch.OutOfMemoryError:
        return None
    return {
        gpu: int((torch.cuda.max_memory_reserved(gpu) - reserved) * _MARGIN)
        + max(_outside_the_allocator(gpu) - other, 0)
        for gpu, (reserved, other) in before.items()
    }
