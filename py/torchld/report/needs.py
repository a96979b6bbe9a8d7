"""Lists all that the wheels need from a host: libraries, their versions, a driver and GPUs.

Every list is sorted, so that `torchld diff` can compare two of them.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchld.formats import platforms
from torchld.graph.build import Graph
from torchld.graph.gpu_builds import builds_showing_cuda_release
from torchld.graph.roles import Role
from torchld.graph.scopes import Dependency, Scope
from torchld.nvidia import drivers, gpus
from torchld.rules import blame
from torchld.rules.drivers import files_with_new_driver_functions
from torchld.rules.toolkit import oldest_driver_for_toolkit


def collect_needs(graph: Graph) -> dict[str, object]:
    """Return the value of the key `needs` in `docs/report.schema.json`."""
    scopes = _used_scopes(graph)
    libraries = {name for scope in scopes for name in _host_libraries(graph, scope)}
    libraries = {name for name in libraries if not blame.is_vendored(name)}
    return {
        "libraries": sorted(libraries - graph.catalog.excluded_libraries),
        **graph.binding.minimum_host(scopes),
        **_gpu_needs(graph),
    }


def _used_scopes(graph: Graph) -> list[Scope]:
    """Return the scopes of the files that the program may load.

    A scope's role comes from headers and the policy alone. If those do not show that a file is
    used, its package's Python still may. Reading that Python is slow, so it is done only for a file
    that would add a library or raise a minimum version.
    """
    used = [scope for scope in graph.scopes if scope.role <= Role.USED]
    libraries = {name for scope in used for name in _host_libraries(graph, scope)}
    versions = graph.binding.minimum_host(used)

    def adds_a_need(scope: Scope) -> bool:
        if any(need.link.name not in libraries for need in _needs_from_host(scope)):
            return True
        return any(
            platforms.version_numbers(version) > platforms.version_numbers(versions.get(part, ""))
            for part, version in graph.binding.minimum_host([scope]).items()
        )

    for scope in graph.scopes:
        if scope.role <= Role.USED or not adds_a_need(scope):
            continue
        if graph.usages.direct_usage(scope.root).role <= Role.USED:
            used.append(scope)
    return used


def _needs_from_host(scope: Scope) -> Iterator[Dependency]:
    """Yield each library that a locked file links and no wheel has, even if the host has it."""
    for need in scope.dependencies:
        link = need.link
        if not (link.locked_path or link.by_name or link.needed_by in scope.host_files):
            yield need


def _host_libraries(graph: Graph, scope: Scope) -> list[str]:
    """Return the libraries that the locked files of a scope link, and leave to the host."""
    libraries = []
    for need in _needs_from_host(scope):
        link = need.link
        if need.is_missing:
            if graph.usages.most_important_usage([link.needed_by]).role > Role.USED:
                continue
            _, lost = blame.find_lost_requirements_for_library(graph, link)
            if lost:
                continue  # It should come from a wheel, and not from the host.
        libraries.append(link.name)
    return libraries


def _oldest_driver(graph: Graph, cuda: int) -> int:
    """Return the oldest driver that the wheels work with, leaving aside what single GPUs need.

    `cuda` is the newest release of CUDA that any of them was built with, or 0 if none shows one.
    """
    driver = max(
        drivers.oldest_for_cuda(cuda, graph.target.system.name), oldest_driver_for_toolkit(graph)
    )
    for build in graph.gpu_builds:
        if build.files and all(file.needs_zstd(None) for file in build.files):
            driver = max(driver, drivers.oldest_for_zstd())
    for path, functions in files_with_new_driver_functions(graph):
        needed = max(functions.values())
        # Reading a package's Python is slow, so the cheap condition comes first.
        if needed > driver and graph.usages.most_important_usage([path]).role <= Role.IMPORTED:
            driver = needed
    return driver


def _gpu_needs(graph: Graph) -> dict[str, object]:
    """Return those of the keys `driver`, `gpus` and `driver_by_gpu` that apply."""
    builds = graph.gpu_builds
    cuda = max((build.cuda or 0 for build in builds_showing_cuda_release(builds)), default=0)
    driver = _oldest_driver(graph, cuda)
    needs: dict[str, object] = {}
    if driver:
        needs["driver"] = str(driver)
    if not any(build.files for build in builds):
        return needs
    is_arm = graph.target.machine == platforms.MACHINES["aarch64"]
    drivers_by_gpu = {}
    for number, architecture in gpus.architectures().items():
        if architecture.arm_only and not is_arm:
            continue
        if architecture.last_cuda and cuda > architecture.last_cuda:
            continue
        if all(build.oldest_driver_for(number) is not None for build in builds):
            needed = max(build.oldest_driver_for_all_ptx(number) for build in builds)
            drivers_by_gpu[f"sm_{number}"] = needed
    needs["gpus"] = list(drivers_by_gpu)
    newer_drivers = {gpu: str(needed) for gpu, needed in drivers_by_gpu.items() if needed > driver}
    if newer_drivers:
        needs["driver_by_gpu"] = newer_drivers
    return needs
