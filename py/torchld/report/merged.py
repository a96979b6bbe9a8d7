"""Merges what is reported as one: the faults that have one cause, and the statuses of checks."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from torchld.report.grade import GradedFault


def worst_status(statuses: Iterable[int]) -> int:
    """Return the exit status for several checks, which is 0 if there are none.

    A failure (1) is worse than a check that is undecided or cannot run (2), since it is certain.
    Any other status comes from a check that was interrupted or killed, and is the worst.
    """
    rank = {0: 0, 2: 1, 1: 2}
    return max(statuses, key=lambda status: rank.get(status, len(rank)), default=0)


def faults_behind(cause: GradedFault, faults: Iterable[GradedFault]) -> list[GradedFault]:
    """Return a finding's cause, followed by each of `faults` that has its code and its group."""
    if cause.fault.group is None:
        return [cause]
    key = (cause.fault.code, cause.fault.group)
    same_group = [other for other in faults if (other.fault.code, other.fault.group) == key]
    return [cause, *same_group]
