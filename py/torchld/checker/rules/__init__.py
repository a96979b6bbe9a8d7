"""Turns scopes into faults, each with its fix. Each module has one family of codes."""

from __future__ import annotations

from torchld.checker.analysis import Analysis
from torchld.checker.faults import Fault
from torchld.checker.framework_builds import FrameworkBuilds
from torchld.checker.rules import builds, damage, host, libraries, locks, symbols
from torchld.checker.rules.causes import Causes


def faults(analysis: Analysis) -> list[Fault]:
    scopes, search, target, system = (
        analysis.scopes,
        analysis.search,
        analysis.target,
        analysis.system,
    )
    catalog, files, requirements = analysis.catalog, analysis.files, analysis.requirements
    frameworks = FrameworkBuilds(catalog, files, requirements)
    causes = Causes(search, catalog, files, requirements, frameworks, target, system)
    found = [
        *libraries.missing(scopes, search, catalog, target, causes),
        *symbols.Gaps(search, catalog, requirements, frameworks, system).faults(scopes),
        *damage.libraries(scopes, search, catalog, analysis.severities, system),
        *builds.for_another_machine(catalog, files, target, analysis.severities),
        *builds.for_another_system(search, catalog, files, target, requirements, analysis.install),
        *builds.for_another_python(scopes, catalog, files, target),
        *system.faults(scopes),
    ]
    # These would often be the same cause again, so each is told what has been found.
    found += libraries.pruned(scopes, search, catalog, found)
    found += locks.rivals(scopes, search, catalog, files, system, found)
    found += host.shadowing(scopes, search, catalog, target, found)
    found += locks.unmet_requirements(catalog, files, requirements, found)
    return [
        *found,
        *damage.metadata(catalog),
        *damage.folders(search, catalog, analysis.install),
        *libraries.no_variant_loads(scopes, search, catalog),
        *(() if target.is_this_host else libraries.repaired(scopes, catalog, system)),
    ]
