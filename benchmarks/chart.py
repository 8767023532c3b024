"""Draws docs/h100.svg from the table that follows it in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| ?(.*?) ?\| `(.+)` \| ([\d,]+) \| ([\d,]+) \|[ \d,]*\| ([\d,]+) \|$", re.MULTILINE)
LEFT, SPAN, TOP, PITCH, BAR = 250, 440, 50, 32, 12
SERIES = {"Tenon": "#1f6feb", "vLLM": "#9aa4b1"}


def label(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR}" fill="{colour}"/>'


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text())
    width, height = LEFT + SPAN + 80, TOP + PITCH * len(rows) + 6
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>', label(12, 26, "Share of the H100's limit")]
    parts += [f'<path d="M{LEFT + SPAN} {TOP - 12}V{height - 6}" stroke="#57606a" stroke-dasharray="3"/>']
    parts += [label(LEFT + SPAN, 26, "100%", "middle")]
    for index, (name, colour) in enumerate(SERIES.items()):
        parts += [bar(LEFT + 80 * index, 16, BAR, colour), label(LEFT + 80 * index + BAR + 5, 26, name)]
    for index, (shape, case, *speeds, limit) in enumerate(rows):
        top = TOP + PITCH * index
        parts += [label(12, top + 16, shape), label(LEFT - 10, top + 16, case, "end")]
        for place, (speed, colour) in enumerate(zip(speeds, SERIES.values(), strict=True)):
            share, y = int(speed.replace(",", "")) / int(limit.replace(",", "")), top + BAR * place
            parts += [bar(LEFT, y, SPAN * share, colour), label(LEFT + SPAN * share + 4, y + 10, f"{share:.0%}")]
    header = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    (DOCS / "h100.svg").write_text("\n".join([f'{header} font-size="12">', *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
