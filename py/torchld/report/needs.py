"""Lists all that the wheels ask of a host. Every list is sorted, so that two can be compared."""

from __future__ import annotations

from torchld.formats import platforms
from torchld.graph.build import Graph
from torchld.graph.gpu_builds import judged_by_release
from torchld.graph.roles import Role
from torchld.graph.scopes import Scope
from torchld.nvidia import drivers, gpus
from torchld.rules import blame, losses, toolkit
from torchld.rules.drivers import new_functions


def of(graph: Graph) -> dict[str, object]:
    """`docs/report.schema.json` describes it."""
    scopes = _scopes_that_matter(graph)
    libraries = {name for scope in scopes for name in _libraries(scope, graph)}
    libraries = {name for name in libraries if not blame.is_vendored(name)}
    return {
        "libraries": sorted(libraries - graph.catalog.excluded_libraries),
        **graph.binding.minimum_host(scopes),
        **_of_gpus(graph),
    }


def _scopes_that_matter(graph: Graph) -> list[Scope]:
    """A package's Python is read only for a file that would add to the needs of the others."""
    scopes = [scope for scope in graph.scopes if scope.role <= Role.USED]
    libraries = {name for scope in scopes for name in _libraries(scope, graph)}
    versions = graph.binding.minimum_host(scopes)
    for scope in (each for each in graph.scopes if each.role > Role.USED):
        adds = not libraries.issuperset(need.link.name for need in scope.needs if not need.provider)
        adds = adds or any(
            platforms.numbers(version) > platforms.numbers(versions.get(part, ""))
            for part, version in graph.binding.minimum_host([scope]).items()
        )
        if adds and graph.usages.own(scope.root).role <= Role.USED:
            scopes.append(scope)
    return scopes


def _libraries(scope: Scope, graph: Graph) -> list[str]:
    return [
        link.name
        for link, provider, _, is_missing in scope.needs
        if not (link.locked_path or link.by_name or link.needer in scope.host_files)
        if not is_missing or graph.usages.of([link.needer]).role <= Role.USED
        if not (is_missing and losses.behind(graph, link)[1])
    ]


def _driver(graph: Graph, cuda: int) -> int:
    """The oldest that will do on any GPU. Python is read only for a file that would raise it."""
    driver = max(drivers.for_cuda(cuda, graph.target.system.name), toolkit.driver(graph))
    if any(x.files and all(file.needs_zstd(None) for file in x.files) for x in graph.gpu_builds):
        driver = max(driver, drivers.for_zstd())
    for path, functions in new_functions(graph):
        needs = max(functions.values())
        if needs > driver and graph.usages.of([path]).role <= Role.IMPORTED:
            driver = needs
    return driver


def _of_gpus(graph: Graph) -> dict[str, object]:
    builds, target = graph.gpu_builds, graph.target
    cuda = max((each.cuda or 0 for each in judged_by_release(builds)), default=0)
    driver = _driver(graph, cuda)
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
