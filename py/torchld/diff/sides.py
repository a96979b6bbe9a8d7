"""Checks the old side and the new side together, so that they share the wheels that both have."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import ExitStack

from torchld.checking import checks
from torchld.checking.lock_checks import CheckedInstall, LockChecker
from torchld.checking.reading import RequestReader, StoreFolder
from torchld.checking.request import Request
from torchld.checking.shared import SharedWork
from torchld.diff.summaries import InstallSummary, summarise
from torchld.report.report import Report


def check_both(
    old: Sequence[Request], new: Sequence[Request]
) -> tuple[list[InstallSummary], list[InstallSummary]]:
    """Return a summary of each install of each side.

    The old side may be empty, as it is before a project's first dependency. If the new side has
    nothing to check, that is an error.
    """

    def check(checker: _SidesChecker) -> tuple[list[InstallSummary], list[InstallSummary]]:
        return checker.check_side(old), checker.check_side(new)

    old_side, new_side = checks.run_with_store_fallback(_SidesChecker, check, None)
    if all(checks.is_empty(install.report) for install in new_side):
        raise checks.make_nothing_checked_error(new_side[0].report)
    return old_side, new_side


class _SidesChecker(ExitStack):
    """Checks one side after the other, and keeps the wheels of both on disk until it is closed."""

    def __init__(self, store_folder: StoreFolder) -> None:
        super().__init__()
        self._store_folder = store_folder
        self._shared = SharedWork()
        self._checked: dict[Hashable, CheckedInstall] = {}
        self._readers: list[RequestReader | LockChecker] = []

    def was_reliable(self) -> bool:
        """Tell whether the store in the cache folder has neither filled up nor changed in use."""
        return all(reader.was_reliable() for reader in self._readers)

    def check_side(self, requests: Sequence[Request]) -> list[InstallSummary]:
        """Check the installs of one side, and return their summaries."""
        lock = requests[0].lock
        if not lock:
            return _summarise_side(
                requests, [self._check_without_lock(request) for request in requests]
            )
        checker = LockChecker(requests, self._store_folder, self._shared, self._checked)
        self._readers.append(self.enter_context(checker))
        checked = checker.check(checker.read(lock))
        return _summarise_side(requests, [install.examined for install in checked])

    def _check_without_lock(self, request: Request) -> checks.ExaminedInstall:
        """Check an input that is not a lock, such as a venv."""
        reading = RequestReader(request, self._store_folder, self._shared)
        self._readers.append(self.enter_context(reading))
        graph = checks.build_and_import(request, *reading.read(), self._shared.tables)
        return checks.examine(graph, request)


def _summarise_side(
    requests: Sequence[Request], examined: Sequence[checks.ExaminedInstall]
) -> list[InstallSummary]:
    """Summarise the checked installs of one side.

    Their reports are combined first. As in a check, a waiver or a setting that serves one install
    is then not reported as unused in the others.
    """
    combined = Report.combine([result.report for result in examined])
    reports = combined.installs or [combined]
    return [
        summarise(request, result, report)
        for request, result, report in zip(requests, examined, reports)
    ]
