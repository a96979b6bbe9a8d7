"""Gives each fault its severity. Only the user's settings can change it afterwards.

Three things decide a severity: who is to blame, how the program reaches the affected files, and any
limit that the table of findings or a mitigation sets. `docs/severity.md` explains this to users.

Grading also takes in what no single rule can know. It excuses what the user has excluded on
purpose, and it adds a *doubt* where reading the files cannot tell whether a wheel imports.
"""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from torchld.finding_table import look_up, precedence
from torchld.graph.build import Graph
from torchld.graph.roles import Role
from torchld.graph.usage import Usage, Usages
from torchld.report.findings import SEVERITIES, Severity
from torchld.rules.faults import Blame, Fault, Mitigation
from torchld.rules.fixes import Advice, Waive
from torchld.rules.packing import STOP_EXCLUDING
from torchld.runtime.formats.names import is_extension_name, is_library_name
from torchld.sources.distributions import Distribution

# Each row has one severity for each `Role`: required, imported, used, unknown, optional.
_SEVERITIES_BY_BLAME: dict[Blame, tuple[Severity, ...]] = {
    Blame.PROMISE: ("error", "error", "error", "error", "error"),
    Blame.NOBODY: ("error", "error", "warning", "note", "note"),
    Blame.HOST: ("warning", "warning", "warning", "note", "note"),
    Blame.VENDOR: ("error", "error", "error", "note", "note"),
    Blame.TARGET: ("error", "error", "error", "note", "note"),
    Blame.DAMAGE: ("error", "error", "warning", "warning", "warning"),
}
# A mitigation lowers a fault to the severity that it would have in a file with this role.
_LIMITS_BY_MITIGATION = {
    Mitigation.MAY_NOT_BE_IMPORTED: Role.USED,
    Mitigation.AFTER_IMPORT: Role.USED,
    Mitigation.ONLY_SOME_HOSTS: Role.USED,
    Mitigation.ONLY_SOME_FILES: Role.USED,
    Mitigation.ONLY_DEFAULT_COMMAND: Role.USED,
    Mitigation.NOT_REQUESTED: Role.USED,
    Mitigation.ANOTHER_COPY_LOADS: Role.USED,
    Mitigation.HAS_FALLBACK: Role.OPTIONAL,
    Mitigation.NOT_USED: Role.OPTIONAL,
    Mitigation.NOT_ON_THIS_HOST: Role.OPTIONAL,
    Mitigation.DECLARED: Role.OPTIONAL,
}


class GradedFault(NamedTuple):
    """A fault with its severity. `causes.py` fills in the last two fields."""

    fault: Fault
    severity: Severity
    why_optional: str = ""  # A sentence on why the file is optional, if that makes it a note.
    waived: str | None = None  # The reason that the user's waiver gives.
    also_missing: tuple[str, ...] = ()  # Further libraries that are missing for the same cause.


def grade_faults(found: Sequence[Fault], graph: Graph) -> list[GradedFault]:
    """Return the rules' faults with their severities, in the order of the table of findings."""
    faults = [_apply_exclusions(graph, fault) for fault in sorted(found, key=_sort_key)]
    faults += list(_doubts(graph, faults))
    faults = _drop_settled_guesses(graph, faults)
    broken_files = [
        path
        for fault in faults
        if fault.blame is not Blame.HOST and _is_unmitigated(fault)
        for path in fault.affected_files
    ]
    unloadable = set(graph.usages.with_dependents(broken_files))
    return [_grade(fault, graph.usages, unloadable) for fault in faults]


def _sort_key(fault: Fault) -> tuple[int, int]:
    """Return a fault's place in the order of the table, with two changes for missing libraries."""
    if fault.kind not in ("missing-library", "missing-library/opened"):
        return precedence(fault.kind), 0
    # If a wheel that is not locked may have the library, the fault comes right after those of the
    # kind `unmet-requirement`. `causes.py` can then drop it as a duplicate of that wheel's fault.
    if fault.dedupe_keys:
        return precedence("unmet-requirement"), precedence("missing-library")
    # The two kinds share one place, and so stay in the order of loading. The finding then names
    # the first load that fails.
    return precedence("missing-library"), 0


def _is_unmitigated(fault: Fault) -> bool:
    """Tell whether a fault has no mitigation, and is of a kind that can be an error."""
    return not fault.mitigations and look_up(fault.kind).max_severity == "error"


def _grade(fault: Fault, usages: Usages, unloadable: Container[str]) -> GradedFault:
    """Grade one fault. `unloadable` has the files that any of the faults keeps from loading."""
    usage = (
        usages.most_important_usage(fault.affected_files)
        if fault.affected_files
        else Usage(Role.REQUIRED)
    )
    blame = fault.blame
    role = usage.role
    variants = usage.variants
    if blame is Blame.PROMISE and (variants or usage.is_listed):
        blame = Blame.NOBODY  # A promise does not count for a file that may never be loaded.
    if variants and blame is not Blame.HOST and all(path in unloadable for path in variants.paths):
        # The file is one of several alternative builds, and none of them loads. To report that
        # once, only a fault that breaks the last build is graded as if the package had chosen it.
        # Builds for other releases of a framework are an exception: unless the import needs one,
        # the package may work without any of them.
        is_needed = variants.role == Role.IMPORTED or not fault.code.endswith("-mismatch")
        if is_needed and variants.paths[-1] in usages.with_dependents(fault.affected_files):
            role = variants.role
    for mitigation in fault.mitigations:
        role = max(role, _LIMITS_BY_MITIGATION[mitigation])  # A higher role matters less.
    limit: Severity = "warning" if fault.is_doubt else look_up(fault.kind).max_severity
    severity = max(_SEVERITIES_BY_BLAME[blame][role], limit, key=SEVERITIES.index)  # The milder.
    return GradedFault(fault, severity, usage.why_optional if severity == "note" else "")


def _apply_exclusions(graph: Graph, fault: Fault) -> Fault:
    """Restate a fault that the user has caused with `exclude`. Return any other one unchanged.

    If no import needs what was left out, the fault gets `Mitigation.DECLARED`, and so becomes a
    note. Otherwise it is graded as if it affected a required file, and its fix is to stop
    excluding.
    """
    if fault.code == "missing-library" and fault.library in graph.catalog.excluded_libraries:
        is_needed = _stops_an_import(graph, fault)
    elif fault.code == "unmet-requirement" and _is_about_excluded_wheel(graph, fault):
        is_needed = fault.kind != "unmet-requirement"  # The other kinds mean that something fails.
    else:
        return fault
    if is_needed:
        return replace(
            fault,
            fixes=(STOP_EXCLUDING,),
            blame=Blame.NOBODY,
            affected_files=(),
            mitigations=frozenset(),
        )
    fix = Advice("It was left out on purpose, with `exclude`.")
    declared = frozenset([Mitigation.DECLARED])
    return replace(fault, fixes=(fix,), blame=Blame.NOBODY, mitigations=declared)


def _is_about_excluded_wheel(graph: Graph, fault: Fault) -> bool:
    excluded = (name for wheel in graph.catalog for name in wheel.excluded.wheels)
    return any(name in fault.dedupe_keys for name in excluded)


def _stops_an_import(graph: Graph, fault: Fault) -> bool:
    """Tell whether an import fails without the excluded library that a fault is about."""
    if fault.kind == "missing-library/opened":
        # The launcher refuses to load a file that would open the host's copy in its place.
        return graph.target.inspects_host_files and fault.library in graph.search.host_names
    affected = set(fault.affected_files)
    roots = [
        scope.root
        for scope in graph.scopes
        if not scope.opened_by and not affected.isdisjoint(scope.members)
    ]
    return any(_is_loaded_by_import(graph, path) for path in (*fault.affected_files, *roots))


def _is_loaded_by_import(graph: Graph, path: str) -> bool:
    """Tell whether a file is loaded as soon as its package is imported, and not only later."""
    policy = graph.search.policy
    name = graph.catalog.display_name(path)
    if any(fnmatchcase(name, glob) for framework in policy.frameworks for glob in framework.loads):
        return True
    if graph.search.header(path) and not graph.catalog.find_owner(path) and is_extension_name(name):
        return True  # It is one of the user's own extension modules.
    # Any other file that the policy requires is loaded only at its first use.
    return not policy.is_required(name) and graph.usages.direct_usage(path).role <= Role.IMPORTED


def _doubts(graph: Graph, faults: Sequence[Fault]) -> Iterator[Fault]:
    """Yield a doubt for each wheel that may or may not import.

    That is a wheel of which no native module loads, and whose Python does not show what happens
    then. A doubt has the code and the group of the fault that causes it. So the two make one
    finding, and a waiver of the cause covers the doubt too.
    """
    load_failures = [fault for fault in faults if _prevents_loading(fault)]
    load_failures.sort(key=lambda fault: fault.blame is not Blame.PROMISE)  # Promises come first.
    causes_by_path: dict[str, Fault] = {}
    for fault in load_failures:
        for path in graph.usages.with_dependents(fault.affected_files):
            causes_by_path.setdefault(path, fault)
    for owner in dict.fromkeys(map(graph.catalog.find_owner, causes_by_path)):
        if owner and (doubt := _doubt_about_wheel(graph, owner, causes_by_path)):
            yield doubt


def _prevents_loading(fault: Fault) -> bool:
    """Tell whether a fault is sure to keep its files from loading.

    A library that a host may well have does not count. The verdict names that library instead.
    """
    if not fault.affected_files or fault.blame is Blame.HOST:
        return False
    return _is_unmitigated(fault) and look_up(fault.kind).prevents_loading


def _doubt_about_wheel(
    graph: Graph, owner: Distribution, causes_by_path: dict[str, Fault]
) -> Fault | None:
    """Return the doubt about one wheel, or None if reading its files is enough to judge it.

    `causes_by_path` has, for each file that does not load, the fault that keeps it from loading.
    """
    files = _extension_modules(graph, owner)
    is_wrapper = not files
    if is_wrapper:  # A wheel with no extension module may open its libraries with `ctypes` or cffi.
        files = [
            path for path in graph.files.owned_by(owner) if is_library_name(os.path.basename(path))
        ]
    policy = graph.search.policy
    wanted = [path for path in files if not policy.is_optional(graph.catalog.display_name(path))]
    if not wanted or not all(path in causes_by_path for path in files):
        return None
    if is_wrapper and not graph.packages.uses_ffi(owner):
        return None
    if is_wrapper and any(graph.usages.direct_usage(path).variants for path in wanted):
        return None  # It picks one of several alternative builds, and may work without any.
    if graph.usages.most_important_usage(wanted).role <= Role.IMPORTED:
        return None  # The import is sure to fail, so the cause is already an error.
    cause = causes_by_path[wanted[0]]
    if cause.file and cause.file.owner == owner:
        file = cause.file
        library = cause.needed_library
    else:
        file = graph.catalog.named_file(wanted[0])
        library = cause.library or ""
    return Fault(
        f"{cause.code}/doubt",
        (*cause.fixes, Waive(cause.code, owner.name, "your program works without it")),
        file,
        needed_library=library,
        facts={"cause": cause, "noun": "library" if is_wrapper else "extension module"},
        group=cause.group,
        dedupe_keys=cause.dedupe_keys,
        symbols=cause.symbols,
        searched=cause.searched,
    )


def _extension_modules(graph: Graph, owner: Distribution) -> list[str]:
    """Return a wheel's extension modules for the target's Python, or all if it has none for it."""
    modules = [path for path in graph.files.owned_by(owner) if graph.binding.is_extension(path)]
    fitting = []
    for path in modules:
        abi_tag = re.search(r"\.cp(?:ython-)?(\d+t?)", os.path.basename(path))
        if not abi_tag or abi_tag[1] == graph.target.python_abi:
            fitting.append(path)
    return fitting or modules


def _drop_settled_guesses(graph: Graph, faults: Sequence[Fault]) -> list[Fault]:
    """Return the faults without the guesses that an import in the sandbox has settled.

    Those are the doubts about wheels whose import was tried, and the predicted clashes between two
    wheels that the sandbox has really seen.
    """
    results = graph.observed.results.values()
    tried_wheels = {result.wheel for result in results}
    clashing_pairs = {
        frozenset((result.wheel, result.failure.conflict.first_wheel))
        for result in results
        if result.failure and result.failure.conflict
    }

    def is_settled(fault: Fault) -> bool:
        if fault.is_doubt:
            return bool(fault.file and fault.file.owner in tried_wheels)
        # The group of an `import-order` that was found by reading is the pair of wheels.
        if fault.code == "import-order" and isinstance(fault.group, tuple):
            return frozenset(fault.group) in clashing_pairs
        return False

    return [fault for fault in faults if not is_settled(fault)]
