"""Files that were built for another machine, system or Python."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from torchld import platforms
from torchld.binaries.names import is_dll_name
from torchld.checker.faults import Fault
from torchld.checker.fixes import Retarget
from torchld.checker.requirements import Requirements
from torchld.checker.scopes import Scope
from torchld.checker.severities import Severity
from torchld.inputs.catalog import Catalog, NamedFile
from torchld.inputs.install import Install
from torchld.inputs.native_files import NativeFiles
from torchld.loader.search import Search
from torchld.targets import choice
from torchld.targets.target import Target


def for_another_machine(
    catalog: Catalog, files: NativeFiles, target: Target, severities: Mapping[str, Severity]
) -> Iterator[Fault]:
    # Some wheels carry a copy for each machine.
    served = {catalog.owner(p) for p, h in files.headers.items() if h.machine == target.machine}
    for path, header in files.headers.items():
        file, severity = catalog.file(path), severities[path]
        is_alone = file.owner is None or file.owner not in served
        if header.machine != target.machine and (is_alone or severity == "error"):
            machine = platforms.machine_name(header.machine)
            yield _fault("wrong-architecture", severity, file, machine, target.platform)


def for_another_system(
    search: Search,
    catalog: Catalog,
    files: NativeFiles,
    target: Target,
    requirements: Requirements,
    install: Install,
) -> Iterator[Fault]:
    """Wheels for Windows among wheels for Linux, or the reverse. Others may carry files of both."""
    frameworks = {each.package for each in search.policy.frameworks}
    for path in files.foreign:
        file, system = catalog.file(path), "Windows" if is_dll_name(path) else "Linux"
        if owner := file.owner:
            is_stray = (own := choice.system_of_wheel(owner)) and own is not target.system
        else:
            is_stray = path in install.files and not files.paths
        if is_stray:
            names = {owner.name, *(each.name for each in requirements.of(owner))} if owner else ()
            severity: Severity = "warning" if frameworks.isdisjoint(names) else "error"
            yield _fault("wrong-architecture", severity, file, system, target.platform)


def for_another_python(
    scopes: Sequence[Scope], catalog: Catalog, files: NativeFiles, target: Target
) -> Iterator[Fault]:
    for scope in scopes:
        for path in scope.new:
            abis, wanted = files.python_abis.get(path), target.python_abi
            if wanted and abis and wanted not in abis:
                releases = (f"Python {abi[0]}.{abi[1:]}" for abi in (min(abis), wanted))
                yield _fault("python-abi", scope.severity, catalog.file(path), *releases)


def _fault(code: str, severity: Severity, file: NamedFile, built_for: str, wanted: str) -> Fault:
    facts = {"built_for": built_for, "wanted": wanted.removeprefix("Python ")}
    return Fault(code, severity, (Retarget(wanted),), file, None, facts, file.owner or file.name)
