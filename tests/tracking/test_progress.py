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


def test_a_step_shows_its_total_the_time_left_and_the_chosen_metrics(capsys):
    with Display(61, True, ["env/*"]) as display:
        display.finished(1, {"time/step": 2, "env/wins": 0.25, "actor/lr": 1})
    assert capsys.readouterr().out == "step   1/61  2.0s  env/wins 0.25  0:02:00 left\n"
