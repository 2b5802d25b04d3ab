"""Rejects rows that the reward functions would score wrongly, before any weights are loaded."""

from megarl.chat.message import as_dicts
from megarl.config import Config
from megarl.data.dataset import Dataset
from megarl.errors import UserError
from megarl.rewards.code.cases import BadTests, read_cases
from megarl.rewards.grader import Grader
from megarl.rewards.scheme import Scheme, WeightedFunction
from megarl.rollout.attempt import Attempt


def check_for_rewards(dataset: Dataset, grader: Grader, scheme: Scheme, config: Config) -> None:
    first = dataset[0]
    attempt = Attempt(first.row, as_dicts(first.messages), "", as_written=first.as_written)
    for part in scheme.parts:
        grader.check_columns(part.function, attempt)
        if grader.traits[part.function].needs_reference:
            _check_references(dataset, part, config)
        if part.function.spec == "code":
            _check_tests(dataset, config.reward.args.get("tests_column"))


def _check_references(dataset: Dataset, part: WeightedFunction, config: Config) -> None:
    reward, is_built_in = f"{part.name} in {part.key}", ":" not in part.function.spec
    for file in dataset.files:
        if not file.answer and is_built_in and not config.agent.key:  # an agent may score itself
            problem = f"{file.path} has no reference answer, which {reward} needs"
            raise UserError(f"{problem}; name its column in data.answer_key")
        if file.answer and file.without_answer and "empty_answers" not in config.data.allow:
            raise UserError(
                f"{file.path}: {file.without_answer:,} of {file.rows:,} rows have an empty {file.answer!r}, "
                f"which {reward} needs. Fill them in, or if that is meant, set data.allow=empty_answers"
            )
        if file.rivals_differ:
            columns = f"in {file.answer!r} or in {file.rivals[0]!r}; choose with data.answer_key"
            raise UserError(f"{file.path}: the reference for {reward} could be {columns}")


def _check_tests(dataset: Dataset, column: str | None) -> None:
    for example in map(dataset.__getitem__, range(len(dataset))):
        try:
            next(read_cases(example.row, column))
        except BadTests as problem:
            raise UserError(f"the code reward cannot grade the row {example.id}: {problem}") from problem
