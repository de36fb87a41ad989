"""Markdown tables of figures, with blanks for what was not measured."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


def number(value: float, unit: str = "") -> str:
    if math.isnan(value):
        return ""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}{unit}"


def times(ratio: float) -> str:
    return "" if math.isnan(ratio) else f"{ratio:.{2 if ratio >= 0.1 else 3}f}x"


def percent(share: float) -> str:
    return "" if math.isnan(share) else f"{share:.0%}"


@dataclass(frozen=True)
class Target:
    comparison: Literal["at least", "at most", "under"]
    ratio: float

    def cells(self, ratio: float) -> list[str]:
        """Under the headings JUDGED."""
        met = "yes" if _COMPARISONS[self.comparison](ratio, self.ratio) else "NO"
        return [times(ratio), f"{self.comparison} {self.ratio:g}x", "not measured" if math.isnan(ratio) else met]


JUDGED = ("Ratio", "Target", "Met")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, *([*row, *[""] * (len(headings) - len(row))] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
