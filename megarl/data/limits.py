"""The size limits on a row, and the exception with which readers reject a row."""

MAX_ROW_BYTES = 8 << 20
MAX_BYTES_WITH_IMAGES = 128 << 20  # of a row in JSON, for a model that takes images


def too_large(limit: int = MAX_ROW_BYTES) -> str:
    return f"the row is over the limit of {limit >> 20} MiB"


class BadRow(Exception):
    """A row that cannot be used. `number` is its line or row number, if the reader knows it."""

    def __init__(self, problem: str, number: int = 0) -> None:
        super().__init__(problem)
        self.number = number
