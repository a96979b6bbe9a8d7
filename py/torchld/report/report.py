"""The result of a check as the API returns it, so that `assert torchld.check()` is a whole test."""

from __future__ import annotations

from collections.abc import Sequence

from torchld import errors
from torchld.finding_table import look_up
from torchld.report import text
from torchld.report.findings import ReportData


class Report(ReportData):
    """The result of a check. It is true if the check has passed, and `str()` gives its text."""

    @classmethod
    def combine(cls, reports: Sequence[Report]) -> Report:
        """Combine the reports on several installs into one.

        The result has the findings of them all. Its other fields come from the first report that
        has the worst verdict. A waiver or a setting counts as unused only if no install uses it.
        """
        unused_somewhere = {
            finding
            for report in reports
            for finding in report.findings
            if look_up(finding.code).is_about_settings
        }
        unused_everywhere = unused_somewhere.intersection(*(report.findings for report in reports))
        false_alarms = unused_somewhere - unused_everywhere
        installs = []
        for report in reports:
            kept = tuple(finding for finding in report.findings if finding not in false_alarms)
            installs.append(report._replace(findings=kept))
        status = errors.worst_status(report.status for report in installs)
        worst = next(report for report in installs if report.status == status)
        if len(installs) == 1:
            return worst
        findings = dict.fromkeys(finding for report in installs for finding in report.findings)
        return worst._replace(findings=tuple(findings), installs=installs)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        """Return the report's text, so that a failed `assert` in pytest shows the findings."""
        return text.render(self)
