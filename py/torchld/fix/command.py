"""Runs `torchld fix`, and prints the result."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from torchld.checking import checks, lock_checks
from torchld.checking.lock_checks import LockChecker
from torchld.checking.request import Request
from torchld.errors import InputError
from torchld.fix import output, relockers, requirements_output
from torchld.fix.checked_locks import CheckedLock
from torchld.fix.edits import CannotRun
from torchld.fix.output import FixResult
from torchld.fix.search import search
from torchld.fix.trials import Trials
from torchld.sources.locks.lock_file import LockFile
from torchld.sources.locks.pins import InstallSelection


def run(requests: Sequence[Request], *, tries: int, output_path: str | None, as_json: bool) -> int:
    """Search for pins with which the requests pass, print them, and return the exit status.

    At most `tries` candidates are checked. `output_path` names a requirements file to write.
    """
    file = requests[0].lock
    if file is None:
        raise InputError("name the lock to fix, such as uv.lock or requirements.txt")
    if output_path and os.path.realpath(output_path) in map(os.path.realpath, file.list_paths()):
        raise InputError(
            f"{output_path}: fix changes none of your files. Give --output another name"
        )

    def fix_and_write(checker: LockChecker) -> FixResult:
        checker.chosen_count = len(requests)
        result = _find_fix(file, checker, tries, needs_single_install=bool(output_path))
        fixed = result.outcome.fixed
        if output_path and fixed:
            text = requirements_output.render(
                file, checker, result.trials.original, fixed.checked, result.chosen[0]
            )
            Path(output_path).write_text(text, "utf-8")
        return result

    result = lock_checks.with_checker(_with_other_installs(file, requests), fix_and_write)
    sys.stdout.write(output.render_json(result) if as_json else output.render_text(result))
    return 0 if result.outcome.fixed else 1


def _with_other_installs(file: LockFile, requests: Sequence[Request]) -> list[Request]:
    """Return the requests, followed by one for each install that the user did not choose.

    A fix changes the whole lock, so it must not break those installs either.
    """
    all_requests = list(requests)
    chosen = {request.selection for request in requests}
    for request in requests:
        if request.selection == requests[0].selection:  # True once for each Python and platform.
            for selection in file.list_selections(InstallSelection()):
                if selection not in chosen:
                    all_requests.append(request._replace(selection=selection))
    return [request._replace(is_from_build_tool=len(all_requests) > 1) for request in all_requests]


def _find_fix(
    file: LockFile, checker: LockChecker, tries: int, *, needs_single_install: bool
) -> FixResult:
    """Check the lock, and then search for a fix.

    The search makes its candidates with the lock's own tool, or with the resolver if the lock has
    no tool that can run. `needs_single_install` is set for `--output`, which writes just one
    install.
    """
    original = CheckedLock(checker.check(checker.read(file)))
    chosen = [
        install
        for install in range(checker.chosen_count)
        if not checks.is_empty(original.installs[install].report)
    ]
    if not chosen:
        raise checks.make_nothing_checked_error(original.installs[0].report)
    if needs_single_install and len(chosen) > 1:
        raise InputError(
            f"{file.name}: --output takes one install. Choose it with --package, --extra, --group,"
            " --python and --platform"
        )
    why_not_run = ""
    if tool := relockers.make_tool(file, checker, original):
        trials = Trials(checker, tool, original, tries)
        try:
            return FixResult(trials, chosen, search(trials, chosen))
        except CannotRun as error:
            why_not_run = str(error)
    resolver = relockers.make_resolver(file, checker, original, why_not_run)
    trials = Trials(checker, resolver, original, tries)
    return FixResult(trials, chosen, search(trials, chosen))
