"""Words what `torchld fix` has found."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from torchld.front_ends.fix import moves, search
from torchld.front_ends.fix.attempts import Problem
from torchld.front_ends.fix.search import Outcome
from torchld.report import structured, text
from torchld.sources.locks.lock_file import LockFile
from torchld.sources.locks.pins import Lock


def as_text(file: LockFile, outcome: Outcome) -> str:
    subject = f"{outcome.start.report.checked}, for {outcome.start.report.platform}"
    if outcome.mended is None:
        lines = [f"No change of pins was found that mends {subject}.", *_stuck(outcome)]
    elif not outcome.tries:
        lines = [f"Nothing needs to change in {subject}."]
    else:
        lines = [f"These changes mend {subject}.", *_changes(outcome), "", *_steps(file, outcome)]
        lines += ["", f"With them: {text.verdict(outcome.mended.attempt.report)}"]
    return "".join(f"{text.printable(line)}\n" for line in lines)


def as_json(file: LockFile, outcomes: Sequence[Outcome]) -> str:
    def of(outcome: Outcome) -> dict[str, Any]:
        mended = outcome.mended
        return {
            "checked": outcome.start.report.checked,
            "platform": outcome.start.report.platform,
            "ok": bool(mended),
            "tries": outcome.tries,
            "changes": [
                {**change._asdict(), "mends": problem.finding._asdict()}
                for change, problem in _with_reasons(outcome)
            ],
            "steps": [line.strip() for line in _steps(file, outcome)],
            "unmended": [each.finding._asdict() for each in outcome.stuck],
        }

    is_ok = all(each.mended for each in outcomes)
    data = {"schema": structured.SCHEMA, "ok": is_ok, "installs": list(map(of, outcomes))}
    return json.dumps(data, indent=2) + "\n"


def as_requirements(file: LockFile, lock: Lock) -> str:
    """A variable stays a variable, and no URL keeps its credentials."""
    indexes = dict.fromkeys(pin.index_url for pin in lock.pins if pin.index_url)
    options = (*lock.options, *(("--extra-index-url", each) for each in indexes))
    lines = [" ".join([name, *map(shlex.quote, values)]) for name, *values in options]
    for pin in sorted(lock.pins, key=lambda each: each.name):
        if not pin.is_direct:
            lines.append(str(pin))
        elif pin.source:
            is_named = pin.name and "://" in pin.source
            lines.append(f"{pin.name} @ {pin.source}" if is_named else pin.source)
        else:
            lines.append(f"# {pin.name} is installed from its own source.")
    return file.secrets.hidden("\n".join(lines)) + "\n"


def _with_reasons(outcome: Outcome) -> list[tuple[search.Change, Problem]]:
    if outcome.mended is None:
        return []
    found = search.changes(outcome.start.versions, outcome.mended.attempt.versions)
    return [(each, outcome.mended.reasons[each.project]) for each in found]


def _changes(outcome: Outcome) -> Iterator[str]:
    by_finding: dict[str, list[search.Change]] = {}
    for change, problem in _with_reasons(outcome):
        by_finding.setdefault(_head(problem), []).append(change)
    for head, changes in by_finding.items():
        yield from ("", *text.wrap(head, "").splitlines(), *(f"  * {each}" for each in changes))


def _steps(file: LockFile, outcome: Outcome) -> list[str]:
    changes = {each.project: each for each, _ in _with_reasons(outcome)}
    if not (changes and outcome.mended):
        return []
    after = outcome.mended.attempt
    pins = [pin for pin in after.lock.pins if pin.name in changes]
    return file.how_to_change(
        [pin for pin in pins if changes[pin.name].old is not None],
        [pin for pin in pins if changes[pin.name].old is None],
        frozenset(after.required),
    )


def _stuck(outcome: Outcome) -> Iterator[str]:
    for problem in outcome.stuck:
        yield from ("", *text.wrap(_head(problem), "").splitlines())
        if outcome.is_out_of_tries:
            yield f"  The limit of {outcome.tries} tries was reached. Raise it with --tries."
        elif moves.of(problem.fault):
            yield "  No release that the index has mends it."
        else:
            yield "  No pin can help."
        yield f"  fix: {problem.finding.fix}"


def _head(problem: Problem) -> str:
    return f"{problem.finding.severity}[{problem.finding.code}]: {problem.finding.message}"
