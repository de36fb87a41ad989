"""Raw measurements, written to disk as they are taken.

A figure that was not measured reads as NaN, which passes through any arithmetic and prints as a blank.
"""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

Figures = dict[str, float]


@dataclass
class Run:
    """One run of one section. Figures are never compared across runs."""

    started: str
    hardware: str
    seconds: float = 0.0
    facts: dict[str, Any] = field(default_factory=dict)  # what a report needs besides measurements
    samples: list[dict[str, Any]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def by_round(self, contender: str, figure: str) -> dict[int, float]:
        own = (sample for sample in self.samples if sample["contender"] == contender)
        return {sample["round"]: sample["figures"][figure] for sample in own if figure in sample["figures"]}

    def median(self, contender: str, figure: str) -> float:
        return statistics.median(self.by_round(contender, figure).values() or [math.nan])

    @property
    def rounds(self) -> int:
        return max((sample["round"] for sample in self.samples), default=0)


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.runs = self._read()

    def _read(self) -> dict[str, Run]:
        stored = json.loads(self.path.read_text()) if self.path.exists() else {}
        return {section: Run(**run) for section, run in stored.items()}

    def save(self, section: str, run: Run) -> None:
        self.runs = self._read() | {section: run}
        unfinished = self.path.with_suffix(".part")
        unfinished.write_text(json.dumps({name: asdict(run) for name, run in self.runs.items()}, indent=1))
        unfinished.replace(self.path)
