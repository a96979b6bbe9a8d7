"""The result of a check as the API returns it, so that `assert torchld.check()` is a whole test."""

from __future__ import annotations

from collections.abc import Sequence

from torchld.report import text
from torchld.report.findings import Result


class Report(Result):
    """True if the check passed. `str()` gives the text report."""

    @classmethod
    def of_all(cls, reports: Sequence[Report]) -> Report:
        """The findings of them all, and the other facts of the first of the worst."""
        worst = min(reports, key=lambda each: (each.ok, each.status))
        findings = tuple(dict.fromkeys(x for each in reports for x in each.findings))
        return worst._replace(findings=findings, installs=reports) if len(reports) > 1 else worst

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return text.render(self)
