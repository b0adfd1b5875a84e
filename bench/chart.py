"""Draw docs/speed.svg from the throughput table in docs/performance.md."""

import re
from pathlib import Path

_DOCS = Path(__file__).parent.parent / "docs"
_SECTION_HEADING = "## Throughput against llama.cpp"
# This captures the case and the ratio of a row such as `| Zen 3, 1 client | 70.6 | 46.9 | 1.51 |`.
_TABLE_ROW = re.compile(r"^\| (.+) \| [\d.]+ \| [\d.]+ \| ([\d.]+) \|$", re.MULTILINE)

# These sizes are in pixels.
_CHART_WIDTH = 770
_BARS_LEFT = 330
_BARS_TOP = 34
_BOTTOM_MARGIN = 16
_ROW_HEIGHT = 24
_UNIT_WIDTH = 85  # A bar this wide stands for a ratio of 1.


def _read_ratios() -> list[tuple[str, str]]:
    """Return the name of each case, and its ratio as the table writes it."""
    page = (_DOCS / "performance.md").read_text("utf-8")
    _, from_heading = page.split(_SECTION_HEADING)
    section, _, _ = from_heading.partition("\n## ")
    return _TABLE_ROW.findall(section)


def _bar(index: int, name: str, ratio: str) -> list[str]:
    top = _BARS_TOP + index * _ROW_HEIGHT
    baseline = top + 13
    width = round(float(ratio) * _UNIT_WIDTH)
    return [
        f'<text x="{_BARS_LEFT - 8}" y="{baseline}" text-anchor="end">{name}</text>',
        f'<rect x="{_BARS_LEFT}" y="{top}" width="{width}" height="17" fill="#3a9aa0"/>',
        f'<text x="{_BARS_LEFT + width + 6}" y="{baseline}">{ratio}x</text>',
    ]


def main() -> None:
    ratios = _read_ratios()
    height = _BARS_TOP + _ROW_HEIGHT * len(ratios) + _BOTTOM_MARGIN
    size = f'width="{_CHART_WIDTH}" height="{height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="#fff"/>',
    ]
    for index, (name, ratio) in enumerate(ratios):
        lines += _bar(index, name, ratio)
    parity_x = _BARS_LEFT + _UNIT_WIDTH
    lines += [
        f'<path d="M{parity_x} 26V{height - 14}" stroke="#000" stroke-dasharray="3"/>',
        f'<text x="{parity_x}" y="19" text-anchor="middle">llama.cpp = 1</text>',
        "</svg>",
    ]
    (_DOCS / "speed.svg").write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    main()
