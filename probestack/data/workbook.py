"""Read a table from an Excel workbook."""

import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from probestack.data.grid import HEADER_SEARCH_ROWS, GridRow, Header, grid_table, width
from probestack.data.table import InputTable
from probestack.errors import DataError, listed

# This is Excel's own limit. A damaged row number could otherwise stand for billions of empty rows.
_MAX_ROWS = 1_048_576


@dataclass
class _Sheet:
    """A sheet's non-empty rows, their numbers, and the cells that hold dates or formula errors."""

    title: str
    rows: list[GridRow] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    dates: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def read_workbook(path: Path, header: Header, sheet_name: str | None) -> InputTable:
    """Read the sheet of the given name, or else the one visible sheet that holds a table."""
    sheet = _choose_sheet(path, _load_sheets(path, sheet_name), header)
    name = f"{path}, sheet '{sheet.title}'"
    table = grid_table(name, sheet.rows, sheet.numbers, header, typed=True)
    if sheet.dates:
        table = table.with_note(f"dates are read as YYYY-MM-DD ({listed(sheet.dates, most=5)})")
    if sheet.errors:
        table = table.with_note(
            f"formula errors are read as empty ({listed(sheet.errors, most=5)})"
        )
    return table


def _load_sheets(path: Path, sheet_name: str | None) -> list[_Sheet]:
    """Load the sheet of the given name, or every visible sheet if there is no name."""
    import openpyxl

    try:
        # openpyxl's warnings are about styles and extensions, which are not read.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = [
                _read_sheet(sheet) for sheet in book.worksheets if _is_wanted(sheet, sheet_name)
            ]
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise DataError(
            f"{path}: cannot be read as an xlsx workbook ({error}); save it again as xlsx, "
            "without a password, or as CSV."
        ) from None
    if not sheets:
        raise DataError(
            f"{path}: no sheet is named '{sheet_name}'; set --sheet to one of "
            f"{listed(book.sheetnames)}."
        )
    return sheets


def _is_wanted(sheet: Any, sheet_name: str | None) -> bool:
    if sheet_name is None:
        return sheet.sheet_state == "visible"
    return sheet.title.strip().casefold() == sheet_name.strip().casefold()


def _read_sheet(worksheet: Any) -> _Sheet:
    sheet = _Sheet(worksheet.title)
    # Some programs record too small a size, and the rows beyond it would be lost.
    worksheet.reset_dimensions()
    for number, cells in enumerate(worksheet.iter_rows(), start=1):
        if number > _MAX_ROWS:
            raise ValueError(f"a sheet has more than {_MAX_ROWS:,} rows")
        sheet.dates += [cell.coordinate for cell in cells if cell.data_type == "d"]
        sheet.errors += [cell.coordinate for cell in cells if cell.data_type == "e"]
        row = tuple(map(_value, cells))
        if width(row):
            sheet.rows.append(row)
            sheet.numbers.append(number)
    return sheet


def _value(cell: Any) -> Any:
    """Return a cell as it was typed. Excel keeps 50% as 0.5 and 007 as 7, each with a format."""
    if cell.value is None or cell.data_type == "e":
        return None
    if cell.data_type == "s":
        # xlsx writes a carriage return as _x000D_.
        return cell.value.replace("_x000D_", "\r")
    if cell.data_type == "n" and cell.number_format.endswith("%"):
        return f"{cell.value * 100:.12g}%"
    if isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def _choose_sheet(path: Path, sheets: list[_Sheet], header: Header) -> _Sheet:
    filled = [sheet for sheet in sheets if sheet.rows]
    with_header = [sheet for sheet in filled if header.best_score(sheet.rows[:HEADER_SEARCH_ROWS])]
    candidates = with_header or filled or sheets[:1]
    if len(candidates) > 1:
        raise DataError(
            f"{path}: any of the sheets {listed(sheet.title for sheet in candidates)} could be "
            "meant; choose one with --sheet."
        )
    return candidates[0]
