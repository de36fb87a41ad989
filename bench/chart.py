"""Draws the README's chart: a panel of bars for each figure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from bench.tables import number

_COLUMNS, _PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _ROW, _MARGIN, _HEADER = 2, 420, 100, 230, 22, 24, 76
# The chart paints its own background, so it stays readable where the page's theme is not the system's.
_STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 17px } .title, .strong { font-weight: 600 } .quiet { fill: #59636e }
.page { fill: #ffffff; stroke: #d1d9e0 } .ours { fill: #0969da } .peer { fill: #afb8c1 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .quiet { fill: #9198a1 }
  .page { fill: #0d1117; stroke: #3d444d } .ours { fill: #4493f8 } .peer { fill: #656c76 }
}
"""


@dataclass(frozen=True)
class Panel:
    title: str
    note: str
    bars: Mapping[str, float]  # ours first


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(content)}</text>'


def _panel(panel: Panel, x: int, y: int) -> Iterator[str]:
    yield _text(x, y + 14, panel.title, "strong")
    yield _text(x, y + 32, panel.note, "quiet")
    for index, (name, value) in enumerate(panel.bars.items()):
        left, top = x + _LABEL_WIDTH, y + (2 + index) * _ROW
        width = max(1.0, _BAR_WIDTH * value / max(panel.bars.values()))
        fill, style = ("peer", "") if index else ("ours", "strong")
        yield _text(x, top + 13, name, style)
        yield f'<rect x="{left}" y="{top}" width="{width:.1f}" height="16" rx="2" class="{fill}"/>'
        yield _text(left + width + 6, top + 13, number(value), style)


def draw(title: str, subtitle: str, panels: Sequence[Panel]) -> str:
    shapes, y = [_text(_MARGIN, 34, title, "title"), _text(_MARGIN, 55, subtitle, "quiet")], _HEADER
    for row in range(math.ceil(len(panels) / _COLUMNS)):
        beside = panels[row * _COLUMNS :][:_COLUMNS]
        for column, panel in enumerate(beside):
            shapes += _panel(panel, _MARGIN + column * _PANEL_WIDTH, y)
        y += (2 + max(len(panel.bars) for panel in beside)) * _ROW + 16
    width = _MARGIN + _COLUMNS * _PANEL_WIDTH
    opening = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}" viewBox="0 0 {width} {y}" role="img">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style>",
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{y - 1}" rx="6" class="page"/>',
    ]
    return "\n".join([*opening, *shapes, "</svg>\n"])
