"""A document as a list of blocks, and its forms as HTML, Markdown and CSV. Every string in a block is plain text."""

from __future__ import annotations

import base64
import csv
import html
import io
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from .intervals import Estimate

BLANK = "–"


class Heading(NamedTuple):
    level: int
    text: str


class Paragraph(NamedTuple):
    text: str
    style: str = "plain"  # or advice, caveat or note


class Code(NamedTuple):
    """A command, on one line."""

    text: str


class Table(NamedTuple):
    rows: list[dict[str, str]]  # cells by column
    name: str = ""  # of its file for a paper, if it gets one

    def grid(self) -> list[list[str]]:
        """The header and the rows, without the columns that hold nothing."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        columns = [name for name in names if any(row.get(name, BLANK) != BLANK for row in self.rows)]
        return [columns, *([row.get(name, BLANK) for name in columns] for row in self.rows)]


class Figure(NamedTuple):
    name: str
    description: str
    png: bytes
    drawing: Any  # Matplotlib's figure

    @property
    def path(self) -> str:
        return f"figures/{self.name}.png"


Block = Heading | Paragraph | Code | Table | Figure


def number(value: float | None) -> str:
    """To three digits, or whole if it has more."""
    if value is None:
        return BLANK
    if not 1e-4 <= abs(value) < 1e12:
        return f"{value + 0:.3g}" if abs(value) > 1e-12 else "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def with_interval(estimate: Estimate) -> str:
    if estimate.wide_bounds:
        return f"{number(estimate.value)} ({number(estimate.low)} to {number(estimate.high)})"
    return f"{number(estimate.value)} ({'too few seeds' if estimate.low is None else 'no spread'})"


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def printable(text: str) -> str:
    """On one line, with control characters and undecodable bytes spelt out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def escape_html(text: str) -> str:
    return html.escape(printable(text))


def block_as_html(block: Block, index: int) -> str:
    match block:
        case Heading(level, text):
            return f'<h{level} id="part-{index}">{escape_html(text)}</h{level}>'
        case Paragraph(text, style):
            return f'<p class="{style}">{escape_html(text)}</p>'
        case Code(text):
            return f"<pre><code>{escape_html(text)}</code></pre>"
        case Figure(_, description, png, _):
            return (
                f'<img alt="{escape_html(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
            )
    header, *rows = block.grid()
    lines = ["".join(f'<th scope="col">{escape_html(cell)}</th>' for cell in header)]
    lines += [
        "".join(f"<td{' class=long' * (len(cell) > 32)}>{escape_html(cell)}</td>" for cell in row) for row in rows
    ]
    return '<div class="table"><table>\n' + "\n".join(f"<tr>{line}</tr>" for line in lines) + "\n</table></div>"


def as_html(title: str, blocks: list[Block]) -> str:
    """One file that loads nothing and runs nothing."""
    parts = [(index, block) for index, block in enumerate(blocks) if isinstance(block, Heading) and block.level == 2]
    links = "".join(f'<a href="#part-{index}">{escape_html(heading.text)}</a>' for index, heading in parts)
    body = "\n".join(block_as_html(block, index) for index, block in enumerate(blocks))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{escape_html(title)}</title>
<style>{Path(__file__).with_name("report.css").read_text()}</style>
<nav>{links}</nav>
<main>
<h1>{escape_html(title)}</h1>
{body}
</main>
</html>
"""


def escape_markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?![\d.])", r"\\\g<0>", printable(text))
    return html.escape(escaped, quote=False)


def block_as_markdown(block: Block) -> str:
    match block:
        case Heading(level, text):
            return f"{'#' * level} {escape_markdown(text)}"
        case Paragraph(text, style):
            return "> " * (style in ("advice", "caveat")) + escape_markdown(text)
        case Code(text):
            fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
            return f"{fence}\n{printable(text)}\n{fence}"
        case Figure(_, description):
            return f"![{escape_markdown(description)}]({block.path})"
    header, *rows = ([escape_markdown(cell) for cell in row] for row in block.grid())
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def as_markdown(title: str, blocks: list[Block]) -> str:
    return "\n\n".join(map(block_as_markdown, [Heading(1, title), *blocks])) + "\n"


def as_cell(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def as_csv(columns: list[str], rows: list[dict[str, object]]) -> str:
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([columns, *([as_cell(row.get(name)) for name in columns] for row in rows)])
    return text.getvalue()
