"""Reports imports that have failed in the sandbox, or that are sure to fail.

Usually another rule names the cause, because the graph knows which file has ended an import. A
fault from this rule lists that possible cause among its `dedupe_keys`, so the report shows the
fault only if no other rule has explained the failure.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchld.graph import knowledge
from torchld.graph.build import Graph
from torchld.graph.observed import FailureCause, ImportFailure, ImportResult
from torchld.graph.requirements import format_requirement
from torchld.rules import blame, causes
from torchld.rules.faults import Blame, Fault, Mitigation
from torchld.rules.fixes import (
    AddModule,
    AddRequirements,
    Advice,
    ChangePins,
    LockChange,
    MergeWheels,
    Restore,
    project_names,
)
from torchld.runtime.model.links import Link
from torchld.runtime.model.walk import soname
from torchld.sources import pth
from torchld.sources.catalog import NamedFile
from torchld.sources.distributions import Distribution

# An unmet requirement can lead to each of these failures.
_MAY_COME_FROM_A_REQUIREMENT = (
    FailureCause.MISSING_MODULE,
    FailureCause.PYTHON_ERROR,
    FailureCause.INITIALISER,
)
# The sandbox withholds these things on purpose, and the real host may have them.
_WITHHELD_BY_SANDBOX = (
    FailureCause.NO_GPU,
    FailureCause.NO_DISPLAY,
    FailureCause.NO_NETWORK,
    FailureCause.READ_ONLY,
)
_KINDS_OF_NATIVE_FAILURES = {
    FailureCause.MISSING_LIBRARY: "live-failure",
    FailureCause.REFUSED_FILE: "live-failure",
    FailureCause.INITIALISER: "live-failure/initialiser",
    FailureCause.CRASH: "live-crash",
}


def find_faults(graph: Graph) -> Iterator[Fault]:
    yield from _modules_in_no_dependency(graph)
    for module, result in graph.observed.results.items():
        if result.failure and (fault := _explain_failure(graph, module, result, result.failure)):
            facts = {"module": module, "error": result.failure.text, **fault.facts}
            yield replace(fault, facts=facts)
    yield from _loaded_host_copies(graph)
    if graph.observed.has_broken_python:
        fix = Advice(
            "Run that Python yourself to see why it fails. If it needs LD_LIBRARY_PATH, pass"
            " `--host`."
        )
        yield Fault("live-failure/interpreter", (fix,), facts={"why": graph.observed.skip_reason})


def _modules_in_no_dependency(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each module that the program imports and that no dependency has."""
    install = graph.install
    if install.unchecked or install.uninstallable:
        return  # A project that has no wheel may have any module.
    excluded = {name for wheel in graph.catalog for name in wheel.excluded.packages}
    for module, path, is_always_run, _ in graph.program.imports:
        top_package = module.partition(".")[0]
        if not _is_module_absent(graph, module) or top_package in excluded:
            continue
        importer = graph.catalog.named_file(path) if path else None
        wheel = graph.program.find_wheel(module)
        yield Fault(
            "missing-module",
            (_fix_for_module(module),),
            importer,
            needed_library="",
            facts={"importer": importer or "The program", "module": module},
            group=top_package,
            mitigations=Mitigation.MAY_NOT_BE_IMPORTED.when(not is_always_run),
            dedupe_keys=(wheel,) if wheel else (),
        )


def _is_module_absent(graph: Graph, module: str) -> bool:
    """Tell whether a module does not exist, going by its import if it was tried."""
    result = graph.observed.results.get(module)
    if not result:
        return graph.program.is_absent(module) and not _pth_files_may_add_modules(graph)
    failure = result.failure
    if not failure or failure.cause is not FailureCause.MISSING_MODULE:
        return False
    # If the failure has a file, the module exists, and one of its own imports has failed.
    return not (failure.file or failure.works_merged)


def _pth_files_may_add_modules(graph: Graph) -> bool:
    """Tell whether a `.pth` file may make modules importable that no import root has."""
    roots = graph.search.roots
    has_editables = any(wheel.is_editable for wheel in graph.catalog)
    return has_editables or any(pth.find_inner_folders(root, roots) for root in roots.folders)


def _fix_for_module(name: str) -> AddModule | Advice:
    if knowledge.is_standard_module(name.partition(".")[0]) and not name.startswith("_"):
        return Advice("Take a Python that has this part of the standard library.")
    return AddModule(name)


def _explain_failure(
    graph: Graph, module: str, result: ImportResult, failure: ImportFailure
) -> Fault | None:
    """Return the fault for one failed import.

    Return None if the failure says nothing against the wheel, as when the sandbox has no GPU. The
    report then only lists the wheel as not imported.
    """
    cause = failure.cause
    owner = graph.catalog.find_owner(failure.file) if failure.file else None
    if not owner:
        owner = next(iter(failure.wheels), result.wheel)
    file = NamedFile(graph.catalog.display_name(failure.file) if failure.file else "", owner)
    if failure.conflict:
        return _fails_after_another_import(graph, module, result, failure)
    if failure.works_merged:
        return _works_only_merged(graph, result, failure, file)
    # If the error names a standard module that the image cannot load, `rules/start.py` reports it.
    is_explained = any(
        obstacle.module and obstacle.module in failure.text for obstacle in graph.start_obstacles
    )
    if failure.works_outside_image and not is_explained:
        fix = Advice(
            "Install what the error names in the image, such as a program or CA certificates."
        )
        return Fault(
            "live-failure/image", (fix,), file, needed_library="", group=(owner, failure.text)
        )
    if cause in _MAY_COME_FROM_A_REQUIREMENT and (fault := _unmet_requirement(graph, failure)):
        return fault
    if cause is FailureCause.MISSING_LIBRARY and (fault := _missing_library(graph, failure, file)):
        return fault
    if cause is FailureCause.INITIALISER and _lacks_numpy(graph, failure.file):
        fixes = (AddRequirements(("numpy",)),)
        return Fault("live-failure/initialiser", fixes, file, group="numpy", dedupe_keys=("numpy",))
    if cause is FailureCause.MISSING_MODULE:
        return _missing_module(result, failure, file)
    if cause is FailureCause.PYTHON_ERROR:
        return _python_error(result, file)
    if cause is FailureCause.TIMEOUT and not failure.name:
        fix = Advice("If the import is only slow, raise `--timeout`.")
        return Fault("live-timeout", (fix,), file, needed_library="")
    if failure.has_crashed and cause in _WITHHELD_BY_SANDBOX:
        fix = Advice("Import it where the program runs, to see whether it crashes there too.")
        mitigations = frozenset([Mitigation.ONLY_SOME_HOSTS])
        return Fault("live-crash", (fix,), file, needed_library="", mitigations=mitigations)
    if cause in _KINDS_OF_NATIVE_FAILURES:
        return _native_failure(graph, failure, file)
    return None


def _native_failure(graph: Graph, failure: ImportFailure, file: NamedFile) -> Fault:
    """Return the fault for native code that has failed for no reason that the rules know."""
    owner = file.owner
    own_project = project_names(owner)
    text = (
        f"Take another release of {owner.name if owner else 'that file'}, or of what it requires."
    )
    dedupe_keys = _file_and_its_libraries(graph, failure.file)
    if owner:
        dedupe_keys += (owner,)
    return Fault(
        _KINDS_OF_NATIVE_FAILURES[failure.cause],
        (Advice(text, newer=own_project, older=own_project),),
        file,
        needed_library=None if file.name else "",
        group=(owner, failure.text),
        dedupe_keys=dedupe_keys,
    )


def _missing_module(result: ImportResult, failure: ImportFailure, file: NamedFile) -> Fault | None:
    """Return the fault for an import that has ended in a `ModuleNotFoundError`."""
    is_standard = knowledge.is_standard_module(failure.name) and failure.name[0] != "_"
    if failure.file and (result.is_imported_by_program or is_standard):
        top_package = failure.name.partition(".")[0]
        return Fault(
            "missing-module/of-wheel",
            (_fix_for_module(failure.name),),
            file,
            needed_library="",
            facts={"absent": failure.name},
            group=top_package,
            dedupe_keys=(file.owner, top_package),
        )
    if result.is_imported_by_program:
        return None  # `_modules_in_no_dependency` reports this one.
    return _python_error(result, file)


def _lacks_numpy(graph: Graph, path: str) -> bool:
    """Tell whether a module uses NumPy's C interface, and no wheel has NumPy."""
    return not graph.packages.modules.find("numpy") and bool(path and graph.strings.numpy(path))


def _python_error(result: ImportResult, file: NamedFile) -> Fault:
    """Return the fault for an exception in Python code.

    Such an error proves nothing, because the sandbox may have caused it, for example by leaving
    out an environment variable.
    """
    fix = Advice("Import it where the program runs, to see whether it fails there too.")
    return Fault(
        "live-failure/python",
        (fix,),
        file,
        needed_library="",
        group=file.owner,
        mitigations=Mitigation.NOT_USED.when(not result.is_imported_by_program),
        dedupe_keys=(file.owner,),
    )


def _file_and_its_libraries(graph: Graph, path: str) -> tuple[Hashable, ...]:
    """Return a file and all that it links. A fault about any of them explains why it has failed."""
    if not path:
        return ()
    linked = [member for scope in graph.scopes if scope.root == path for member in scope.members]
    return (path, *linked)


def _unmet_requirement(graph: Graph, failure: ImportFailure) -> Fault | None:
    """Blame a requirement that the lock does not meet, if a wheel that was running has one."""
    requirements = graph.requirements
    for wheel in failure.wheels:
        absent = requirements.not_installed(wheel)
        unmet = list(absent)
        if not absent:
            for locked in requirements.direct_dependencies(wheel):
                if requirement := requirements.unmet_by(locked, wheel):
                    unmet.append(requirement)
        if not unmet:
            continue
        pins = tuple(dict.fromkeys(map(format_requirement, unmet)))
        projects = tuple(canonicalize_name(requirement.name) for requirement in unmet)
        return Fault(
            "unmet-requirement/observed",
            (AddRequirements(pins) if absent else ChangePins(pins),),
            NamedFile("", wheel),
            facts={"unmet": " and ".join(pins)},
            group=projects,
            dedupe_keys=(*projects, *_file_and_its_libraries(graph, failure.file)),
        )
    return None


def _missing_library(graph: Graph, failure: ImportFailure, file: NamedFile) -> Fault | None:
    """Return the fault for a library that an import has asked for and has not got.

    Return None if the library is locked, since its absence then cannot be the real cause.
    """
    library = failure.name
    if library in graph.search.roots.libraries:
        return None
    link = Link((failure.file or os.devnull,), library, None, None, by_name=not failure.is_linked)
    cause, fixes = causes.explain_missing_library(graph, link, None)
    blamed = blame.blame_for_library(graph, link)
    if failure.is_in_wheel and file.owner and blamed is not Blame.PROMISE:
        cause = f"it is not in {file.owner}, which opens it by its path."
        fixes = (Restore((file.owner.pin,)),)
        blamed = Blame.NOBODY
    lost_projects = []
    if failure.wheels:
        lost_projects += [
            absent.name for absent in graph.requirements.not_installed(failure.wheels[0])
        ]
    if isinstance(fixes[0], LockChange):
        lost_projects += [Requirement(pin).name for pin in fixes[0].pins]
    return Fault(
        "missing-library/imported",
        fixes,
        file,
        needed_library=library,
        facts={"cause": cause},
        group=causes.group_for_library(library, fixes, blamed),
        blame=blamed,
        dedupe_keys=(library, *map(canonicalize_name, lost_projects)),
    )


def _fails_after_another_import(
    graph: Graph, module: str, result: ImportResult, failure: ImportFailure
) -> Fault:
    """Return the fault for a module that can be imported alone, but not after another one."""
    assert failure.conflict
    first, first_wheel, works_reversed, copies = failure.conflict
    both = project_names(result.wheel, first_wheel)
    if works_reversed:
        text = f"Import {module} before {first}."
    else:
        text = (
            f"Take releases of {' and '.join(both)} that work together, or import the two in"
            " separate processes."
        )
    facts = {
        "second": f"`{module}` ({result.wheel})" if result.wheel else f"`{module}`",
        "first": f"`{first}` ({first_wheel})" if first_wheel else f"`{first}`",
        "order": "" if works_reversed else " The other order fails too.",
        "copies": "",
    }
    library: str | None = ""
    if copies:
        library = soname(graph.search, copies[0])
        used, other = map(graph.catalog.named_file, copies)
        facts["copies"] = (
            f" The first loads {used} as {library}, so the second does not get {other}."
        )
    return Fault(
        "import-order/observed",
        (Advice(text, newer=both, older=both),),
        NamedFile("", result.wheel),
        needed_library=library,
        facts=facts,
        group=frozenset(both),
        mitigations=Mitigation.MAY_NOT_BE_IMPORTED.when(not result.is_imported_by_program),
    )


def _works_only_merged(
    graph: Graph, result: ImportResult, failure: ImportFailure, file: NamedFile
) -> Fault:
    """Return the fault for an import that works only if its wheels are in one folder."""
    requirements = graph.requirements
    related: list[Distribution] = []
    for wheel in failure.wheels:
        related += [wheel, *requirements.all_dependencies(wheel)]
    # The launcher is known to serve a framework and its libraries, so those need no merging.
    served: list[Distribution] = []
    for framework in graph.search.policy.frameworks:
        if locked := graph.catalog.find_distribution(framework.package):
            served += [locked, *requirements.all_dependencies(locked)]
    to_merge = [file.owner, *(wheel for wheel in related if wheel not in served)]
    projects = project_names(*dict.fromkeys(to_merge))
    # A wheel that is locked only because another one requires it may never be imported.
    may_not_be_imported = (
        not result.is_imported_by_program and result.wheel and requirements.dependents(result.wheel)
    )
    dedupe_keys = _file_and_its_libraries(graph, failure.file)
    if failure.name:
        dedupe_keys += (failure.name,)
    return Fault(
        "split-package/observed",
        (MergeWheels(projects),),
        NamedFile("", file.owner),
        group=projects[:1],
        mitigations=Mitigation.MAY_NOT_BE_IMPORTED.when(may_not_be_imported),
        dedupe_keys=(*dedupe_keys, *projects),
    )


def _loaded_host_copies(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each of the host's libraries that was loaded in place of a locked one."""
    if not graph.target.inspects_host_files:
        return
    search = graph.search
    mapped = graph.observed.mapped
    host_paths = {soname(search, path): path for path in mapped if not search.roots.is_locked(path)}
    fix = Advice("Check LD_PRELOAD, and anything that loads it before the launcher starts.")
    for scope in graph.scopes:
        for need in scope.dependencies:
            link = need.link
            locked = need.provider
            is_replaced = (
                link.name in host_paths and link.needed_by in mapped and locked not in mapped
            )
            if is_replaced and locked and search.roots.is_locked(locked):
                yield Fault(
                    "live-mismatch",
                    (fix,),
                    graph.catalog.named_file(link.needed_by),
                    needed_library=link.name,
                    facts={
                        "path": host_paths[link.name],
                        "locked": graph.catalog.named_file(locked),
                    },
                    group=link.name,
                    dedupe_keys=(link.name,),
                )
