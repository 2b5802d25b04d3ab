"""How a reader refuses a row."""

MAX_ROW_BYTES = 8 << 20
TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB"


class BadRow(Exception):
    def __init__(self, problem: str, number: int = 0) -> None:
        super().__init__(problem)
        self.number = number
