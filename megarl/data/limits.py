"""The size limit on a row, and the exception with which readers reject a row."""

MAX_ROW_BYTES = 8 << 20
TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB"


class BadRow(Exception):
    """A row that cannot be used. `number` is its line or row number, if the reader knows it."""

    def __init__(self, problem: str, number: int = 0) -> None:
        super().__init__(problem)
        self.number = number
