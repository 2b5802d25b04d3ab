"""CSV and TSV as spreadsheets save them. Every cell stays text, so the label 007 is not 7."""

import contextlib
import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from megarl.data.choosing import KnownNames
from megarl.data.limits import MAX_ROW_BYTES, TOO_LARGE, BadRow

_HEADER_WITHIN = 20  # lines
_STRAY_QUOTE = (
    "a quote opens a cell that runs over several lines, each of which could be a row of its own; "
    "remove the quote, or save the table as CSV"
)


def read_delimited(
    lines: Iterator[str], usual: str, known: KnownNames
) -> Iterator[tuple[int, dict[str, str]]]:
    opening = list(islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in opening):
        return
    skipped, delimiter = _find_header(opening, usual, known)
    csv.field_size_limit(MAX_ROW_BYTES)
    spaced = f"{delimiter} " in opening[skipped]  # typed by hand, with a space after each delimiter
    reader = csv.reader(
        chain(opening[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    number = skipped + 1
    try:
        header = _names(next(reader))
        named = [name for name in header if name]
        if len(set(named)) < len(named):
            raise BadRow(f"the header names a column twice: {named}", number)
        width = max(column for column, name in enumerate(header, 1) if name)
        number = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells) and _names(cells) != header:  # joined files repeat it
                if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                    hint = f"; put quotes around cells that contain {delimiter!r}" * (len(cells) > width)
                    hint += ", or a blank line below a title" * (width == 1)
                    raise BadRow(f"{len(cells)} cells under a header of {width}{hint}", number)
                if delimiter == "\t" and _are_whole_rows(cells, width):
                    raise BadRow(_STRAY_QUOTE, number)
                # A line break inside a cell is the same text whichever system saved the file.
                yield number, {n: c.replace("\r\n", "\n") for n, c in zip(header, cells, strict=False) if n}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        problem = f"a cell's quotes do not pair up ({error})"
        raise BadRow(
            f"{TOO_LARGE}, or a quote is never closed" if "limit" in str(error) else problem, number
        ) from error


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff").strip('"') for cell in cells]


def _are_whole_rows(cells: list[str], width: int) -> bool:
    """Tabs are rare within text, so lines that each have a row's worth of them were most likely rows."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines if line.strip())


@dataclass(frozen=True)
class _Line:
    number: int  # from 0
    delimiter: str
    names: list[str]  # its cells that are not empty
    stands_apart: bool  # as a title does: a blank line follows, or empty cells


def _find_header(opening: list[str], usual: str, known: KnownNames) -> tuple[int, str]:
    """The lines above the header, and the delimiter.

    The header is the first line that names a column that we know, with only narrower lines above it. If
    there is none, as may be for an environment, it is the first line that is not set apart as a title.
    """
    lines = [line for number in range(len(opening)) if (line := _split(opening, number, usual, known))]
    is_name = known.is_prompt if known.needs_prompt else known.is_known
    if not lines:
        raise BadRow(f"its first {_HEADER_WITHIN} lines hold no header", 1)
    first, second = lines[0], lines[min(1, len(lines) - 1)]
    if len(first.names) == 1 and sum(map(known.is_known, second.names)) > 1:
        return second.number, second.delimiter  # the title may well be "Prompt"
    for place, line in enumerate(lines):
        above = lines[:place]
        is_widest = all(len(other.names) < len(line.names) for other in above)
        if any(map(is_name, line.names)) and (
            is_widest or (len(above[-1].names) == 1 and above[-1].stands_apart)
        ):
            return line.number, line.delimiter
    if known.needs_prompt:
        problem = (
            f"expected a header that names the prompt column, not {opening[first.number].strip()[:80]!r}"
        )
        raise BadRow(f"{problem}; see data.prompt_key", first.number + 1)
    is_title = len(first.names) == 1 < len(second.names) and first.stands_apart
    header = second if is_title else first
    return header.number, header.delimiter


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
