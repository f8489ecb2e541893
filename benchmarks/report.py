"""Results as Markdown."""

from typing import Any, NamedTuple

Row = dict[str, Any]


class Table(NamedTuple):
    title: str
    rows: list[Row]
    notes: tuple[str, ...] = ()

    def markdown(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        cells = [[_cell(row.get(name)) for name in columns] for row in self.rows]
        lines = [f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *cells)]
        return "\n\n".join([f"### {self.title}", "\n".join(lines), *self.notes]) + "\n"


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
