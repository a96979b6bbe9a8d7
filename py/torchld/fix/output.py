"""Renders the result of `torchld fix` as text or as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchld.fix import moves
from torchld.fix.checked_locks import BlockingFinding, PinChange, pin_changes
from torchld.fix.search import Outcome
from torchld.fix.trials import CandidateLock, Trials
from torchld.report import structured, text
from torchld.report.report import Report

_MAX_OBSTACLES_SHOWN = 3  # For each problem.


class FixResult(NamedTuple):
    """The outcome of a search, with the record of what it has tried."""

    trials: Trials
    chosen: Sequence[int]  # The installs that the user asked to fix.
    outcome: Outcome

    def original_report(self, install: int) -> Report:
        """Return an install's report from before any change."""
        return self.trials.original.installs[install].report


def render_text(result: FixResult) -> str:
    """Return the output for a terminal."""
    failing = [install for install in result.chosen if not result.original_report(install).ok]
    fixed = result.outcome.fixed
    if fixed is None:
        unfixed = list(dict.fromkeys(problem.install for problem in result.outcome.unfixed))
        lines = [f"No change of pins was found that fixes {_name_installs(result, unfixed)}."]
        lines += _explain_unfixed(result)
    elif not failing:
        lines = [f"Nothing needs to change in {_name_installs(result, result.chosen)}."]
    else:
        lines = [f"These changes fix {_name_installs(result, failing)}."]
        lines += _describe_fix(result, fixed)
    return "".join(f"{text.printable(line)}\n" for line in lines)


def render_json(result: FixResult) -> str:
    """Return the output for programs. `docs/locks.md` describes its keys."""
    installs = [_install_as_data(result, install) for install in result.chosen]
    data = {"schema": structured.SCHEMA, "ok": bool(result.outcome.fixed), "installs": installs}
    return json.dumps(data, indent=2) + "\n"


def _install_as_data(result: FixResult, install: int) -> dict[str, Any]:
    fixed = result.outcome.fixed
    report = result.original_report(install)
    unfixed = [problem for problem in result.outcome.unfixed if problem.install == install]
    changes = []
    if fixed:
        for change in _changes_in_install(result, fixed, install):
            finding = fixed.reasons[change.project].finding
            changes.append({**change._asdict(), "mends": finding._asdict()})
    return {
        "checked": report.checked,
        "platform": report.platform,
        "ok": bool(fixed) or report.ok,
        "tries": result.trials.tries,
        "changes": changes,
        "steps": list(fixed.relocked.steps) if fixed else [],
        "unmended": [problem.finding._asdict() for problem in unfixed],
        "obstacles": [obstacle for problem in unfixed for obstacle in _obstacles(result, problem)],
    }


def _describe_fix(result: FixResult, fixed: CandidateLock) -> Iterator[str]:
    """Yield the lines that say what changes, how to make the change, and what the result is."""
    unchanged = [
        install for install in result.chosen if not _changes_in_install(result, fixed, install)
    ]
    if unchanged:
        yield f"Nothing needs to change in {_name_installs(result, unchanged)}."
    yield from _list_changes(result, fixed)
    heading, *steps = fixed.relocked.steps
    yield ""
    yield heading
    for step in steps:
        yield f"  {step}"
    yield ""
    still_failing = sorted({problem.install for problem in fixed.checked.problems})
    if still_failing:
        yield f"You did not choose {_name_installs(result, still_failing)}, which still fails."
    report = Report.combine([fixed.checked.installs[install].report for install in result.chosen])
    yield f"With them: {text.format_verdict(report)}"


def _name_installs(result: FixResult, installs: Sequence[int]) -> str:
    """Name some installs for use in a sentence. Of four or more, only the first two are named."""
    reports = [result.original_report(install) for install in installs]
    names = [f"{report.checked}, for {report.platform}" for report in reports]
    if len(names) > 3:
        names = [*names[:2], f"{len(names) - 2} more installs"]
    return "; and ".join(names)


def _changes_in_install(result: FixResult, fixed: CandidateLock, install: int) -> list[PinChange]:
    return pin_changes([result.trials.original.locks[install]], [fixed.checked.locks[install]])


def _list_changes(result: FixResult, fixed: CandidateLock) -> Iterator[str]:
    """Yield each fixed finding, and below it the pins that were changed for it."""
    by_finding: dict[str, list[PinChange]] = {}
    for change in result.trials.changes(fixed.relocked):
        by_finding.setdefault(_headline(fixed.reasons[change.project]), []).append(change)
    for headline, changes in by_finding.items():
        yield ""
        yield from text.wrap(headline, "").splitlines()
        for change in changes:
            yield f"  * {change}"


def _explain_unfixed(result: FixResult) -> Iterator[str]:
    """Yield each finding that is left, and below it why the search could not fix it."""
    by_finding = {problem.finding: problem for problem in result.outcome.unfixed}
    for problem in by_finding.values():
        yield ""
        yield from text.wrap(_headline(problem), "").splitlines()
        obstacles = _obstacles(result, problem)
        for obstacle in obstacles:
            yield from text.wrap(obstacle, "  ").splitlines()
        if result.outcome.is_out_of_tries:
            yield f"  The limit of {result.trials.tries} tries was reached. Raise it with --tries."
        elif problem.signature not in result.trials.obstacles:
            yield "  It was not tried, since another problem could not be fixed."
        elif not obstacles and moves.suggested_moves(problem.fault):
            yield "  No release that the index has fixes it."
        elif not obstacles:
            yield "  No pin can help: no newer release on the index is free of it."
        if problem.finding.fix:
            yield f"  fix: {problem.finding.fix}"


def _obstacles(result: FixResult, problem: BlockingFinding) -> list[str]:
    """Return a few of the reasons why the edits for a problem could not be locked.

    The user's own restrictions come first, since the user can change them.
    """
    obstacles = list(dict.fromkeys(result.trials.obstacles.get(problem.signature, ())))
    obstacles.sort(key=lambda obstacle: not obstacle.startswith("Your "))
    return obstacles[:_MAX_OBSTACLES_SHOWN]


def _headline(problem: BlockingFinding) -> str:
    return f"{problem.finding.severity}[{problem.finding.code}]: {problem.finding.message}"
