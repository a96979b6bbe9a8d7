"""Finds Python packages that work only if their wheels are installed into one folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from torchld.graph.build import Graph
from torchld.graph.imports.modules import UNIMPORTED_NAMES, read_source
from torchld.rules.faults import Fault, Mitigation
from torchld.rules.fixes import Advice, MergeWheels, project_names
from torchld.runtime import disk
from torchld.runtime.formats.names import fold_case, is_library_name
from torchld.runtime.model import folders
from torchld.runtime.model.roots import Roots
from torchld.sources import pth
from torchld.sources.catalog import NamedFile
from torchld.sources.distributions import Distribution

# An `__init__.py` that matches this makes Python look in the package's other folders too.
_EXTENDS_PATH = re.compile(
    r"extend_path|declare_namespace|__path__ *(\+?=|\.(append|extend|insert))"
)
_MAX_DEPTH = 4  # How many levels of subpackages are searched.


def find_faults(graph: Graph) -> list[Fault]:
    """Return the faults of the wheels that each have a folder of their own.

    Wheels that were given as `.whl` files are not compared with each other, since it is not known
    how they will be installed.
    """
    install = graph.install
    roots = graph.search.roots
    if install.is_merged:
        return []
    lone_wheels = [wheel for wheel in graph.catalog if wheel.has_own_root]
    wheels_by_root = {
        os.path.dirname(wheel.location): wheel
        for wheel in lone_wheels
        if not wheel.location.startswith(install.unpacked)
    }
    found: list[Fault] = []
    for root in wheels_by_root:
        prefix = folders.wheel_data_folder(root)
        if not (prefix and folders.is_prefix(prefix)):
            found += _packages_behind_pth_files(graph, root, wheels_by_root)
    for wheel in lone_wheels:
        found += _packages_among_data(graph, wheel)

    # The fix for a `.pth` file already merges some wheels. A further fault is kept only if its own
    # fix merges a wheel that those fixes do not.
    merged_for_pth_files = _projects_to_merge(found)
    names = {
        name for root in wheels_by_root for name in roots.names_in(root) if name.isidentifier()
    }
    for package in sorted(names - UNIMPORTED_NAMES - {"__pycache__"}):
        parts = {
            path: wheels_by_root[os.path.dirname(path)]
            for path in roots.paths_in_all_roots(package)
            if os.path.dirname(path) in wheels_by_root
        }
        for fault in _hidden_modules(graph, package, parts):
            if _projects_to_merge([fault]) - merged_for_pth_files:
                found.append(fault)
        plugin_fault = _hidden_plugins(graph, package, parts)
        if plugin_fault and _projects_to_merge([plugin_fault]) - _projects_to_merge(found):
            found.append(plugin_fault)
    return found


def _projects_to_merge(faults: Iterable[Fault]) -> set[str]:
    """Return the projects that the fixes of these faults ask to install into one folder."""
    fixes = (fix for fault in faults for fix in fault.fixes)
    return {name for fix in fixes if isinstance(fix, MergeWheels) for name in fix.projects}


def _first_with_init(parts: Iterable[str], roots: Roots) -> str | None:
    """Return the first of a package's folders that has an `__init__.py`. Python takes that one."""
    return next((path for path in parts if "__init__.py" in roots.names_in(path)), None)


def _hidden_modules(graph: Graph, package: str, parts: dict[str, Distribution]) -> Iterator[Fault]:
    """Yield a fault if a package has modules in a folder where Python does not look.

    `parts` maps each folder of the package to its wheel. Python takes the first folder that has an
    `__init__.py`, and looks in no other. For a namespace package, the subpackages are checked.
    """
    if len(parts) < 2 or package.count(".") > _MAX_DEPTH:
        return
    roots = graph.search.roots
    first = _first_with_init(parts, roots)
    if first is None or _EXTENDS_PATH.search(read_source(os.path.join(first, "__init__.py"))):
        parts_by_child: dict[str, dict[str, Distribution]] = {}
        for path, wheel in parts.items():
            for child in filter(str.isidentifier, roots.names_in(path)):
                parts_by_child.setdefault(child, {})[os.path.join(path, child)] = wheel
        for child, child_parts in parts_by_child.items():
            yield from _hidden_modules(graph, f"{package}.{child}", child_parts)
        return
    hidden: dict[Distribution, str] = {}  # One hidden module of each wheel.
    for path, wheel in parts.items():
        if path != first and (module := next(_modules_only_in(graph, path, first), None)):
            hidden[wheel] = module
    if not hidden:
        return
    base = parts[first]
    owner, module = next(iter(hidden.items()))
    is_needed = any(_is_locked_to_extend(graph, wheel, base, package) for wheel in hidden)
    yield Fault(
        "split-package",
        (MergeWheels(project_names(base, *hidden)),),
        NamedFile("", owner),
        facts={"package": package, "first": base, "module": f"{package}.{module}"},
        mitigations=Mitigation.MAY_NOT_BE_IMPORTED.when(not is_needed),
    )


def _is_locked_to_extend(
    graph: Graph, wheel: Distribution, base: Distribution, package: str
) -> bool:
    """Tell whether a wheel was locked only for the modules that it adds to a package of `base`."""
    is_direct_dependency = not graph.requirements.dependents(wheel)
    modules = graph.packages.modules
    has_nothing_else = not any(map(modules.find, modules.top_names(wheel) - {package}))
    return is_direct_dependency and has_nothing_else and graph.requirements.requires(wheel, base)


def _hidden_plugins(graph: Graph, package: str, parts: dict[str, Distribution]) -> Fault | None:
    """Return a fault if another wheel adds a library to a package, and nothing links that library.

    Such a library is a plugin. The package opens it by a path that it builds from its own folder,
    and so does not find it in the other wheel's folder.
    """
    roots = graph.search.roots
    first = _first_with_init(parts, roots)
    if len(parts) < 2 or first is None or not _has_modules(graph, first):
        return None
    linked = {needed for header in graph.files.headers.values() for needed in header.needed}
    for folder, wheel in parts.items():
        if folder == first:
            continue
        plugins = [
            path
            for path in roots.listing(folder).files
            if is_library_name(path)
            and fold_case(os.path.basename(path)) not in linked
            and not graph.binding.is_extension(path)
        ]
        if plugins:
            plugin = roots.relative(plugins[-1])
            facts = {"package": package, "first": parts[first], "plugin": plugin}
            fix = MergeWheels(project_names(*parts.values()))
            return Fault("split-package/plugins", (fix,), NamedFile("", wheel), facts=facts)
    return None


def _has_modules(graph: Graph, folder: str) -> bool:
    """Tell whether a folder has modules of its own, counting extension modules with no ABI tag."""
    names = graph.search.roots.names_in(folder)
    paths = (os.path.join(folder, name) for name in names)
    return folders.has_modules(names) or any(map(graph.binding.is_extension, paths))


def _modules_only_in(graph: Graph, folder: str, other: str, depth: int = 0) -> Iterator[str]:
    """Yield the dotted names of the modules below `folder` that are not below `other` too.

    A Python file that has only comments does not count.
    """
    if depth > _MAX_DEPTH:
        return
    roots = graph.search.roots
    for name in roots.names_in(folder):
        path = os.path.join(folder, name)
        if name.isidentifier() and name not in ("__pycache__", "include", *UNIMPORTED_NAMES):
            for module in _modules_only_in(graph, path, os.path.join(other, name), depth + 1):
                yield f"{name}.{module}".removesuffix(".__init__")
        elif name not in roots.names_in(other):
            has_code = name.endswith(".py") and re.search(r"(?m)^[^#\s]", read_source(path))
            if has_code or graph.binding.is_extension(path):
                yield name.partition(".")[0]


def _packages_among_data(graph: Graph, wheel: Distribution) -> Iterator[Fault]:
    """Yield a fault if a wheel's data has a `site-packages` folder with packages in it.

    Only in a venv does such a folder end up on the import path.
    """
    roots = graph.search.roots
    root = os.path.dirname(wheel.location)
    for base in (root, folders.wheel_data_folder(root)):
        if not base:
            continue
        for python in roots.names_in(os.path.join(base, "lib")):
            if not python.startswith("python3"):
                continue
            relative = f"lib/{python}/site-packages"
            packages = _unreachable_packages(graph, [os.path.join(base, relative)])
            if not packages:
                continue
            fix = f"Install {wheel.name} into a venv, or add that folder to the import path."
            # If no other wheel requires this one, it was locked because the program imports it.
            is_indirect_dependency = graph.requirements.dependents(wheel)
            yield Fault(
                "split-package/data",
                (Advice(fix),),
                NamedFile("", wheel),
                facts={"package": ", ".join(packages[:3]), "folder": relative},
                mitigations=Mitigation.MAY_NOT_BE_IMPORTED.when(is_indirect_dependency),
            )


def _unreachable_packages(graph: Graph, parts: Sequence[str]) -> list[str]:
    """Return the public packages and modules in these folders that no import root has."""
    modules = graph.packages.modules
    names: set[str] = set()
    for folder in parts:
        names.update(modules.modules_in(folder))
        names.update(filter(str.isidentifier, graph.search.roots.names_in(folder)))
    return [name for name in sorted(names) if name[0] != "_" and not modules.find(name)]


def _packages_behind_pth_files(
    graph: Graph, root: str, wheels_by_root: dict[str, Distribution]
) -> Iterator[Fault]:
    """Yield a fault for each folder of packages that only a `.pth` or `.start` file adds.

    Python reads such files only in its own `site-packages`, and not in a wheel's own folder.
    """
    roots = graph.search.roots
    owner = wheels_by_root[root]

    def wheels_in(import_roots: Iterable[str]) -> list[Distribution]:
        return [wheels_by_root[path] for path in import_roots if path in wheels_by_root]

    for relative, pth_file in pth.find_inner_folders(root, roots).items():
        parts = list(filter(disk.isdir, roots.paths_in_all_roots(relative)))
        packages = _unreachable_packages(graph, parts)
        if not packages or any(path in roots.folders for path in parts):
            continue
        # Each part's path is an import root, a separator, and `relative`.
        contributors = wheels_in(path[: -len(relative) - 1] for path in parts)
        # If no other wheel requires one of them, it was locked because the program imports it.
        is_needed = any(not graph.requirements.dependents(wheel) for wheel in contributors)
        # Their libraries may be in further wheels, below the same top folder.
        top_folder = relative.partition("/")[0]
        neighbours = wheels_in(map(os.path.dirname, roots.paths_in_all_roots(top_folder)))
        projects = tuple(dict.fromkeys(project_names(owner, *contributors, *neighbours)))
        yield Fault(
            "split-package/pth",
            (MergeWheels(projects, then_add=relative),),
            NamedFile("", owner),
            facts={"package": ", ".join(packages[:3]), "pth": pth_file},
            mitigations=Mitigation.MAY_NOT_BE_IMPORTED.when(not is_needed),
        )
