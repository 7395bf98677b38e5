"""Reads CSV files, workbooks and DataFrames into tables whose cells are all text."""

import collections
import csv
import dataclasses
import functools
import io
import itertools
import math
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd
from bs4 import UnicodeDammit

from asthma_tf.config.table_options import DEFAULT_OPTIONS, NAMED_ROLES, TableOptions
from asthma_tf.errors import DataError
from asthma_tf.tables import column_names, value_parsing

MAX_BYTES = 256 * 2**20
MAX_COLUMNS = 5000
_MAX_HEADER_ROW = 50
_ENCODINGS = ["utf-8", "cp1252"]  # in order of preference, for a file without a byte-order mark
_ERROR_CELL = re.compile(r"#(N/[ADB]|NV|[¡¿]?[A-Z][A-Z/0]+[!?]|##+)|Err:\d+")
# storage.write_csv puts a quote before text that a spreadsheet would evaluate as a formula.
_ESCAPED_PREFIXES = ("'=", "'+", "'-", "'@")
# The sentinel for a formula without a stored value. XML cannot contain this character.
_UNCOMPUTED_FORMULA = "\0"

RowIterator = Iterator[list[str]]


@dataclasses.dataclass(frozen=True)
class SourceColumn:
    """One column, with its source for error messages."""

    cells: pd.Series
    source: Path
    has_row_numbers: bool = True  # whether the index of `cells` counts the rows of `source`
    options: TableOptions = DEFAULT_OPTIONS
    participant_ids: pd.Series | None = None  # by row; a value that one person repeats is one measurement

    @property
    def name(self) -> str:
        return str(self.cells.name)

    def raise_on_invalid_row(self, is_invalid: pd.Series, explanation: str) -> None:
        """Raises DataError for the first row where `is_invalid` is true. `explanation` follows its value."""
        if is_invalid.any():
            row = is_invalid.idxmax()
            location = f"{self.source}, row {row}" if self.has_row_numbers else self.source
            raise DataError(f"{location}: {self.name} is {self.cells[row]!r}, {explanation}")

    def is_missing(self, is_usual_code: pd.Series | bool = False) -> pd.Series:
        """Returns a mask of the cells that are empty, in --missing_values, or by default `is_usual_code`."""
        codes = self.options.missing_values
        keys = value_parsing.map_unique(self.cells, value_parsing.canonicalise_value)
        is_listed = keys.isin(["", *map(value_parsing.canonicalise_value, codes or ())])
        return is_listed if codes == () else is_listed | is_usual_code

    def parse_numbers(self, minimum: float = -math.inf, maximum: float = math.inf) -> pd.Series:
        """Raises DataError unless every cell is a finite number within the bounds."""
        values = value_parsing.parse_numbers(self.cells.str.lower())
        bounds = f" from {minimum} to {maximum}" if math.isfinite(maximum) else ""
        is_valid = values.between(minimum, maximum) & np.isfinite(values)
        self.raise_on_invalid_row(~is_valid, f"which is not a number{bounds}.")
        return values


@dataclasses.dataclass(frozen=True)
class Table:
    cells: pd.DataFrame  # text under normalised headers; the index is each row's number in the file
    headers: dict[str, str]  # by column name, the header as the user wrote it
    source: Path
    options: TableOptions = DEFAULT_OPTIONS

    def get_column(self, name: str) -> SourceColumn:
        return SourceColumn(self.cells[name], self.source, options=self.options)

    def select_rows(self, mask: pd.Series) -> Table:
        return dataclasses.replace(self, cells=self.cells[mask])

    def get_assigned_columns(self, role: str) -> list[str] | None:
        """Returns the columns that --columns assigns to `role`, or None if they must be inferred."""
        if (headers := self.options.get_headers(role)) is None:
            return None
        return [find_column(list(self.headers), header, "--columns", self.source) for header in headers]


def find_column(names: Sequence[str], header: str, flag: str, source: Path) -> str:
    """Returns the name that `flag` refers to as `header`. `sex` also finds the column `Sex (M/F)`."""
    name = normalise_header(header)
    for candidate in (_normalise_separators(header), name):
        if candidate in names:
            return candidate
    matches = [column for column in names if column_names.strip_legend(column) == name]
    if len(matches) == 1:
        return matches[0]
    raise DataError(
        f"{source} has no column {name!r} for {flag}. Its other columns: {', '.join(names) or 'none'}."
    )


def normalise_header(header: str) -> str:
    """Maps `Visit Date`, ` visit-date` and `VISIT_DATE` to `visit_date`."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFC", header).casefold()).strip("_")


def read_cells(path: Path, required: Sequence[str]) -> pd.DataFrame:
    return read_table(path, required).cells


def read_table(path: Path, required: Sequence[str], options: TableOptions = DEFAULT_OPTIONS) -> Table:
    """Reads the table whose header is the first row that has a column for each `required` role."""
    required = [
        normalise_header(header) for role in required for header in options.get_headers(role) or [role]
    ]
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is over {MAX_BYTES // 2**20} MB, the limit for a table. Check the path.")
    best_header: list[str] = []
    tables: list[Table] = []
    for header_rows, body_rows in _iterate_row_readers(path):
        try:
            for row_number, cells in enumerate(itertools.islice(header_rows, _MAX_HEADER_ROW), 1):
                names = [normalise_header(cell) for cell in cells]
                if set(required) <= set(names):
                    tables.append(_build_table(path, cells, body_rows, row_number + 1))
                    break
                best_header = max(best_header, names, key=lambda row: (len({*required} & {*row}), len(row)))
        except csv.Error:
            continue  # try the next separator
        if tables and not zipfile.is_zipfile(path):
            break
    if not tables:
        missing = ", ".join(name for name in required if name not in best_header)
        header = ", ".join(filter(None, best_header))[:200] or "nothing"
        raise DataError(
            f"{path} lacks the column(s) {missing}. The row most like a header holds: {header}. "
            "If a column has another name, pass --columns=ROLE:COLUMN."
        )
    tables = [table for table in tables if not table.cells.empty]
    if not tables:
        raise DataError(f"{path} has a header but no rows.")
    if len(tables) > 1:
        raise DataError(
            f"{path} has {len(tables)} sheets with the column(s) {', '.join(required)}. Merge them into one "
            "sheet, or save the intended sheet as a separate file."
        )
    return apply_options(tables[0], options)


def apply_options(table: Table, options: TableOptions) -> Table:
    """Renames the columns that are assigned `NAMED_ROLES`, and prefixes ids with their `id_scope`."""
    table = dataclasses.replace(table, options=options)
    new_names: dict[str, str] = {}
    for role in NAMED_ROLES:
        if (names := table.get_assigned_columns(role)) is not None:
            new_names = {role: f"{role}_original"} | new_names | dict.fromkeys(names, role)
    cells = table.cells.rename(columns=new_names)
    if (names := table.get_assigned_columns("id_scope")) and "participant" in cells:
        has_id, scopes = cells["participant"] != "", table.cells[names[0]]
        raise_on_invalid_row(has_id & (scopes == ""), table.cells, table.source, names[0], "is empty")
        cells["participant"] = (scopes + "-" + cells["participant"]).where(has_id, "")
    headers = {new_names.get(name, name): header for name, header in table.headers.items()}
    return Table(cells, headers, table.source, options)


def convert_dataframe(frame: pd.DataFrame) -> Table:
    """Returns what `read_table` would if `frame` were saved as CSV. A named index counts as a column."""
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named_levels:
        frame = frame.reset_index(named_levels)
    lines = io.StringIO(frame.to_csv(index=False, header=False, quoting=csv.QUOTE_ALL), newline="")
    table = _build_table(Path("The DataFrame"), list(map(str, frame.columns)), csv.reader(lines), 2)
    if table.cells.empty:
        raise DataError("The DataFrame has no rows.")
    return table


def raise_on_invalid_row(
    is_invalid: pd.Series, cells: pd.DataFrame, path: Path, column: str, message: str
) -> None:
    """Raises DataError for the first row where `is_invalid` is true. `message` follows the cell's value."""
    if is_invalid.any():
        row = is_invalid.idxmax()
        cell = cells[column][row]
        raise DataError(f"{path}, row {row}: {column} {f'{cell!r} ' if cell else ''}{message}.")


def _iterate_row_readers(path: Path) -> Iterator[tuple[RowIterator, RowIterator]]:
    """Yields a header reader and a body reader, with a shared position, for each sheet or each separator."""
    if zipfile.is_zipfile(path):
        for rows in map(iter, _read_worksheets(path)):
            yield rows, rows
        return
    text = _read_text(path)
    for separator in ",;\t":
        lines = io.StringIO(text, newline="")
        create_reader = functools.partial(csv.reader, lines, delimiter=separator, skipinitialspace=True)
        # A title may have unbalanced quotes. Below the header, an unclosed quote would silently merge rows.
        yield create_reader(), _reject_merged_rows(create_reader(strict=True), separator)


def _read_text(path: Path) -> str:
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=_ENCODINGS)
    # UnicodeDammit never fails: it guesses another encoding, or replaces bytes. It also flags empty text.
    marked_encoding = decoded.detector.sniffed_encoding
    is_guessed = decoded.original_encoding not in ([marked_encoding] if marked_encoding else _ENCODINGS)
    if decoded.unicode_markup and (is_guessed or decoded.contains_replacement_characters):
        raise DataError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as .xlsx or UTF-8 CSV.")
    return decoded.unicode_markup or ""


def _reject_merged_rows(rows: RowIterator, separator: str) -> RowIterator:
    """Raises csv.Error where two stray quotation marks merge rows into one cell, which is valid CSV."""
    for row in rows:
        lines = separator.join(row).splitlines()
        full_row_count = sum(line.count(separator) >= len(row) - 1 for line in lines)
        if len(row) > 1 and full_row_count > 1:
            raise csv.Error(f"it makes one row of {len(lines)} lines")
        yield row


def _normalise_separators(header: str) -> str:
    """As `normalise_header`, but keeps the symbols that distinguish `IgE+` from `IgE-`."""
    return re.sub(r"[\s_,]+|(?<=\w)[-.](?=\w)", "_", unicodedata.normalize("NFC", header).casefold()).strip(
        "_"
    )


def _build_table(path: Path, headers: list[str], rows: RowIterator, first_row_number: int) -> Table:
    plain_names, width = [normalise_header(header) for header in headers], len(headers)
    name_counts = collections.Counter(filter(None, plain_names))
    names = [
        _normalise_separators(header) if name_counts[name] > 1 else name
        for name, header in zip(plain_names, headers, strict=True)
    ]
    if sum(map(bool, names)) > MAX_COLUMNS:
        raise DataError(f"{path} has more than {MAX_COLUMNS} columns, which is the limit. Remove some.")
    if duplicates := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise DataError(f"{path} has two columns named {duplicates[0]!r}. Rename or remove one.")
    body = {}
    row_number = first_row_number - 1
    try:
        for row_number, row in enumerate(rows, first_row_number):
            cells, location = [_clean_cell(cell) for cell in row], f"{path}, row {row_number}"
            if any(cells[width:]):
                raise DataError(f"{location}: more cells than the header has. Quote any separator in a cell.")
            if _UNCOMPUTED_FORMULA in cells:
                raise DataError(
                    f"{location}: {headers[cells.index(_UNCOMPUTED_FORMULA)]} is a formula with "
                    "no stored value. Open the workbook in a spreadsheet program, and save it again."
                )
            is_header = all(
                normalise_header(cell) == name for cell, name in zip(cells, plain_names, strict=False)
            )
            if any(cells) and not is_header:
                body[row_number] = cells[:width] + [""] * (width - len(cells))
    except csv.Error as error:
        raise DataError(f"{path}, row {row_number + 1}: a quotation mark is misplaced ({error}).") from error

    # A column without a header is named after its position, or dropped if it is also empty.
    frame = pd.DataFrame(list(body.values()), list(body), range(width), dtype=str)
    indices = [index for index, name in enumerate(names) if name or (frame[index] != "").any()]
    new_names = {index: names[index] or f"unnamed_column_{index + 1}" for index in indices}
    headers_by_name = {name: headers[index] for index, name in new_names.items()}
    return Table(frame[indices].rename(columns=new_names), headers_by_name, path)


def _clean_cell(cell: str) -> str:
    text = cell.strip()
    if _ERROR_CELL.fullmatch(text):
        return ""
    return text[1:] if text.startswith(_ESCAPED_PREFIXES) else text


def _read_worksheets(path: Path) -> list[list[list[str]]]:
    """Returns each sheet's rows of text, starting at cell A1."""
    import openpyxl  # slow to import, and most tables are text

    try:
        # openpyxl warns of styles and extensions that it could not save again.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            value_workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            formula_workbook = openpyxl.load_workbook(file)
            return [_read_rows(sheet, formula_workbook[sheet.title]) for sheet in value_workbook.worksheets]
    except (KeyError, ValueError, OSError, zipfile.BadZipFile, ParseError) as error:
        raise DataError(f"{path} is not a readable .xlsx workbook. Save it as .xlsx or CSV.") from error


def _read_rows(sheet: Any, formula_sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # the declared size may be wrong, or cover a million empty rows
    rows = [[_format_cell(cell, formula_sheet) for cell in row] for row in sheet.rows]
    # A merged cell applies to all of its rows. A range within one row is a heading or a note.
    for cell_range in formula_sheet.merged_cells.ranges:
        merged_rows = rows[cell_range.min_row - 1 : cell_range.max_row]
        start, stop = cell_range.min_col - 1, cell_range.max_col
        if len(merged_rows) > 1:
            for row in merged_rows:
                row += [""] * (stop - len(row))
                row[start:stop] = [merged_rows[0][start]] * (stop - start)
    return rows


def _format_cell(cell: Any, formula_sheet: Any) -> str:
    if isinstance(cell.value, float) and cell.value.is_integer():
        return str(int(cell.value))
    if cell.value is not None:
        return str(cell.value)
    # A cell that the file omits has no `row`, and a formula whose result is empty text has the type "str".
    if not hasattr(cell, "row") or cell.data_type == "str":
        return ""
    return _UNCOMPUTED_FORMULA if formula_sheet.cell(cell.row, cell.column).data_type == "f" else ""
