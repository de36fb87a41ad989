"""Shared by the sections that compare two ways of running the daemon."""

from collections.abc import Mapping

from bench.results import Run
from bench.tables import JUDGED, Target, number, table


def compare_rates(run: Run, variant: str, baseline: str, targets: Mapping[str, Target]) -> str:
    rows = []
    for workload, target in targets.items():
        new, old = (run.median(name, f"{workload}_tok_s") for name in (variant, baseline))
        rows.append([f"`{workload}`", number(new), number(old), *target.cells(new / old)])
    return table(["Tokens a second", variant, baseline, *JUDGED], rows)
