"""Reads CSV and TSV files as spreadsheets save them. Every cell stays text, so the label 007 is not 7."""

import contextlib
import csv
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice

from megarl.data.choosing import KnownColumns
from megarl.data.limits import BadRow, too_large

_warn_once = cache(logging.getLogger(__name__).warning)  # each file is read twice

_HEADER_WITHIN = 20  # lines
_STRAY_QUOTE = "a quote opens a cell that runs over several lines, which could be rows of their own"


def read_delimited(
    lines: Iterator[str], default: str, known: KnownColumns, name: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields (line number, row). `default` is the delimiter that the file's extension implies."""
    head = list(islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    skipped, delimiter = _find_header(head, default, known, name)
    csv.field_size_limit(known.max_row_bytes)
    spaced = f"{delimiter} " in head[skipped]  # typed by hand, with a space after each delimiter
    body = chain(head[skipped:], lines)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    number = skipped + 1
    try:
        header = _names(next(reader))
        named = list(filter(None, header))
        if len(set(named)) < len(named):
            raise BadRow(f"the header names a column twice: {named}", number)
        width = max(column for column, title in enumerate(header, 1) if title)
        number = skipped + reader.line_num + 1
        for cells in reader:
            # Under a header without any delimiter, even a trailing one may be text: "Once upon a time,"
            is_split = len(header) == 1 < len(cells)
            if (is_split or any(cell.strip() for cell in cells)) and not _is_repeated_header(header, cells):
                if is_split or len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                    hint = ""
                    if len(cells) > width:
                        hint = f"; put quotes around cells that contain {delimiter!r}"
                    if width == 1:
                        hint += ", or a blank line below a title"
                    raise BadRow(f"{len(cells)} cells under a header of {width}{hint}", number)
                is_merged = _looks_like_merged_rows(cells, width, delimiter, spaced)
                if is_merged and not known.allows_multiline_cells:
                    fix = "remove the quote, or if that is one cell, set data.allow=multiline_cells"
                    raise BadRow(f"{_STRAY_QUOTE}; {fix}", number)
                # Normalise line breaks, so that a cell's text does not depend on the OS that saved it.
                yield number, {n: c.replace("\r\n", "\n") for n, c in zip(header, cells, strict=False) if n}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        if "limit" in str(error):
            raise BadRow(f"{too_large(known.max_row_bytes)}, or a quote is never closed", number) from error
        raise BadRow(f"a cell's quotes do not pair up ({error})", number) from error


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"') for cell in cells]


def _is_repeated_header(header: list[str], cells: list[str]) -> bool:
    """Concatenated files repeat their header, sometimes after an unprintable character such as a BOM."""
    if header[0] not in cells[0]:
        return False
    return _names(["".join(filter(str.isprintable, cells[0])), *cells[1:]]) == header


def _looks_like_merged_rows(cells: list[str], width: int, delimiter: str, spaced: bool) -> bool:
    """Whether most lines of a multi-line row look like rows. An escaped quote marks a deliberate cell."""
    text = delimiter.join(cells)
    if not (spaced or any(cell.startswith(" ") for cell in cells[1:])):
        text = text.replace(f"{delimiter} ", " ")  # a delimiter followed by a space is punctuation
    is_one_cell = any('"' in cell and "\n" in cell for cell in cells)
    are_rows = [line.count(delimiter) == width - 1 for line in text.split("\n") if line.strip()]
    return not is_one_cell and sum(are_rows) > max(1, len(are_rows) / 2)


@dataclass(frozen=True)
class _Line:
    number: int  # from 0
    delimiter: str
    names: list[str]  # its non-empty cells
    looks_like_title: bool  # it ends in an empty cell, or a blank line follows


def _find_header(head: list[str], default: str, known: KnownColumns, name: str) -> tuple[int, str]:
    """Returns the number of lines above the header, and the delimiter.

    The header is the first line that names the prompt column and has only narrower lines above it. An
    environment's columns may have any names, so its header is the first line that is not clearly a title.
    """
    lines = [line for number in range(len(head)) if (line := _split_line(head, number, default, known))]
    if not lines:
        raise BadRow(f"its first {_HEADER_WITHIN} lines hold no header", 1)
    find = _header_for_prompts if known.needs_prompt else _header_for_environment
    if (header := find(lines, known)) is None:
        first = head[lines[0].number].strip()[:80]
        problem = f"expected a header that names the prompt column, not {first!r}; see data.prompt_key"
        raise BadRow(problem, lines[0].number + 1)
    if header is not lines[0]:
        _warn_once(f"{name}: line {header.number + 1} is read as the header, and what is above it as a title")
    return header.number, header.delimiter


def _header_for_prompts(lines: list[_Line], known: KnownColumns) -> _Line | None:
    if len(lines[0].names) == 1 and len(lines) > 1 and sum(map(known.is_known, lines[1].names)) > 1:
        return lines[1]  # the first line is a title, even if it reads "Prompt"
    for index, line in enumerate(lines):
        above = lines[:index]
        is_widest = all(len(other.names) < len(line.names) for other in above)
        is_below_title = index == 1 and len(above[0].names) == 1 and above[0].looks_like_title
        if any(map(known.is_prompt, line.names)) and (is_widest or is_below_title):
            return line
    return None


def _header_for_environment(lines: list[_Line], known: KnownColumns) -> _Line:
    """Below a line of one cell, `|` is more likely to be text than a delimiter."""
    index, wide = next(((n, line) for n, line in enumerate(lines) if len(line.names) > 1), (0, lines[0]))
    if index == 0 or wide.delimiter == "|":
        return lines[0]
    is_title = lines[index - 1].looks_like_title or (index == 1 and any(map(known.is_known, wide.names)))
    return wide if is_title else lines[0]


def _split_line(head: list[str], number: int, default: str, known: KnownColumns) -> _Line | None:
    """Splits by the delimiter that gives the most known names, then the most cells. None for a blank line."""
    text = head[number].strip("\r\n")
    if not text.strip(' ,;\t|"') or re.fullmatch(r'"?sep=.?"?', text.strip(" ")):  # Excel's delimiter hint
        return None
    splits = {}
    for delimiter in dict.fromkeys(default + ",;\t|"):
        with contextlib.suppress(csv.Error):
            splits[delimiter] = _names(next(csv.reader([text], delimiter=delimiter)))
    if not splits:
        return _Line(number, default, [text], looks_like_title=False)
    delimiter = max(splits, key=lambda char: (sum(map(known.is_known, splits[char])), len(splits[char])))
    cells, below = splits[delimiter], "".join(head[number + 1 : number + 2])
    return _Line(number, delimiter, list(filter(None, cells)), not cells[-1] or not below.strip(" ,;\t|\r\n"))
