"""The one rule for when a reward, a teacher, an environment or an agent is down, which stops the run.

It is down when it has failed on many prompts in a row, in the whole job, and has worked on none in between.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from megarl.distributed.groups import HostGroup
from megarl.errors import NeverWorked, Outage
from megarl.outcomes import Cause, Failure, Owner

logger = logging.getLogger(__name__)

DOWN_AFTER = 8  # prompts
_DOWN_AFTER_IF_THE_POLICY_MAY_BE_TO_BLAME = 32
_SHOWN = 5  # distinct failures of each


@dataclass
class _News:
    """Of one rank, since the last check."""

    worked: Counter[str] = field(default_factory=Counter)
    # For each name and each prompt, how far that prompt's failure goes towards an outage.
    failed: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))


class Outages:
    def __init__(self, descriptions: Mapping[str, str]) -> None:
        """`descriptions` has each name that is watched, with the words for it in a message."""
        self._descriptions, self._news = descriptions, _News()
        self._last_failure: dict[str, str] = {}
        self._shown: dict[str, set[str]] = defaultdict(set)
        self._has_worked: set[str] = set()
        self._prompts_in_a_row: Counter[str] = Counter()
        self._progress: dict[str, float] = defaultdict(float)  # it is down at 1

    def worked(self, name: str) -> None:
        self._news.worked[name] += 1

    def failed(self, name: str, prompt: int, failure: Failure, owner: Owner, consequence: str) -> None:
        """A policy can be slow or wrong on many prompts, but code that has only ever raised is broken."""
        is_slow = failure.cause in (Cause.TIMED_OUT, Cause.AT_A_LIMIT)
        may_be_the_policy = owner is Owner.POLICY and (is_slow or name in self._has_worked)
        patience = _DOWN_AFTER_IF_THE_POLICY_MAY_BE_TO_BLAME if may_be_the_policy else DOWN_AFTER
        self._news.failed[name][prompt] = 1 / patience
        self._last_failure[name] = detail = str(failure)
        place = detail.rpartition("\n")[0] or detail  # whatever the values in the message
        if place not in self._shown[name] and len(self._shown[name]) < _SHOWN:
            self._shown[name].add(place)
            logger.warning(f"{self._descriptions[name]} failed, and {consequence}: {detail}")

    def check(self, ranks: HostGroup) -> None:
        """All ranks call this together. It raises if anything is down."""
        if not self._descriptions:
            return
        news, self._news = self._news, _News()  # grading may go on meanwhile, on the event loop's thread
        failures = {name: dict(prompts) for name, prompts in dict(news.failed).items()}
        worked = ranks.add_up(news.worked)
        failed = ranks.add_up({name: len(prompts) for name, prompts in failures.items()})
        progress = ranks.add_up({name: sum(prompts.values()) for name, prompts in failures.items()})
        self._has_worked |= worked.keys()
        for name, described in self._descriptions.items():
            if worked.get(name):
                self._prompts_in_a_row[name], self._progress[name] = 0, 0
                continue
            self._prompts_in_a_row[name] += int(failed.get(name, 0))
            self._progress[name] += progress.get(name, 0)
            if self._progress[name] >= 1:
                detail = ranks.first(self._last_failure.get(name))
                failure = f"{described} has failed on {self._prompts_in_a_row[name]} prompts"
                if name in self._has_worked:
                    raise Outage(f"{failure} in a row: {detail}")
                raise NeverWorked(f"{failure} and never worked: {detail}")
