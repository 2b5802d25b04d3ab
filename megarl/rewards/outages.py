"""Detects that a reward, a teacher, an environment or an agent is down, and stops the run.

A component is down when, across the whole job, it has failed on many prompts with no success in between.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping

from megarl.distributed.groups import HostGroup
from megarl.errors import NeverWorked, Outage
from megarl.outcomes import Cause, Failure, Owner

logger = logging.getLogger(__name__)

DOWN_AFTER = 8  # prompts
_DOWN_AFTER_POLICY_FAULTS = 32  # prompts, if the policy may be to blame
_MAX_WARNINGS = 5  # distinct failures logged for each component


class Outages:
    """Counts each component's consecutive failures, and logs the first few distinct ones."""

    def __init__(self, descriptions: Mapping[str, str]) -> None:
        """`descriptions` maps each watched component's name to how messages refer to it."""
        self._descriptions = descriptions
        self._worked: Counter[str] = Counter()  # this rank's successes since the last check
        # This rank's failures since then, by component and prompt: the fraction of an outage each counts for.
        self._failed: dict[str, dict[int, float]] = defaultdict(dict)
        self._last_failure: dict[str, str] = {}
        self._warned: dict[str, set[str]] = defaultdict(set)
        self._has_worked: set[str] = set()
        self._prompts_in_a_row: Counter[str] = Counter()
        self._progress: dict[str, float] = defaultdict(float)  # a component is down at 1

    def worked(self, name: str) -> None:
        self._worked[name] += 1

    def failed(self, name: str, prompt: int, failure: Failure, owner: Owner, consequence: str) -> None:
        """Records a failure. The policy may be to blame, unless the code has only ever raised errors."""
        is_slow = failure.cause in (Cause.TIMED_OUT, Cause.AT_A_LIMIT)
        may_be_the_policy = owner is Owner.POLICY and (is_slow or name in self._has_worked)
        patience = _DOWN_AFTER_POLICY_FAULTS if may_be_the_policy else DOWN_AFTER
        self._failed[name][prompt] = 1 / patience
        self._last_failure[name] = detail = str(failure)
        location = detail.rpartition("\n")[0] or detail  # the traceback without its message, which varies
        if location not in self._warned[name] and len(self._warned[name]) < _MAX_WARNINGS:
            self._warned[name].add(location)
            logger.warning(f"{self._descriptions[name]} failed, and {consequence}: {detail}")

    def check(self, ranks: HostGroup) -> None:
        """Raises if any component is down. All ranks call this together."""
        if not self._descriptions:
            return
        successes, failures = self._worked, self._failed
        self._worked, self._failed = Counter(), defaultdict(dict)  # grading may go on, in the loop's thread
        failures = {name: dict(prompts) for name, prompts in dict(failures).items()}
        worked = ranks.add_up(successes)
        failed = ranks.add_up({name: len(prompts) for name, prompts in failures.items()})
        progress = ranks.add_up({name: sum(prompts.values()) for name, prompts in failures.items()})
        self._has_worked |= worked.keys()
        for name, description in self._descriptions.items():
            if worked.get(name):
                self._prompts_in_a_row[name], self._progress[name] = 0, 0
                continue
            self._prompts_in_a_row[name] += int(failed.get(name, 0))
            self._progress[name] += progress.get(name, 0)
            if self._progress[name] >= 1:
                detail = ranks.first(self._last_failure.get(name))
                failure = f"{description} has failed on {self._prompts_in_a_row[name]} prompts"
                if name in self._has_worked:
                    raise Outage(f"{failure} in a row: {detail}")
                raise NeverWorked(f"{failure} and never worked: {detail}")
