"""Lists all that the wheels ask of a host. Every list is sorted, so that two can be compared."""

from __future__ import annotations

from collections.abc import Sequence

from torchld import platforms
from torchld.checker.analysis import Analysis
from torchld.checker.gpu_builds import GpuBuild
from torchld.checker.rules.gpus import judged_by_release
from torchld.checker.rules.toolkit import ToolkitRules
from torchld.checker.scopes import Scope
from torchld.checker.severities import Role
from torchld.nvidia import drivers, gpus
from torchld.targets.target import Target


def of(analysis: Analysis) -> dict[str, object]:
    """`docs/report.schema.json` describes it."""
    scopes = _scopes_that_matter(analysis)
    libraries = {name for scope in scopes for name in _libraries(scope, analysis)}
    toolkit = ToolkitRules(analysis.search.roots, analysis.catalog, analysis.target)
    return {
        "libraries": sorted(libraries),
        **analysis.system.minimum_host(scopes),
        **_of_gpus(analysis.gpu_builds, analysis.target, toolkit.driver()),
    }


def _scopes_that_matter(analysis: Analysis) -> list[Scope]:
    """A package's Python is read only for a file that would add to the needs of the others."""
    scopes = [scope for scope in analysis.scopes if scope.severity != "note"]
    libraries = {name for scope in scopes for name in _libraries(scope, analysis)}
    versions = analysis.system.minimum_host(scopes)
    for scope in (each for each in analysis.scopes if each.severity == "note"):
        adds = not libraries.issuperset(need.link.name for need in scope.needs if not need.provider)
        adds = adds or any(
            platforms.numbers(version) > platforms.numbers(versions.get(part, ""))
            for part, version in analysis.system.minimum_host([scope]).items()
        )
        if adds and analysis.roles.own(scope.root).role <= Role.USED:
            scopes.append(scope)
    return scopes


def _libraries(scope: Scope, analysis: Analysis) -> list[str]:
    return [
        link.name
        for link, provider, _, is_missing in scope.needs
        if not (link.locked_path or link.by_name or link.needer in scope.host_files)
        if not is_missing or analysis.roles.of([link.needer]).role <= Role.USED
    ]


def _of_gpus(builds: Sequence[GpuBuild], target: Target, for_toolkit: int) -> dict[str, object]:
    cuda = max((each.cuda or 0 for each in judged_by_release(builds)), default=0)
    driver = max(drivers.for_cuda(cuda, target.system.name), for_toolkit)
    needs: dict[str, object] = {"driver": str(driver)} if driver else {}
    if not any(each.files for each in builds):
        return needs
    covered = {}
    for number, row in gpus.architectures().items():
        is_possible = not row.arm_only or target.machine == platforms.MACHINES["aarch64"]
        runs = all(build.driver_on(number) is not None for build in builds)
        if is_possible and cuda <= (row.last_cuda or cuda) and runs:
            covered[f"sm_{number}"] = max(build.driver_for_all_on(number) for build in builds)
    newer = {gpu: str(need) for gpu, need in covered.items() if need > driver}
    return {**needs, "gpus": list(covered), **({"driver_by_gpu": newer} if newer else {})}
