"""CSV and TSV as spreadsheets save them. Every cell stays text, so the label 007 is not 7."""

import contextlib
import csv
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice

from megarl.data.choosing import KnownNames
from megarl.data.limits import MAX_ROW_BYTES, TOO_LARGE, BadRow

logger = logging.getLogger(__name__)

_HEADER_WITHIN = 20  # lines
_STRAY_QUOTE = "a quote opens a cell that runs over several lines, which could be rows of their own"


def read_delimited(
    lines: Iterator[str], usual: str, known: KnownNames, name: str
) -> Iterator[tuple[int, dict[str, str]]]:
    opening = list(islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in opening):
        return
    skipped, delimiter = _find_header(opening, usual, known, name)
    csv.field_size_limit(MAX_ROW_BYTES)
    spaced = f"{delimiter} " in opening[skipped]  # typed by hand, with a space after each delimiter
    reader = csv.reader(
        chain(opening[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    number = skipped + 1
    try:
        header = _names(next(reader))
        named = list(filter(None, header))
        if len(set(named)) < len(named):
            raise BadRow(f"the header names a column twice: {named}", number)
        width = max(column for column, title in enumerate(header, 1) if title)
        number = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells) and not _repeats(header, cells):
                if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                    hint = f"; put quotes around cells that contain {delimiter!r}" * (len(cells) > width)
                    hint += ", or a blank line below a title" * (width == 1)
                    raise BadRow(f"{len(cells)} cells under a header of {width}{hint}", number)
                if _are_whole_rows(cells, width, delimiter, spaced) and not known.allows_multiline_cells:
                    way_out = "remove the quote, or if that is one cell, set data.allow=multiline_cells"
                    raise BadRow(f"{_STRAY_QUOTE}; {way_out}", number)
                # A line break inside a cell is the same text whichever system saved the file.
                yield number, {n: c.replace("\r\n", "\n") for n, c in zip(header, cells, strict=False) if n}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        problem = f"a cell's quotes do not pair up ({error})"
        raise BadRow(
            f"{TOO_LARGE}, or a quote is never closed" if "limit" in str(error) else problem, number
        ) from error


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"') for cell in cells]


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Files that were joined repeat their header, perhaps after a character that does not print."""
    return (
        header[0] in cells[0] and _names(["".join(filter(str.isprintable, cells[0])), *cells[1:]]) == header
    )


def _are_whole_rows(cells: list[str], width: int, delimiter: str, spaced: bool) -> bool:
    """Whether most lines of a row could be rows. A doubled quote shows that a cell is meant as one."""
    text = delimiter.join(cells)
    if not (spaced or any(cell.startswith(" ") for cell in cells[1:])):
        text = text.replace(f"{delimiter} ", " ")  # as in prose
    is_meant = any('"' in cell and "\n" in cell for cell in cells)
    are_rows = [line.count(delimiter) == width - 1 for line in text.split("\n") if line.strip()]
    return not is_meant and sum(are_rows) > max(1, len(are_rows) / 2)


@dataclass(frozen=True)
class _Line:
    number: int  # from 0
    delimiter: str
    names: list[str]  # its cells that are not empty
    stands_apart: bool  # as a title does: a blank line follows, or empty cells


def _find_header(opening: list[str], usual: str, known: KnownNames, name: str) -> tuple[int, str]:
    """The lines above the header, and the delimiter.

    The header is the first line that names the prompt column, with only narrower lines above it. An
    environment's columns may have any names, so there it is the first line that is not plainly a title.
    """
    lines = [line for number in range(len(opening)) if (line := _split(opening, number, usual, known))]
    if not lines:
        raise BadRow(f"its first {_HEADER_WITHIN} lines hold no header", 1)
    header = _header_for_prompts(lines, known) if known.needs_prompt else _header_for_anything(lines, known)
    if header is None:
        first = opening[lines[0].number].strip()[:80]
        problem = f"expected a header that names the prompt column, not {first!r}; see data.prompt_key"
        raise BadRow(problem, lines[0].number + 1)
    if header is not lines[0]:
        _warn_once(f"{name}: line {header.number + 1} is read as the header, and what is above it as a title")
    return header.number, header.delimiter


def _header_for_prompts(lines: list[_Line], known: KnownNames) -> _Line | None:
    if len(lines[0].names) == 1 and len(lines) > 1 and sum(map(known.is_known, lines[1].names)) > 1:
        return lines[1]  # the title may well be "Prompt"
    for place, line in enumerate(lines):
        above = lines[:place]
        is_widest = all(len(other.names) < len(line.names) for other in above)
        is_below_title = place == 1 and len(above[0].names) == 1 and above[0].stands_apart
        if any(map(known.is_prompt, line.names)) and (is_widest or is_below_title):
            return line
    return None


def _header_for_anything(lines: list[_Line], known: KnownNames) -> _Line:
    """Below a line of one cell, a bar is more likely text than a delimiter."""
    place, wide = next(((n, line) for n, line in enumerate(lines) if len(line.names) > 1), (0, lines[0]))
    if place == 0 or wide.delimiter == "|":
        return lines[0]
    is_title = lines[place - 1].stands_apart or (place == 1 and any(map(known.is_known, wide.names)))
    return wide if is_title else lines[0]


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _split(opening: list[str], number: int, usual: str, known: KnownNames) -> _Line | None:
    """By the delimiter that gives the most known names, and then the most cells. None if it is empty."""
    text = opening[number].strip("\r\n")
    if not text.strip(' ,;\t|"') or re.fullmatch(r'"?sep=.?"?', text.strip(" ")):  # Excel's hint
        return None
    splits = {}
    for delimiter in dict.fromkeys(usual + ",;\t|"):
        with contextlib.suppress(csv.Error):
            splits[delimiter] = _names(next(csv.reader([text], delimiter=delimiter)))
    if not splits:
        return _Line(number, usual, [text], stands_apart=False)
    delimiter = max(splits, key=lambda each: (sum(map(known.is_known, splits[each])), len(splits[each])))
    cells, below = splits[delimiter], "".join(opening[number + 1 : number + 2])
    return _Line(number, delimiter, list(filter(None, cells)), not cells[-1] or not below.strip(" ,;\t|\r\n"))
