"""What a run prints."""

import io
import logging
from contextlib import redirect_stdout

from megarl.tracking.progress import Display


def test_a_warning_that_the_terminal_cannot_encode_does_not_end_the_run():
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    with redirect_stdout(terminal), Display(1, visible=True):
        logging.getLogger("megarl").warning("no tool named café")
    assert rb"warning: no tool named caf\xe9" in terminal.buffer.getvalue()
