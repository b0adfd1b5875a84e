"""Draw docs/speed.svg, a chart of speed against KL, from the table in docs/performance.md."""

from pathlib import Path
from typing import NamedTuple

_DOCS = Path(__file__).parent.parent / "docs"
_SECTION_HEADING = "## Speed against quality"
_COLOR_BY_SERVER = {"Tokenwell": "#1b7f86", "ik_llama.cpp": "#b8590a", "llama.cpp": "#666666"}

# These sizes are in pixels.
_WIDTH = 770
_HEIGHT = 480
_LEFT = 60
_RIGHT = 600
_TOP = 20
_BOTTOM = 430
_KL_TICKS = (0, 0.05, 0.1, 0.15, 0.2)
_SPEED_TICKS = (0, 25, 50, 75, 100, 125)


class _Point(NamedTuple):
    """A point is one row of the table."""

    server: str
    weights: str
    kl: float
    speed: float


def _read_points() -> list[_Point]:
    page = (_DOCS / "performance.md").read_text("utf-8")
    _, from_heading = page.split(_SECTION_HEADING)
    section, _, _ = from_heading.partition("\n## ")
    points = []
    for line in section.splitlines():
        cells = [cell.strip(" `") for cell in line.strip("|").split("|")]
        if cells[0] in _COLOR_BY_SERVER:
            server, weights, _megabytes, kl, speed = cells
            points.append(_Point(server, weights, float(kl), float(speed)))
    return points


def _x(kl: float) -> int:
    return round(_LEFT + (_RIGHT - _LEFT) * kl / _KL_TICKS[-1])


def _y(speed: float) -> int:
    return round(_BOTTOM - (_BOTTOM - _TOP) * speed / _SPEED_TICKS[-1])


def _axes() -> list[str]:
    lines = []
    for kl in _KL_TICKS:
        lines.append(f'<path d="M{_x(kl)} {_TOP}V{_BOTTOM}" stroke="#e4e4e4"/>')
        lines.append(f'<text x="{_x(kl)}" y="{_BOTTOM + 18}" text-anchor="middle">{kl}</text>')
    for speed in _SPEED_TICKS:
        lines.append(f'<path d="M{_LEFT} {_y(speed)}H{_RIGHT}" stroke="#e4e4e4"/>')
        lines.append(f'<text x="{_LEFT - 8}" y="{_y(speed) + 4}" text-anchor="end">{speed}</text>')
    return [
        *lines,
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_BOTTOM + 40}" text-anchor="middle">'
        "KL divergence from the float32 model, in nats (lower is better)</text>",
        f'<text transform="translate(18 {(_TOP + _BOTTOM) // 2}) rotate(-90)" '
        'text-anchor="middle">Tokens per second</text>',
    ]


def _marker(point: _Point) -> list[str]:
    x = _x(point.kl)
    y = _y(point.speed)
    color = _COLOR_BY_SERVER[point.server]
    return [
        f'<circle cx="{x}" cy="{y}" r="5" fill="{color}"/>',
        f'<text x="{x + 9}" y="{y + 4}" fill="{color}">{point.server} {point.weights}</text>',
    ]


def main() -> None:
    size = f'width="{_WIDTH}" height="{_HEIGHT}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="#fff"/>',
        *_axes(),
    ]
    for point in _read_points():
        lines += _marker(point)
    (_DOCS / "speed.svg").write_text("\n".join([*lines, "</svg>"]) + "\n", "utf-8")


if __name__ == "__main__":
    main()
