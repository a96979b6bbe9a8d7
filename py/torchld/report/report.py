"""The result of a check as the API returns it, so that `assert torchld.check()` is a whole test."""

from __future__ import annotations

from torchld.report import text
from torchld.report.findings import Result


class Report(Result):
    """True if the check passed. `str()` gives the text report."""

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return text.render(self)
