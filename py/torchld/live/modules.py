"""Decides which modules the check imports, and in which order."""

from __future__ import annotations

import os
from collections.abc import Iterator

from torchld.graph.build import Graph
from torchld.runtime.formats.names import is_library_name
from torchld.sources.distributions import Distribution

_INSTALLERS = ("pip", "setuptools", "wheel")


def choose_modules(graph: Graph) -> dict[str, Distribution | None]:
    """Return the modules to import, in order, each with its wheel.

    The program's own imports come first, then the frameworks, and then the other native wheels.
    Installers come last, because they put their own copies of other projects on `sys.path`. That
    would let a later wheel import a project, such as packaging, that is not locked.
    """
    program = graph.program
    chosen = {imported.module: program.find_wheel(imported.module) for imported in program.imports}
    modules = graph.packages.modules
    frameworks = [framework.package for framework in graph.search.policy.frameworks]

    def sort_key(wheel: Distribution) -> tuple[bool, bool, str]:
        return wheel.name not in frameworks, wheel.name in _INSTALLERS, wheel.name

    for wheel in sorted(_find_native_wheels(graph), key=sort_key):
        for name in modules.modules_to_import(wheel) or modules.modules_behind_pth_files(wheel):
            module = modules.find(name)
            file = str(module.file if module else None)
            if not (_is_plain_library(graph, file, name) or graph.catalog.is_user_code(file)):
                chosen.setdefault(name, wheel)
    return chosen


def _is_plain_library(graph: Graph, file: str, module: str) -> bool:
    """Tell whether a file is a shared library that has no function to initialise this module."""
    if not is_library_name(os.path.basename(file)):
        return False
    name = module.rpartition(".")[2]
    entry_points = (f"PyInit_{name}", f"PyModExport_{name}")
    return not any(graph.binding.defines(file, symbol) for symbol in entry_points)


def _find_native_wheels(graph: Graph) -> Iterator[Distribution]:
    """Yield the wheels that load native code, other than the user's own projects."""
    # In a conda prefix, a native file belongs to a conda package, and not to its wheel. So the
    # wheel is recognised by the top-level name under which the file lies.
    native_top_names = set()
    if graph.catalog.has_conda:
        for path in graph.files.paths:
            native_top_names.add(
                graph.catalog.display_name(path).partition("/")[0].partition(".")[0]
            )
    for wheel in graph.catalog:
        if wheel.is_from_a_folder:
            continue
        has_conda_files = bool(
            native_top_names and native_top_names & graph.packages.modules.top_names(wheel)
        )
        # A manylinux wheel was built with native code, even if all its native files are gone.
        if has_conda_files or wheel.promised_glibc or graph.packages.loads_native_code(wheel):
            yield wheel
