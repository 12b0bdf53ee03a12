"""Aligned plain-text tables for command output."""

from collections.abc import Collection, Iterable, Sequence

from car_core.cli.common import print_stdout

_MAX_WIDTH = 10_000
"""Wide enough that no cell wraps, so a row stays one line for grep."""


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], right_aligned: Collection[str] = ()
) -> None:
    """Print `rows` under the headings `columns`, if any. Cells are literal text, never markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=bool(columns))
    for column in columns:
        table.add_column(Text(column), justify="right" if column in right_aligned else "left")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console(width=_MAX_WIDTH, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print_stdout(line.rstrip())
