"""Works out why one import has failed, from its exceptions and the native loads that it made.

Most functions here test for one kind of cause, and return None if they find no sign of it.
"""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Sequence
from itertools import takewhile

from torchld.graph import knowledge
from torchld.graph.build import Graph
from torchld.graph.observed import FailureCause, ImportFailure, ObservedLoad
from torchld.live.importer import ImportAttempt, ReportedException
from torchld.runtime.formats.names import is_so_name
from torchld.sources.distributions import Distribution
from torchld.targets import known_hosts

_MAX_LINE_LENGTH = 400
# How glibc's loader, and the launcher, say that a library is not there.
_NOT_FOUND = re.compile(
    r"([^\s'\"]+): cannot open shared object file|torchld: (\S+), needed by \S+, would be the host"
)
# How the loader refuses a library, or `ctypes` misses a function in one.
_REFUSED = re.compile(
    r"(/[^\s'\"]+\.so[^\s'\"]*): (undefined symbol|version `|cannot enable executable stack)"
)
# How a package says, in words of its own, that it could not load its library. It may raise any
# exception, other than those with which Python itself reports a mistake in the code.
_PACKAGE_COMPLAINT = re.compile(
    r"(?is)(?!(Attribute|Index|Key|Name|Syntax|Type)Error)\w+:(?=.*\b(lib\w+|dll|shared object))"
    r"(?=.*(load|find|found|locate|missing))"
)
# How libraries and packages complain of the things that the sandbox does not provide.
_SANDBOX_LIMITS = {
    FailureCause.NO_GPU: r"(CUDA|NVIDIA|GPU) driver|no (CUDA|NVIDIA|GPU)"
    r"|(CUDA|NVML)_ERROR_|NVMLError"
    r"|cudaError(NoDevice|InsufficientDriver)|libcuda\.so|libnvidia-ml|nvidia-smi|/dev/nvidia",
    FailureCause.NO_DISPLAY: r"(open|connect to|no|bad) (X )?display|\$DISPLAY|'DISPLAY'"
    r"|/dev/(snd|dri|tty)",
    FailureCause.NO_NETWORK: r"Network is unreachable|name resolution|service not known"
    r"|Connection refused",
    FailureCause.READ_ONLY: r"Read-only file system",
}


def diagnose(graph: Graph, attempt: ImportAttempt) -> ImportFailure:
    """Return the cause of a failed import. The most direct evidence is tried first."""
    wheels = _find_running_wheels(graph, attempt)
    if attempt.is_timed_out:
        return ImportFailure(FailureCause.TIMEOUT, "", wheels=wheels)
    if attempt.crash:
        return _explain_crash(graph, attempt)._replace(wheels=wheels)
    failure = (
        _find_loader_error(graph, attempt)
        or _find_missing_module(graph, attempt, wheels)
        or find_sandbox_limit("\n".join(exception.text for exception in attempt.exceptions))
        or _find_initialiser_error(attempt)
        or _find_caught_load(graph, attempt, wheels)
        or _find_unseen_load(graph, attempt, wheels)
        or ImportFailure(FailureCause.PYTHON_ERROR, _one_line(attempt.exceptions[0].text))
    )
    return failure._replace(wheels=wheels)


def _find_running_wheels(graph: Graph, attempt: ImportAttempt) -> list[Distribution]:
    """Return the wheels whose code was running when the import failed, the innermost first."""
    files = list(reversed(attempt.unfinished_loads))
    for exception in attempt.exceptions:
        if exception.is_native:
            files += (load.name for load in attempt.loads if load.error == exception.text)
        files += reversed(exception.files)
    owners = dict.fromkeys(graph.catalog.find_owner(path) for path in files if path.startswith("/"))
    return [owner for owner in owners if owner]


def _explain_crash(graph: Graph, attempt: ImportAttempt) -> ImportFailure:
    """Explain an import that has ended the process, from what it was loading and has printed."""
    loading = [name for name in attempt.unfinished_loads if os.path.isabs(name)]
    file = loading[-1] if loading else ""
    last_line = attempt.output.rpartition("\n")[2]
    if failure := _parse_loader_message(graph, last_line, file):
        return failure
    # The lack of a device or of a network cannot cause an illegal instruction.
    is_illegal_instruction = attempt.crash == signal.strsignal(signal.SIGILL)
    if not is_illegal_instruction and (limit := find_sandbox_limit(attempt.output)):
        text = f"{attempt.crash}, after it printed: {limit.text}"
        return ImportFailure(limit.cause, text, file, has_crashed=True)
    printed = f", after it printed: {_one_line(last_line)}" if last_line else ""
    return ImportFailure(FailureCause.CRASH, attempt.crash + printed, file, has_crashed=True)


def _load_that_raised(attempt: ImportAttempt, exception: ReportedException) -> ObservedLoad | None:
    """Return the native load that has raised an exception, if one has."""
    if exception.is_native:
        for load in attempt.loads:
            if load.error == exception.text:
                return load
    return None


def _find_loader_error(graph: Graph, attempt: ImportAttempt) -> ImportFailure | None:
    """Find the loader's own error among the exceptions. A package may have wrapped it in advice."""
    for exception in reversed(attempt.exceptions):
        load = _load_that_raised(attempt, exception)
        if load and load.kind != "initialiser":
            return _explain_failed_load(graph, attempt, load)
    # An exception may only quote the loader, as when native code or cffi has called it directly.
    for exception in attempt.exceptions:
        if _NOT_FOUND.search(exception.text) or _REFUSED.search(exception.text):
            return _explain_failed_load(graph, attempt, _load_quoted_by(attempt, exception))
    return None


def _load_quoted_by(attempt: ImportAttempt, exception: ReportedException) -> ObservedLoad:
    """Return the last failed load whose error an exception quotes, or else a nameless stand-in."""
    for load in reversed(attempt.loads):
        has_failed = load.error and load.kind in ("module", "library")
        if has_failed and load.error.partition(": ")[2][:200] in exception.text:
            return load
    caller = exception.files[-1] if exception.files else ""
    return ObservedLoad("library", "", caller, exception.text, False)


def _explain_failed_load(graph: Graph, attempt: ImportAttempt, load: ObservedLoad) -> ImportFailure:
    """Explain a failed load: its library is absent, lacks a dependency, or has been refused."""
    is_existing_file = os.path.isabs(load.name) and os.path.exists(load.name)
    file = load.name if is_existing_file else load.caller
    failure = _parse_loader_message(graph, load.error, file)
    is_itself_absent = failure and load.name and failure.name == os.path.basename(load.name)
    if load.kind == "search" or (is_itself_absent and not is_existing_file):
        text = _one_line(load.error if is_itself_absent else attempt.exceptions[0].text)
        tries = _tries_for_same_library(attempt, load)
        roots = graph.search.roots
        if all(os.path.isabs(tried.name) and roots.is_locked(tried.name) for tried in tries):
            return ImportFailure(
                FailureCause.MISSING_LIBRARY, text, file, _file_name(load), is_in_wheel=True
            )
        return _explain_missing_library(graph, _choose_library_name(graph, tries), file, text)
    if failure and failure.cause is FailureCause.MISSING_LIBRARY and is_existing_file:
        return failure._replace(is_linked=True)
    return failure or ImportFailure(FailureCause.REFUSED_FILE, _one_line(load.error), file)


def _tries_for_same_library(attempt: ImportAttempt, load: ObservedLoad) -> list[ObservedLoad]:
    """Return a failed load, and the same caller's other failed loads of that library.

    A package often tries several folders, and the name that the library has on each system.
    """
    stem = _library_stem(load)
    failed = (other for other in attempt.loads if other.error and other.caller == load.caller)
    return [load, *(other for other in failed if _library_stem(other) == stem)]


def _choose_library_name(graph: Graph, tries: Sequence[ObservedLoad]) -> str:
    """Return the name under which the user is likeliest to find a library's package."""
    family = graph.target.host.os_release_names if graph.target.host else ["debian"]

    def rank(name: str) -> tuple[int, ...]:
        is_packaged = known_hosts.install_command(name, family) is not None
        return (
            is_so_name(name),
            is_packaged,
            known_hosts.is_commonly_packaged(name),
            ".so." in name,
            -len(name),
        )

    return max(map(_file_name, tries), key=rank)


def _parse_loader_message(graph: Graph, text: str, file: str) -> ImportFailure | None:
    """Return a failure if a text has the loader's message for a missing or refused library."""
    line = _one_line(text)
    if missing := _NOT_FOUND.search(text):
        name = os.path.basename(missing[1] or missing[2])
        return _explain_missing_library(graph, name, file, line)
    refused = _REFUSED.search(text)
    if not refused:
        return None
    if graph.search.roots.is_locked(refused[1]) or graph.target.inspects_host_files:
        return ImportFailure(FailureCause.REFUSED_FILE, line, file)
    # The library is this machine's, and the program's real host will have another copy.
    return ImportFailure(FailureCause.THIS_MACHINE, line, file)


def _explain_missing_library(graph: Graph, name: str, file: str, text: str) -> ImportFailure:
    """Decide whether a library is missing only in the sandbox, or also on the real host."""
    drivers = graph.search.policy.driver
    if name in drivers or f"{name}.1" in drivers:
        return ImportFailure(FailureCause.NO_GPU, f"{name} is not there", file, name)
    is_needed_by_python = bool(file) and not graph.search.roots.is_locked(file)
    is_in_baseline = graph.target.supplies(name) or graph.target.supplies(f"{name}.1")
    if not graph.target.inspects_host_files and (is_needed_by_python or is_in_baseline):
        return ImportFailure(FailureCause.THIS_MACHINE, f"{name} is not there", file, name)
    return ImportFailure(FailureCause.MISSING_LIBRARY, text, file, name)


def _find_missing_module(
    graph: Graph, attempt: ImportAttempt, wheels: Sequence[Distribution]
) -> ImportFailure | None:
    """Find a ModuleNotFoundError that has ended the import, perhaps wrapped in an ImportError."""
    final = attempt.exceptions[0]
    if not (final.absent_module or "Import" in final.text.partition(":")[0]):
        return None  # At most, a missing module has led to a fallback, and that has failed.
    not_found = [exception for exception in attempt.exceptions if exception.absent_module]
    if not not_found:
        return None
    exception = not_found[0]
    name = exception.absent_module
    top = name.partition(".")[0]
    text = _one_line(exception.text)
    locked_files = (
        path for path in reversed(exception.files) if graph.search.roots.is_locked(path)
    )
    file = next(locked_files, "")
    is_public_stdlib = knowledge.is_standard_module(top) and not top.startswith("_")
    if is_public_stdlib and not graph.target.inspects_host_files:
        return ImportFailure(FailureCause.THIS_MACHINE, text, file)
    required = [
        other for wheel in wheels for other in graph.requirements.direct_dependencies(wheel)
    ]
    # The sandbox may not have the files of a project that is editable or is not from a wheel.
    may_lack_files = any(other.is_editable or not other.tags for other in required)
    if graph.program.is_own(top) or (may_lack_files and not graph.packages.modules.find(top)):
        return ImportFailure(FailureCause.OWN_CODE, text, file)
    return ImportFailure(FailureCause.MISSING_MODULE, text, file, name)


def find_sandbox_limit(text: str) -> ImportFailure | None:
    """Return a failure if an error is about something that the sandbox lacks, such as a GPU."""
    for cause, pattern in _SANDBOX_LIMITS.items():
        if match := re.search(f"(?i).*({pattern}).*", text):
            return ImportFailure(cause, _one_line(match[0]))
    return None


def _find_initialiser_error(attempt: ImportAttempt) -> ImportFailure | None:
    """Find an exception that an extension module has raised while it was being initialised."""
    for exception in reversed(attempt.exceptions):
        if load := _load_that_raised(attempt, exception):
            return ImportFailure(FailureCause.INITIALISER, _one_line(exception.text), load.name)
    return None


def _find_caught_load(
    graph: Graph, attempt: ImportAttempt, wheels: Sequence[Distribution]
) -> ImportFailure | None:
    """Find a failed load that a wheel has caught, before it gave up with an error of its own."""
    final_error = attempt.exceptions[0].text
    wheel_loads = []  # The loads of the innermost wheel, the latest first.
    for load in reversed(attempt.loads):
        if not (load.caller and graph.catalog.find_owner(load.caller) in wheels[:1]):
            continue
        # Importing a module of the standard library is no sign that the wheel got what it wanted.
        if load.kind in ("library", "search") or graph.search.roots.is_locked(load.name):
            wheel_loads.append(load)
    failed = list(takewhile(lambda load: load.error, wheel_loads))
    if not failed:
        # The wheel's last load has worked. Then only its error can point to an earlier one: it
        # names the library, or it shows that None or a wrong library was used in its place.
        text = final_error.lower()
        used_no_library = "undefined symbol" in text or "'nonetype'" in text
        failed = [
            load
            for load in wheel_loads
            if load.error and (used_no_library or _library_stem(load) in text)
        ]
    if not failed:
        return None
    # A file that is there and does not load tells more than a name that leads nowhere.
    existing = (load for load in failed if os.path.isfile(load.name))
    culprit = next(existing, failed[0])
    if culprit.kind == "initialiser":
        limit = find_sandbox_limit(culprit.error)
        return limit or ImportFailure(
            FailureCause.INITIALISER, _one_line(culprit.error), culprit.name
        )
    failure = _explain_failed_load(graph, attempt, culprit)
    if failure.cause is FailureCause.MISSING_LIBRARY:
        return failure._replace(text=_one_line(final_error))
    return failure


def _find_unseen_load(
    graph: Graph, attempt: ImportAttempt, wheels: Sequence[Distribution]
) -> ImportFailure | None:
    """Explain a wheel's own complaint about a library, although no load was seen to fail.

    A wheel may try its library in a child process or from native code, or only look for the file.
    """
    text = attempt.exceptions[0].text
    if not (wheels and _PACKAGE_COMPLAINT.match(text)):
        return None
    wheel = wheels[0]
    missing = (
        need.link for scope in graph.scopes for need in scope.dependencies if need.is_missing
    )
    links = [
        link
        for link in missing
        if graph.catalog.find_owner(link.needed_by) == wheel and not link.by_name
    ]
    if links:
        # Prefer a library that the usual Linux distributions do not package.
        link = min(links, key=lambda link: known_hosts.is_commonly_packaged(link.name))
        failure = _explain_missing_library(graph, link.name, link.needed_by, _one_line(text))
        return failure._replace(is_linked=True)
    # A wheel for one platform brings its library. A pure Python wheel leaves it to the host.
    fails_on_target = wheel.platforms or graph.target.inspects_host_files
    return ImportFailure(
        FailureCause.REFUSED_FILE if fails_on_target else FailureCause.THIS_MACHINE, _one_line(text)
    )


def _library_stem(load: ObservedLoad) -> str:
    """Return what a library's names on all systems have in common, such as "gobject"."""
    name = re.sub(r"^(lib)+", "", _file_name(load).lower())
    # Cut at the first character that is not a letter, from the fourth character on.
    return re.split(r"(?<=...)[^a-z]", name)[0].partition(".")[0]


def _file_name(load: ObservedLoad) -> str:
    """Return the file name that a load asks for. `find_library("z")` asks for libz.so."""
    name = os.path.basename(load.name)
    return f"lib{name}.so" if load.kind == "search" else name


def _one_line(text: str) -> str:
    """Return an error as one short line, without the advice that the launcher has added to it."""
    line = " ".join(text.partition("\ntorchld: ")[0].split())
    return line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}..."
