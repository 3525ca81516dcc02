"""Plot a tuning run as SVG, with a bar for each median and a dot for each repeat."""

from collections.abc import Sequence

from rocmbuild.tuning.results import Row
from rocmbuild.ui.plots import add, picture, text_of

_LEFT, _BAR, _WIDTH, _TOP, _ROW = 190, 360, 1000, 50, 30


def draw(title: str, rows: Sequence[Row]) -> str:
    svg = picture(_WIDTH, _TOP + _ROW * len(rows) + 10)
    add(svg, "text", f"Output tokens a second: {title}", x=10, y=25, font_weight="bold")
    scale = _BAR / (max(speed for row in rows for speed in row.speeds) or 1)
    for number, row in enumerate(rows):
        y, colour = _TOP + _ROW * number, "#0072b2" if row.won else "#bbb"
        add(svg, "text", row.name, x=_LEFT - 10, y=y + 14, text_anchor="end")
        add(svg, "rect", x=_LEFT, y=y, width=round(row.median * scale, 1), height=20, fill=colour)
        for speed in row.speeds:
            add(svg, "circle", cx=round(_LEFT + speed * scale, 1), cy=y + 10, r=2.5)
        figure = f"{row.median:.3g}; " if row.speeds else ""
        add(svg, "text", figure + row.verdict[:65], x=_LEFT + _BAR + 15, y=y + 14)
    return text_of(svg)
