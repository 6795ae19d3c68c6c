"""Reads a CSV or TSV file as columns, in the forms that programs and spreadsheets save."""

import csv
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arm.base.errors import InputError
from arm.frontend.files import MAX_DATA_BYTES, check_file
from arm.frontend.labels import LABEL_NAMES

_Row = tuple[int, list[str]]  # A line's number, and its cells.
_HEAD_LINES = 200  # These show the table's form.
_SEPARATORS = "\t;|, "  # A later one may also stand inside the cells of an earlier one.
_WORDS = {"true": 1.0, "false": 0.0}
# Also with a unit or grouped digits, so that such a column is refused, and not passed over as text. Dates are text.
_NUMERIC = re.compile(r"(?!\d+\.\d+\.(\d\d|\d{4})$)[^\w#]{0,3}\d[\d.,'\u2019\s]*(e[-+]?\d+)?\D{0,4}|true|false", re.I)
_PLAINLY = "Save it with commas between the cells, a decimal point and no thousands separators"
_COMMENT = re.compile(r"#(?!#+$|N/A$|[A-Z/0]+[!?]$)")  # But not a spreadsheet's #DIV/0! or ####.
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.I)


@dataclass(eq=False)
class Column:
    position: int  # From 1.
    name: str | None  # None in a table without a header.
    values: NDArray[Any] = field(default_factory=lambda: np.zeros(0))  # Numbers or text.
    fault: str | None = None  # What is wrong with the first cell that should be a number and is not.

    def __str__(self) -> str:
        return repr(self.name) if self.name else f"column {self.position}"

    @property
    def is_named(self) -> bool:
        return bool(self.name) and not str(self.name).isdigit()

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind == "U"


def read_columns(path: Path) -> list[Column]:
    """Those that are not empty."""
    check_file(path, MAX_DATA_BYTES)
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            lines = list(islice(file, _HEAD_LINES))
            if any("\0" in line for line in lines):
                raise ValueError("it has NUL bytes, so it is damaged or not UTF-8 text. Save it as CSV UTF-8")
            separator = _separator(lines)
            return _columns(_rows(chain(lines, file), separator), separator)
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}: {error}.") from error


def _rows(lines: Iterable[str], separator: str) -> Iterator[_Row]:
    reader = csv.reader(
        map(str.strip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if separator == " " and cells[:1] == ["#"]:  # As NumPy writes a header.
            cells[:2] = [" ".join(cells[:2])]
        if cells:
            yield reader.line_num, cells


def _numeric(cells: list[str]) -> frozenset[int]:
    return frozenset(at for at, cell in enumerate(cells) if _NUMERIC.fullmatch(cell.strip()))


def _separator(lines: list[str]) -> str:
    """The first that splits most of the last lines into cells, some of them numbers."""
    last = [line for line in lines if re.search(r"^[^#]*\d", line)][-20:]
    for separator in _SEPARATORS:
        rows = (cells for line in last for _, cells in _rows([line], separator))
        split = sum(len(cells) > 1 and any(math.isfinite(_number(cell)) for cell in cells) for cells in rows)
        if 2 * split > len(last):
            return separator
    return ","


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return _WORDS.get(cell.strip().lower(), math.nan)


def _start(head: list[_Row], separator: str) -> tuple[list[str] | None, int, int, frozenset[int]]:
    """The header, the first row of data, the number of columns, and those that hold numbers. Titles come before."""
    forms = [(len(cells), _numeric(cells)) for _, cells in head]
    usual = Counter(
        form for form, (_, cells) in zip(forms[::-1], head[::-1]) if form[1] and not _COMMENT.match(cells[0])
    )
    if not usual:
        raise ValueError("it has no rows of numbers. Give one sample in each row")
    width, numbers = max(usual, key=lambda form: usual[form] * len(form[1]))

    def is_data(at: int) -> bool:
        cells, found = head[at][1], forms[at][1] & numbers
        words = [cell.strip().lower() for i, cell in enumerate(cells) if i not in forms[at][1]]
        if not found or _COMMENT.match(cells[0]) or not set(LABEL_NAMES).isdisjoint(words):
            return False
        is_setting = len(cells) < width and 0 not in found and bool(cells[0])  # Such as "Rate,100".
        return not is_setting and (2 * len(found) >= len(numbers) or len(cells) == width)

    first = next((at for at in range(len(head)) if is_data(at)), len(head))
    above = [cells for _, cells in head[:first] if len(cells) >= width - 1 and len(cells) > (width > 1)]
    whole = [cells for cells in above if len(cells) >= width]
    is_split = all(len(cells) == 2 and cells[1].isdigit() and "." not in cells[0] for _, cells in head[first:])
    if separator == "," and is_split and numbers == {0, 1} and first and not whole:
        raise ValueError(
            f"line {head[first][0]} has two cells under one name, so its comma may be a decimal mark. {_PLAINLY}"
        )
    header = next((cells for cells in whole if not _COMMENT.match(cells[0])), whole[-1] if whole else None)
    if header is None and above and width > 2 and len({cells[0] for _, cells in head[first:]}) == len(head) - first:
        header = ["", *above[-1]]  # R writes no name above the rows' own names.
    if header is None and first + 1 < len(head) and _is_numbered(head[first:], numbers):
        header, first = head[first][1], first + 1
    return header, first, max(width, len(header or ())), numbers


def _is_numbered(rows: list[_Row], numbers: frozenset[int]) -> bool:
    """Whether the first row is 0, 1, 2 and so on, as pandas names columns that have no names."""
    (line, cells), below = rows[0], (row[at] for _, row in rows[1:] for at in numbers if at < len(row))
    names = cells[not cells[0] :]
    if len(names) < 2 or names != [str(i) for i in range(len(names))]:
        return False
    if cells[0] and all(cell.strip().lstrip("-").isdigit() for cell in below):
        raise ValueError(f"line {line} counts from 0, so it may be a header or a sample. Give the columns names")
    return True


def _columns(rows: Iterator[_Row], separator: str) -> list[Column]:
    head = list(islice(rows, _HEAD_LINES))
    header, first, width, numbers = _start(head, separator)
    names = [name.lstrip("# ").strip() for name in header or ()]
    columns = [Column(at + 1, name or "" if header else None) for at, name in zip_longest(range(width), names)]
    numeric, values, marks = sorted(numbers), array("d"), _Marks()
    texts: dict[int, list[str]] = {at: [] for at in range(width) if at not in numbers}
    for line, cells in chain(head[first:], rows):
        if cells == header or (_COMMENT.match(cells[0]) and _numeric(cells) != numbers - {0}):
            continue
        if len(cells) > width:
            cause = f"line {line} has {len(cells)} cells, but the table has {width} columns"
            raise ValueError(f"{cause}. If a comma is also the decimal mark, separate the cells with semicolons")
        if _TOTAL.fullmatch(cells[0].strip()):
            raise ValueError(f"line {line} is {cells[0]!r}, not a sample. Remove it")
        cells = cells + [""] * (width - len(cells))
        picked = [cells[at] for at in numeric]
        marks.see(line, picked)
        try:
            row = list(map(float, picked))
        except ValueError:
            row = list(map(_number, picked))
        for at in () if math.isfinite(sum(row)) else (at for at, x in zip(numeric, row) if not math.isfinite(x)):
            what = f"{cells[at][:40]!r}, which is not a plain number," if cells[at].strip() else "no value"
            columns[at].fault = columns[at].fault or f"line {line} has {what} in {columns[at]}"
        values.extend(row)
        for at, text in texts.items():
            text.append(cells[at].strip())
    if not values:
        raise ValueError("it has no rows of numbers. Give one sample in each row")
    marks.check(separator)
    for at, each in chain(zip(numeric, np.frombuffer(values).reshape(-1, len(numeric)).T), texts.items()):
        columns[at].values = np.asarray(each)
    return [column for at, column in enumerate(columns) if at in numbers or any(texts[at])]


class _Marks:
    """The points and commas in a table's numbers. A table has one decimal mark, and 1,234 alone does not show which."""

    def __init__(self) -> None:
        self.first: dict[str, str] = {}
        self.is_decimal = False

    def see(self, line: int, cells: list[str]) -> None:
        text = "".join(cells)
        for mark in (mark for mark in ".," if mark in text and not (self.is_decimal and mark in self.first)):
            marked = [cell.strip() for cell in cells if mark in cell]
            self.first.setdefault(mark, f"line {line} has {marked[0][:40]!r}")
            self.is_decimal |= not all(re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell) for cell in marked)

    def check(self, separator: str) -> None:
        fix = "Write the numbers with one decimal mark, and without thousands separators"
        if len(self.first) > 1:
            raise ValueError(f"{self.first[',']} with a comma, but {self.first['.']} with a point. {fix}")
        unclear = self.first.get(",") or (self.first.get(".") if separator == ";" else None)
        if unclear and not self.is_decimal:
            raise ValueError(f"{unclear}, which may be thousands or a fraction. {_PLAINLY}")
