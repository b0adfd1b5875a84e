"""Draw docs/speed.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

_DOCS = Path(__file__).parent.parent / "docs"
_LEFT, _UNIT, _ROW = 290, 85, 24


def main() -> None:
    page = (_DOCS / "performance.md").read_text("utf-8").partition("\n## Speculative decoding")[0]
    rows = re.findall(r"^\| (.+) \| [\d.]+ \| [\d.]+ \| ([\d.]+) \|$", page, re.MULTILINE)
    height, par = _ROW * len(rows) + 50, _LEFT + _UNIT
    parts = [f'<rect width="730" height="{height}" fill="#fff"/>']
    for index, (name, ratio) in enumerate(rows):
        y, width = 34 + index * _ROW, round(float(ratio) * _UNIT)
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 13}" text-anchor="end">{name}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{width}" height="17" fill="#3a9aa0"/>',
            f'<text x="{_LEFT + width + 6}" y="{y + 13}">{ratio}x</text>',
        ]
    parts += [
        f'<path d="M{par} 26V{height - 14}" stroke="#000" stroke-dasharray="3"/>',
        f'<text x="{par}" y="19" text-anchor="middle">llama.cpp = 1</text>',
    ]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="730" height="{height}"'
    body = "\n".join(parts)
    svg = f'<svg {frame} font-family="sans-serif" font-size="13">\n{body}\n</svg>\n'
    (_DOCS / "speed.svg").write_text(svg, "utf-8")


if __name__ == "__main__":
    main()
