"""CSV and TSV as spreadsheets save them. Every cell stays text, so the label 007 is not 7."""

import contextlib
import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice

from megarl.data.rows import MAX_ROW_BYTES, TOO_LARGE, BadRow

_HEADER_WITHIN = 20  # lines


def read_delimited(
    lines: Iterator[str], usual: str, is_prompt_column: Callable[[str], bool]
) -> Iterator[tuple[int, dict[str, str]]]:
    opening = list(islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in opening):
        return
    skipped, delimiter = _find_header(opening, usual, is_prompt_column)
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
                    raise BadRow(f"{len(cells)} cells under a header of {width}{hint}", number)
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


def _find_header(opening: list[str], usual: str, is_prompt_column: Callable[[str], bool]) -> tuple[int, str]:
    """The lines above the header, and the delimiter.

    The header names a prompt column, and what stands above it is narrower, as a title is.
    """
    candidates: list[tuple[bool, int, int, str]] = []
    for delimiter in dict.fromkeys(usual + ",;\t|"):
        widest_above = 0
        for skipped, line in enumerate(opening):
            with contextlib.suppress(csv.Error):
                names = [name for name in _names(next(csv.reader([line], delimiter=delimiter))) if name]
                if any(map(is_prompt_column, names)) and widest_above < max(2, len(names)):
                    candidates.append((len(names) == 1, skipped, len(candidates), delimiter))
                widest_above = max(widest_above, len(names))
    if not candidates:
        number, first = next((n, line.strip()) for n, line in enumerate(opening, 1) if line.strip())
        raise BadRow(
            f"expected a header that names the prompt column, not {first[:80]!r}; see data.prompt_key", number
        )
    _, skipped, _, delimiter = min(candidates)
    return skipped, delimiter
