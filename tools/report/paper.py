"""A report's figures as PDF and SVG, and its tables as LaTeX."""

from __future__ import annotations

import io
import re

from .document import BLANK, Block, Figure, Table, printable

FOLDER = "paper"
UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}  # so that the same runs give the same files
SPELT_OUT = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # which the end of the row before would take for its argument
    "*": "{*}",  # likewise
    BLANK: "--",
}
ESCAPES = str.maketrans(SPELT_OUT | {letter: f"\\{letter}" for letter in "&%$#_{}"})


def escape_latex(text: str) -> str:
    apart = re.sub("-(?=-)", "-\0", printable(text))  # two hyphens would join into a dash
    escaped = apart.translate(ESCAPES).replace("\0", "{}")
    return re.sub(r"(?<![\w}-])-(?=\d)", "$-$", escaped)


def alignment_of(column: tuple[str, ...]) -> str:
    """Numbers stand to the right. The first cell is the heading."""
    return "r" if all(cell == BLANK or re.match(r"-?\d", cell) for cell in column[1:]) else "l"


def as_latex(table: Table) -> str:
    """For the package booktabs."""
    header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in table.grid())
    columns = "".join(map(alignment_of, zip(*table.grid())))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def files_for_a_paper(blocks: list[Block]) -> dict[str, bytes]:
    """By their paths in the report's folder."""
    files = {}
    for block in blocks:
        if isinstance(block, Table) and block.name:
            files[f"{FOLDER}/{block.name}.tex"] = as_latex(block).encode()
        if isinstance(block, Figure):
            for kind, metadata in UNDATED.items():
                block.drawing.savefig(picture := io.BytesIO(), format=kind, metadata=metadata)
                files[f"{FOLDER}/{block.name}.{kind}"] = picture.getvalue()
    return files
