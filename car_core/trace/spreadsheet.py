"""Escape CSV cells to prevent formula injection in spreadsheets."""

_FORMULA_PREFIXES = tuple("=+-@＝＋－＠")
_MAX_CELL_LENGTH = 32_000
"""Spreadsheets overflow a longer cell into the next row."""


def escape_csv_cell(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = cell if len(cell) <= _MAX_CELL_LENGTH else f"{cell[:_MAX_CELL_LENGTH]}…"
    is_formula = text.lstrip().startswith(_FORMULA_PREFIXES) or text.startswith(("\t", "\r"))
    text = text.replace("\0", "\N{REPLACEMENT CHARACTER}")
    return f"'{text}" if is_formula else text
