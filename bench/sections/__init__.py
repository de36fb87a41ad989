"""The benchmark's sections. Each measures into a run, and reports from that run alone."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.results import Run
from bench.rounds import Recorder
from bench.sections import (
    adapters,
    bits,
    families,
    full_size,
    isa,
    limits,
    many_models,
    model_impl,
    peers,
    quality,
    rerank,
    scale,
    schema,
    speculation,
)


@dataclass(frozen=True)
class Section:
    measure: Callable[[Recorder], None]
    report: Callable[[Run], str]
    rounds: int = 3
    by_default: bool = True


SECTIONS = {
    "limits": Section(limits.measure, limits.report),
    "peers": Section(peers.measure, peers.report),
    "bits": Section(bits.measure, bits.report),
    "quality": Section(quality.measure, quality.report, rounds=1),
    "speculation": Section(speculation.measure, speculation.report),
    "draft-model": Section(speculation.measure_draft_model, speculation.report_draft_model),
    "adapters": Section(adapters.measure, adapters.report),
    "families": Section(families.measure, families.report),
    "model-impl": Section(model_impl.measure, model_impl.report),
    "rerank": Section(rerank.measure, rerank.report),
    "many-models": Section(many_models.measure, many_models.report),
    "schema": Section(schema.measure, schema.report, rounds=1),
    "scale": Section(scale.measure, scale.report, rounds=1),
    "isa": Section(isa.measure, isa.report, rounds=1),
    "full-size": Section(full_size.measure, full_size.report, rounds=1, by_default=False),
}
