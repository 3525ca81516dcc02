"""The benchmark as a picture: for each kind of build, our time as a share of stock's."""

from collections.abc import Mapping

_WIDTH, _LEFT, _BAR, _ROW = 760, 130, 470, 52


def draw(rows: Mapping[str, Mapping[str, float]]) -> str:
    parts = []
    for n, (name, row) in enumerate(rows.items()):
        top = 16 + n * _ROW
        parts.append(f'<text x="12" y="{top + 22}">{name}</text>')
        for down, width, colour, label in (
            (0, _BAR, "#b6bcc4", f"stock {row['baseline_seconds']:.0f} s"),
            (19, _BAR / row["ratio"], "#1f6feb", f"rocmbuild {row['seconds']:.1f} s"),
        ):
            y, label = top + down, label + (f", {row['ratio']:.1f}x as fast" if down else "")
            parts.append(
                f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="16" fill="{colour}"/>'
            )
            parts.append(f'<text x="{_LEFT + width + 8:.1f}" y="{y + 13}">{label}</text>')
    size = f'width="{_WIDTH}" height="{16 + len(rows) * _ROW}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">\n'
        f'<rect {size} fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
