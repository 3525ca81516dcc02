"""Plot benchmark and tuning runs as SVG."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from rocmbuild.serving.bench import FIGURES, BenchResult
from rocmbuild.tuning.results import Row

_PANEL, _WIDTH, _HEIGHT, _LEFT, _TOP = 340, 250, 200, 65, 40
_COLOURS = ("#0072b2", "#d55e00")
_BARS_LEFT, _BAR, _BARS_WIDTH, _BARS_TOP, _ROW = 190, 360, 1000, 50, 30


def draw_bench(named: Sequence[tuple[str, BenchResult]]) -> str:
    width, legend = _PANEL * len(FIGURES), _TOP + _HEIGHT + 65
    height = legend + 20 * len(named)
    svg = picture(width, height)
    for place, figure in enumerate(FIGURES):
        panel = add(svg, "g", transform=f"translate({place * _PANEL + _LEFT} {_TOP})")
        _panel(panel, figure, [report for _, report in named])
    for row, (name, report) in enumerate(named):
        label = f"{name} ({report.load.input_len} tokens in, {report.load.output_len} out)"
        add(svg, "text", label, x=_LEFT, y=legend + 20 * row, fill=_COLOURS[row])
    return text_of(svg)


def picture(width: int, height: int) -> Element:
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib |= {"font-family": "sans-serif", "font-size": "12"}
    add(svg, "rect", width=width, height=height, fill="white")
    return svg


def text_of(svg: Element) -> str:
    return tostring(svg, encoding="unicode") + "\n"


def add(parent: Element, tag: str, text: str = "", **attributes: object) -> Element:
    child = SubElement(parent, tag, {k.replace("_", "-"): str(v) for k, v in attributes.items()})
    child.text = "".join(filter(str.isprintable, text))  # XML can't hold control characters.
    return child


def draw_tuning(title: str, rows: Sequence[Row]) -> str:
    svg = picture(_BARS_WIDTH, _BARS_TOP + _ROW * len(rows) + 10)
    add(svg, "text", f"Output tokens a second: {title}", x=10, y=25, font_weight="bold")
    scale = _BAR / (max(speed for row in rows for speed in row.speeds) or 1)
    for number, row in enumerate(rows):
        y, colour = _BARS_TOP + _ROW * number, "#0072b2" if row.won else "#bbb"
        add(svg, "text", row.name, x=_BARS_LEFT - 10, y=y + 14, text_anchor="end")
        length = round(row.median * scale, 1)
        add(svg, "rect", x=_BARS_LEFT, y=y, width=length, height=20, fill=colour)
        for speed in row.speeds:
            add(svg, "circle", cx=round(_BARS_LEFT + speed * scale, 1), cy=y + 10, r=2.5)
        figure = f"{row.median:.3g}; " if row.speeds else ""
        add(svg, "text", figure + row.verdict[:65], x=_BARS_LEFT + _BAR + 15, y=y + 14)
    return text_of(svg)


def _panel(panel: Element, figure: str, reports: Sequence[BenchResult]) -> None:
    levels = sorted({run.concurrency for report in reports for run in report.runs})
    most = max(getattr(run, figure) for report in reports for run in report.runs) or 1
    decade = 10 ** math.floor(math.log10(most / 5))
    step = next(n * decade for n in (1, 2, 5, 10) if n * decade * 5 >= most)
    ticks = math.ceil(most / step)

    def x(level: int) -> float:
        """Return a concurrency's x position, on a log scale because levels usually double."""
        span = math.log(levels[-1] / levels[0])
        return round(_WIDTH * (math.log(level / levels[0]) / span if span else 0.5), 1)

    def y(value: float) -> float:
        return float(round(_HEIGHT * (1 - value / (ticks * step)), 1))

    add(panel, "text", FIGURES[figure], y=-16, font_weight="bold")
    for value in (tick * step for tick in range(ticks + 1)):
        add(panel, "line", x2=_WIDTH, y1=y(value), y2=y(value), stroke="#ddd")
        add(panel, "text", f"{value:g}", x=-8, y=y(value) + 4, text_anchor="end")
    for level in levels:
        add(panel, "text", str(level), x=x(level), y=_HEIGHT + 18, text_anchor="middle")
    add(panel, "text", "Concurrency", x=_WIDTH / 2, y=_HEIGHT + 36, text_anchor="middle")
    for report, colour in zip(reports, _COLOURS, strict=False):
        points = sorted((x(run.concurrency), y(getattr(run, figure))) for run in report.runs)
        path = " ".join(f"{across},{down}" for across, down in points)
        add(panel, "polyline", points=path, fill="none", stroke=colour, stroke_width=2)
        for across, down in points:
            add(panel, "circle", cx=across, cy=down, r=3.5, fill=colour)
