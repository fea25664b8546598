"""Draw the daily runs of one or more races as an SVG bar chart.

    python -m scripts.bench.chart customers.json uuid.json --output docs/race.svg

Each race has its own scale. A peer that did not run side by side with lakesnap is left out.
"""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

COLUMNS, PANEL_WIDTH, MARGIN, LINE = 2, 420, 16, 22
NAME_WIDTH, BAR_WIDTH = 90, 215
STYLE = "text{font:13px system-ui,sans-serif;fill:#1f2328}.title{font-weight:600}"


def panel(race: Any) -> Iterator[str]:
    seconds = {name: result["daily_s"] for name, result in race["results"].items() if not name.endswith("*")}
    yield f'<text class="title" y="14">{escape(race["title"])}</text>'
    for row, name in enumerate(sorted(seconds, key=lambda name: seconds[name]), start=1):
        top, width = row * LINE, BAR_WIDTH * seconds[name] / max(seconds.values())
        ratio = "" if name == "lakesnap" else f" ({seconds[name] / seconds['lakesnap']:.1f}x)"
        colour = "#0969da" if name == "lakesnap" else "#afb8c1"
        yield f'<text y="{top + 13}">{escape(name)}</text>'
        yield f'<rect x="{NAME_WIDTH}" y="{top}" width="{width:.1f}" height="17" rx="2" fill="{colour}"/>'
        yield f'<text x="{NAME_WIDTH + width + 6:.1f}" y="{top + 13}">{seconds[name]:.2f} s{ratio}</text>'


def chart(races: list[Any]) -> Iterator[str]:
    panel_height = LINE * (1 + max(len(race["results"]) for race in races)) + MARGIN
    top = 2 * MARGIN + LINE
    width, height = COLUMNS * PANEL_WIDTH + 2 * MARGIN, top + -(-len(races) // COLUMNS) * panel_height
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">'
    yield f'<style>{STYLE}</style><rect width="100%" height="100%" rx="6" fill="#fff"/>'
    yield f'<text x="{MARGIN}" y="{MARGIN + 14}">Seconds for one daily run; shorter is better</text>'
    for number, race in enumerate(races):
        row, column = divmod(number, COLUMNS)
        yield f'<g transform="translate({MARGIN + column * PANEL_WIDTH} {top + row * panel_height})">'
        yield from panel(race)
        yield "</g>"
    yield "</svg>\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("races", type=Path, nargs="+", help="files written by the race's --json")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    args.output.write_text("\n".join(chart([race for file in args.races for race in json.loads(file.read_text())])))


if __name__ == "__main__":
    main()
