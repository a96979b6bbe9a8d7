"""Turns a request into a report. The command, the API, Bazel and Pants all come through here.

    request -> sources and targets -> read binaries -> import -> graph -> rules -> grade -> report

`with_graph` runs the stages up to the graph, and `examine` runs the rest.

The code for those stages is imported only when it runs, since importing it takes longer than
returning a cached report. For the same reason, requests and reports are named tuples:
`dataclasses` is slow to import.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from torchld import sources
from torchld.checking import imports, report_cache
from torchld.checking.request import Request
from torchld.errors import InputError
from torchld.finding_table import look_up
from torchld.report.findings import MINIMUM_HOST
from torchld.report.report import Report
from torchld.sources import cache_folder

if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from pathlib import Path

    from torchld.checking.reading import StoreFolder
    from torchld.graph.build import Graph, SymbolCache
    from torchld.report.grade import GradedFault
    from torchld.sources.catalog import Catalog
    from torchld.sources.distributions import Distribution
    from torchld.sources.install import Install
    from torchld.targets.real_hosts import RealHost

_Result = TypeVar("_Result")


class _UsesStore(Protocol):
    def was_reliable(self) -> bool:
        """Tell whether the store has neither filled up nor changed while it was in use."""


_Reader = TypeVar("_Reader", bound=_UsesStore)


class ExaminedInstall(NamedTuple):
    """A report, with the facts that it was made from."""

    report: Report
    causes: list[GradedFault]  # The fault behind each of the report's findings, in the same order.
    # Every fault that the rules have found, before those with one cause were merged.
    faults: list[GradedFault]
    catalog: Catalog
    native_files: Mapping[Distribution | None, Sequence[str]]  # Their paths, by owner.
    python_abi: str | None


def check(*requests: Request, use_cache: bool = False) -> Report:
    """Check each request, and return one report on them all."""
    check_one = _check_with_cache if use_cache else _check_one
    return combine_reports([check_one(request) for request in requests], requests)


def combine_reports(reports: Sequence[Report], requests: Sequence[Request]) -> Report:
    """Merge the reports of several requests. Raise InputError if none had anything to check.

    An empty report is no error if its request is from Bazel or Pants. A build tool knows what its
    program consists of, and that program may well have no wheel.
    """
    meaningful = [
        report
        for report, request in zip(reports, requests)
        if request.is_from_build_tool or not is_empty(report)
    ]
    if not meaningful:
        raise make_nothing_checked_error(reports[0])
    # An empty report, such as that on a lock's default install, is kept only if it adds a finding.
    findings = {finding for report in meaningful for finding in report.findings}
    kept = [
        report
        for report in reports
        if report in meaningful or not findings.issuperset(report.findings)
    ]
    return Report.combine(kept)


def is_empty(report: Report) -> bool:
    """Tell whether a check has passed without having seen any wheel or native file."""
    has_wheel = report.distributions > report.not_checked.get("projects", 0)
    return report.ok and not (report.files or has_wheel)


def make_nothing_checked_error(report: Report) -> InputError:
    """Return the error for an empty report, with the reasons that its findings give."""
    sentences = [f"{report.checked} has no wheel and no native file."]
    for finding in report.findings:
        if look_up(finding.code).not_checked_as:
            sentences.append(finding.message)
    return InputError(f"nothing was checked: {' '.join(sentences)}")


def check_each(requests: Iterable[Request]) -> Iterator[Report]:
    """Yield a report for each request.

    Equal requests are checked once, and no library's symbols are read twice.
    """
    from torchld.graph.build import SymbolCache

    reports: dict[str, Report] = {}
    tables = SymbolCache()
    for request in requests:
        key = repr(request)
        if key not in reports:
            reports[key] = _check_one(request, tables)
        yield reports[key]


def explain_cause(request: Request, question: str) -> str:
    """Explain a library, a symbol, a native file, or an error message that names one of those."""
    from torchld.report.why import answer
    from torchld.report.why.findings import FindingIndex

    def explain(graph: Graph) -> str:
        examined = examine(graph, request)
        findings = FindingIndex(examined.report.findings, examined.causes, examined.faults)
        rewrite_paths = _make_path_rewriter(graph)
        return rewrite_paths(answer.render(graph, question, findings))

    return with_graph(request, explain)


def draw_graph(request: Request, style: str) -> str:
    """Return the output of `torchld graph` in the given style."""
    from torchld.report import causes
    from torchld.report import drawing as graph_drawing

    def draw(graph: Graph) -> str:
        found = causes.select_causes(
            _run_rules(graph, request), request.settings, report_unused=False
        )
        rewrite_paths = _make_path_rewriter(graph)
        return rewrite_paths(graph_drawing.render(graph, found, style))

    return with_graph(request, draw)


def _check_with_cache(request: Request) -> Report:
    """Check a request, or return its cached report.

    The cache is used only for files that are already installed, and only if the check reads neither
    an image nor this machine's own libraries.
    """
    if request.on_this_host or request.settings.image or not request.launcher:
        return _check_one(request)
    install = request.inputs
    if not isinstance(install, sources.Install):
        is_python_a_version = (request.python or "")[:1].isdigit()
        if is_python_a_version or any(map(sources.is_packed, install)):
            return _check_one(request)
        install = sources.resolve(install, request.python, deep=True)
    request = request._replace(inputs=install, python=None)
    # If the install has no Python of its own, PATH decides which one imports the wheels.
    search_path = "" if install.python else os.environ.get("PATH")
    host_folders = []
    if request.settings.dll_folders:
        from torchld.runtime.model.windows import dll_folders

        host_folders = dll_folders.expand_host_folders(request.settings.dll_folders)
    inputs = repr((request, search_path, host_folders))
    return report_cache.load_or_check(
        inputs, lambda: _check_one(request), lambda report: _is_repeatable(report, request)
    )


def _is_repeatable(report: Report, request: Request) -> bool:
    """Tell whether a new check of the same files would give the same report as this cached one."""
    if skip_reason := report.imports["skipped"]:
        return imports.skip_reason_still_holds(skip_reason, request)
    # An import may have failed because the machine was busy. Or it may have failed for lack of a
    # file that it never opened, and which the cache therefore does not watch.
    if report.imports["not_imported"] and not report.ok:
        return False
    return not any(look_up(finding.code).may_be_flaky for finding in report.findings)


def _check_one(request: Request, tables: SymbolCache | None = None) -> Report:
    return with_graph(request, lambda graph: examine(graph, request).report, tables)


def report_with_causes(graph: Graph, request: Request) -> tuple[Report, list[GradedFault]]:
    """Return the report on a graph, and the fault behind each of its findings."""
    examined = examine(graph, request)
    return examined.report, examined.causes


def examine(graph: Graph, request: Request) -> ExaminedInstall:
    """Run the rules on a graph. Return the report, with the facts that it was made from."""
    from torchld.report import assumptions, causes, needs, wording
    from torchld.report import imports as import_summary

    settings = request.settings
    target = graph.target
    graded = _run_rules(graph, request)
    found = causes.select_causes(graded, settings, report_unused=not request.is_from_build_tool)
    host_needs: dict[str, Any] = needs.collect_needs(graph)
    rewrite_paths = _make_path_rewriter(graph)
    report = Report(
        tuple(
            wording.make_finding(cause, request.wording).with_paths_rewritten(rewrite_paths)
            for cause in found
        ),
        platform=target.name,
        files=len(graph.files.paths),
        distributions=sum(1 for _ in graph.catalog),
        minimum_host={key: str(host_needs[key]) for key in MINIMUM_HOST if key in host_needs},
        needs=host_needs,
        gpus=tuple(map(str, target.gpus)),
        driver=settings.driver,
        checked=rewrite_paths(wording.describe_origins(graph.install.origins)),
        assumed_libraries=assumptions.assumed_libraries(graph, graded, host_needs["libraries"]),
        needs_launcher=assumptions.needs_launcher(graph),
        not_checked=assumptions.count_not_checked(graph, graded, found),
        start=import_summary.summarize_start(graph, rewrite_paths),
        imports=import_summary.summarize_imports(graph, rewrite_paths),
    )
    return ExaminedInstall(
        report, found, graded, graph.catalog, graph.files.by_owner, target.python_abi
    )


def _run_rules(graph: Graph, request: Request) -> list[GradedFault]:
    """Return the faults that the rules find in a graph, each with its severity."""
    from torchld.report import grade
    from torchld.rules import run, unused_settings

    faults = run.run_rules(graph)
    if not request.is_from_build_tool:
        faults += unused_settings.find_unused_settings(graph, request.settings)
    return grade.grade_faults(faults, graph)


def with_graph(
    request: Request, use: Callable[[Graph], _Result], tables: SymbolCache | None = None
) -> _Result:
    """Build a request's graph, and return what `use` makes of it.

    The graph is valid only during that call, since it may point to files in scratch folders.
    """
    from torchld.checking.reading import RequestReader

    def attempt(reader: RequestReader) -> _Result:
        nonlocal tables
        shared_tables = tables
        tables = None  # A second attempt must not reuse what the first has read.
        install, host = reader.read()
        return use(build_and_import(request, install, host, shared_tables))

    return run_with_store_fallback(
        lambda folder: RequestReader(request, folder), attempt, request.store
    )


def run_with_store_fallback(
    open_reader: Callable[[StoreFolder], AbstractContextManager[_Reader]],
    job: Callable[[_Reader], _Result],
    folder: Path | None,
) -> _Result:
    """Run a job with a reader that uses the store, where unpacked images are kept between checks.

    If the store fills up or changes meanwhile, run the job again without it. `folder` is where the
    store is, and None stands for the user's cache folder.
    """
    with open_reader(lambda: folder or cache_folder.find_cache_folder()) as reader:
        try:
            result = job(reader)
            if reader.was_reliable():
                return result
        except (InputError, OSError):
            if reader.was_reliable():
                raise
    with open_reader(lambda: None) as reader:
        return job(reader)


def build_and_import(
    request: Request, install: Install, host: RealHost | None, tables: SymbolCache | None
) -> Graph:
    """Build the graph of an install, and add what importing its wheels shows."""
    from torchld.graph.build import SymbolCache, build_graph

    settings = request.settings
    launch = request.launch or settings.for_launcher()
    if pex_settings := install.pex_settings:  # A PEX carries its launcher's settings with it.
        launch = pex_settings._replace(strategy=request.strategy or pex_settings.strategy)
        settings = settings.with_overrides(strategy=launch.strategy, toolkit=launch.toolkit)
        settings = settings._replace(
            opens=launch.opens,
            host_libraries=settings.host_libraries + launch.host_libraries,
            required=settings.required + launch.required,
            optional=settings.optional + launch.optional,
        )
    graph = build_graph(
        install,
        host,
        settings,
        tables or SymbolCache(),
        launch=launch if request.launcher else None,
    )
    return imports.import_wheels(graph, request, launch)


def _make_path_rewriter(graph: Graph) -> Callable[[str], str]:
    """Return a function that turns the scratch paths in a text into paths that the user knows.

    Those are the paths inside the archive or the image from which the files were unpacked.
    """
    root = graph.target.host.root if graph.target.host else ""

    def rewrite_paths(text: str) -> str:
        text = graph.install.restore_given_names(text)
        return text.replace(f"{root}/", "/").replace(root, "/") if root else text

    return rewrite_paths
