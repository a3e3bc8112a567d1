"""Sizes and tables, as text for a terminal."""

from collections.abc import Sequence
from typing import NamedTuple


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB" if nbytes < 999.5 else f"{nbytes:,.0f} TB"


def count_text(count: float) -> str:
    return size_text(count).replace(" ", "").removesuffix("B").replace("G", "B")


class Table(NamedTuple):
    title: str
    head: Sequence[str]  # a name that starts with ">" marks a column of numbers
    rows: Sequence[Sequence[object]]

    def __str__(self) -> str:
        cells = [[name.lstrip(">") for name in self.head], *([_printable(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        justify = [str.rjust if name.startswith(">") else str.ljust for name in self.head]
        lines = ("  ".join(f(cell, n) for f, cell, n in zip(justify, row, widths, strict=True)) for row in cells)
        return "\n".join([self.title, *(f"  {line}".rstrip() for line in lines)])


def _printable(cell: object) -> str:
    return "".join(character if character.isprintable() else "?" for character in str(cell))
