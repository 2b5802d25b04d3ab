"""The main loop of a rank that only generates, under `rollout.ranks`. It never runs the user's loop."""

from contextlib import ExitStack, closing
from functools import partial

from megarl.generation.engine_choice import make_engine
from megarl.generation.remote import open_server
from megarl.trainer.out_of_memory import BudgetRecord
from megarl.trainer.reporter import Reporter
from megarl.trainer.shutdown import Shutdown
from megarl.trainer.startup import RankContext


def serve_trainers(context: RankContext, resources: ExitStack) -> None:
    """Runs the trainers' commands until the trainers have finished."""
    config, job, replicas = context.config, context.job, context.replicas
    assert replicas
    reporter = resources.enter_context(closing(Reporter(config, context.folder, job, context.display, 0)))
    stop = context.listen_for_stops(resources)
    record = BudgetRecord(config, context.folder, job)
    exit_process = partial(context.hard_exit.exit_quietly, reporter)
    shutdown = resources.enter_context(Shutdown(context.watchdog, job, record, None, exit_process))
    try:
        engine = resources.enter_context(closing(make_engine(config, context.source, replicas)))
        server = resources.enter_context(open_server(config, engine, replicas, context.splits(), stop))
        while server and (command := server.next_command()):
            context.watchdog.note_progress()
            if generated := server.execute(command):
                split = "train" if command.files else "eval"
                reporter.trajectories.log(command.step, split, generated.trajectories)
    except BaseException as error:
        shutdown.after_failure(error)
        raise
    stop.ignore_requests()
