"""Results that show as a table, in a terminal and in Jupyter."""

import html
from abc import ABC, abstractmethod


class Table(ABC):
    """Shows `_cells`, whose first line is the header, above `_notes`."""

    @abstractmethod
    def _cells(self) -> list[list[str]]: ...

    def _notes(self) -> list[str]:
        return []

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:], strict=True)]) for line in cells
        ]
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str:
        def row(line: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line) + "</tr>"

        header, *lines = self._cells()
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return f"<table>{row(header, 'th')}{''.join(row(line, 'td') for line in lines)}</table>{notes}"
