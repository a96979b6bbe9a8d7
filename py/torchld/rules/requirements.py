"""Finds requirements of the wheels that the lock does not meet (`unmet-requirement`)."""

from __future__ import annotations

from collections.abc import Iterator

from packaging.requirements import Requirement

from torchld.graph import knowledge
from torchld.graph.build import Graph
from torchld.graph.requirements import format_requirement, required_projects
from torchld.graph.roles import Role
from torchld.rules import blame
from torchld.rules.faults import Blame, Fault, Mitigation
from torchld.rules.fixes import AddRequirements, MeetRequirements, Waive
from torchld.sources.catalog import NamedFile
from torchld.sources.distributions import Distribution


def find_faults(graph: Graph) -> Iterator[Fault]:
    """Yield the faults for requirements that are absent, or are locked at the wrong release.

    A wheel that loads native code needs all its requirements, whether it imports them or not. So
    does a metapackage that such a wheel requires. For any other wheel, an absent requirement is a
    fault only if the wheel's Python shows that an import fails.
    """
    incomplete = [wheel for wheel in graph.catalog if graph.requirements.not_installed(wheel)]
    lost_by_wheel = {
        wheel: blame.lost_requirements(graph, wheel)
        for wheel in incomplete
        if _needs_all_requirements(graph, wheel)
    }
    for wheel in incomplete:
        if not lost_by_wheel.get(wheel):
            yield from _failing_import(graph, wheel)
    for wheel, lost in lost_by_wheel.items():
        for requirement in lost:
            yield _lost_requirement(graph, wheel, requirement)
    for wheel, lost in lost_by_wheel.items():
        for requirement in graph.requirements.not_installed(wheel):
            if requirement not in lost:  # The user has left it out on purpose.
                yield _unmet_requirement(wheel, requirement, "absent", is_declared=True)
    for wheel in graph.catalog:
        if graph.files.owned_by(wheel):
            for requirement, installed in graph.requirements.mismatched(wheel):
                yield _unmet_requirement(wheel, requirement, f"you have {installed.version}")


def _needs_all_requirements(graph: Graph, wheel: Distribution) -> bool:
    """Tell whether a wheel loads native code, or is a metapackage that such a wheel requires.

    A metapackage has no modules. It only stands for its own requirements.
    """
    if graph.packages.loads_native_code(wheel):
        return True
    if any(graph.packages.modules.walk(wheel, outermost=True)):
        return False
    return any(
        wheel in graph.requirements.direct_dependencies(dependent)
        and graph.packages.loads_native_code(dependent)
        for dependent in graph.requirements.dependents(wheel)
    )


def _lost_requirement(graph: Graph, wheel: Distribution, requirement: Requirement) -> Fault:
    """Return the fault for a requirement that the lock has lost."""
    pin = format_requirement(requirement)
    projects = required_projects([requirement])
    about_libraries = ""
    if libraries := _missing_libraries_from(graph, wheel, requirement):
        others = f" and {len(libraries) - 1} more" if len(libraries) > 1 else ""
        about_libraries = f" Its files link {libraries[0]}{others}, which no locked wheel has."
    waive = Waive("unmet-requirement", wheel.name, "your program works without it")
    return Fault(
        "unmet-requirement/lost",
        (AddRequirements((pin,)), waive),
        NamedFile("", wheel),
        facts={"unmet": pin, "more": about_libraries},
        group=projects,
        blame=Blame.PROMISE,
        dedupe_keys=projects,
    )


def _missing_libraries_from(graph: Graph, wheel: Distribution, lost: Requirement) -> list[str]:
    """Return the missing libraries that a wheel links, and that its lost requirement may have."""
    libraries = set()
    for need in (need for scope in graph.scopes for need in scope.dependencies):
        if not need.is_missing or need.role > Role.USED:
            continue
        if graph.catalog.find_owner(need.link.needed_by) == wheel:
            _, candidates = blame.find_lost_requirements_for_library(graph, need.link)
            if lost in candidates:
                libraries.add(need.link.name)
    return sorted(libraries)


def _unmet_requirement(
    wheel: Distribution, requirement: Requirement, state: str, *, is_declared: bool = False
) -> Fault:
    """Return the fault for a requirement that is not met, but is not known to break anything."""
    pin = format_requirement(requirement)
    projects = required_projects([requirement])
    return Fault(
        "unmet-requirement",
        (MeetRequirements((pin,)),),
        NamedFile("", wheel),
        facts={"unmet": f"{pin} ({state})"},
        group=projects,
        mitigations=Mitigation.DECLARED.when(is_declared),
        dedupe_keys=projects,
    )


def _failing_import(graph: Graph, wheel: Distribution) -> Iterator[Fault]:
    """Yield a fault for the first module that a wheel imports and that is not there.

    A project need not be named like its module, so the fault names all the absent requirements.
    """
    for module, importer in graph.packages.absent_modules(wheel):
        if knowledge.is_standard_module(module.partition(".")[0]):
            continue
        absent = graph.requirements.not_installed(wheel)
        pins = tuple(dict.fromkeys(map(format_requirement, absent)))
        projects = required_projects(absent)
        yield Fault(
            "unmet-requirement/import",
            (AddRequirements(pins),),
            NamedFile(graph.catalog.display_name(str(importer.file)), wheel),
            needed_library="",
            facts={"module": module, "unmet": " and ".join(pins)},
            group=projects,
            dedupe_keys=projects,
        )
        return
