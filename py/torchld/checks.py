"""The front door. The command, the API, Bazel and Pants each bring a request and get a report.

The checker is imported only when it runs, since a cached report takes less time than that import.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchld import cache, inputs
from torchld.loader.windows import dll_folders
from torchld.reports.findings import MINIMUM_HOST
from torchld.reports.report import Report
from torchld.settings import Settings

if TYPE_CHECKING:
    from torchld.checker.analysis import Analysis, Tables
    from torchld.reports.wording import FixWording

LIVE_SECONDS = 120


@dataclass(frozen=True)
class Request:
    given: list[str] | inputs.Install  # PATHs. With none, the import path of `python`.
    settings: Settings
    python: str | None = None
    launcher: bool = True
    live_seconds: float | None = None  # Also load each file in a child, and allow it that long.
    shares_settings: bool = False  # With other programs, so a waiver need not apply to this one.
    wording: FixWording = field(default_factory=dict)  # For the fixes that depend on the tool.


def check(request: Request, *, use_cache: bool = False) -> Report:
    # Only a verdict on installed files is kept, and only one that this host has no part in.
    if not use_cache or request.live_seconds or not request.launcher:
        return _report(request)
    if not isinstance(install := request.given, inputs.Install):
        if any(map(inputs.is_packed, install)):
            return _report(request)
        install = inputs.resolve(install, request.python, deep=True)
    request = replace(request, given=install)
    question = repr((request, dll_folders.of_host(request.settings.dll_folders)))
    return cache.report(question, lambda: _report(request))


def check_each(requests: Iterable[Request]) -> Iterator[Report]:
    """Requests that are equal are checked once, and no library's symbols are read twice."""
    from torchld.checker.analysis import Tables

    known: dict[str, Report] = {}
    tables = Tables()
    for request in requests:
        if (key := repr(request)) not in known:
            known[key] = _report(request, tables)
        yield known[key]


def why(request: Request, library: str) -> str:
    from torchld.reports import why

    with _analysed(request) as analysis:
        return why.render(analysis, library)


def graph(request: Request, style: str) -> str:
    from torchld.checker import grading, rules
    from torchld.reports import graph

    with _analysed(request) as analysis:
        faults = grading.graded(rules.faults(analysis), request.settings, report_unused=False)
        return graph.render(analysis.scopes, analysis.search, analysis.catalog, faults, style)


def _report(request: Request, tables: Tables | None = None) -> Report:
    from torchld.checker import grading, needs, rules
    from torchld.checker.rules import unused_settings
    from torchld.reports import wording

    with _analysed(request, tables) as analysis:
        settings, target, faults = request.settings, analysis.target, rules.faults(analysis)
        if request.live_seconds:
            from torchld.checker.live import judge

            faults += judge.faults(analysis, settings, faults, request.live_seconds)
        if not request.shares_settings:
            roots = analysis.search.roots
            faults += unused_settings.faults(settings, roots, analysis.catalog, analysis.files)
        faults = grading.graded(faults, settings, report_unused=not request.shares_settings)
        asked = needs.of(analysis)
        return Report(
            tuple(wording.finding(fault, request.wording) for fault in faults),
            platform="this host" if target.is_this_host else target.platform,
            files=len(analysis.files.paths),
            distributions=sum(1 for _ in analysis.catalog),
            minimum_host={key: str(asked[key]) for key in MINIMUM_HOST if key in asked},
            needs=asked,
            gpus=tuple(map(str, target.gpus)),
            driver=settings.driver,
        )


@contextmanager
def _analysed(request: Request, tables: Tables | None = None) -> Iterator[Analysis]:
    """Any wheels and PEX files stay unpacked until the block ends."""
    from torchld.checker.analysis import Tables, analyse

    with ExitStack() as stack:

        def unpack(packed: Sequence[Path]) -> inputs.Install:
            import tempfile

            from torchld.inputs import archives

            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="torchld-")))
            whole = request.live_seconds is not None
            return archives.unpack(packed, scratch, request.settings.platform, whole=whole)

        if not isinstance(install := request.given, inputs.Install):
            install = inputs.resolve(install, request.python, unpack, deep=True)
        yield analyse(install, request.settings, tables or Tables(), launcher=request.launcher)
