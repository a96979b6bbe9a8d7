"""Finds the modules of other projects that the program's own code imports.

Only an import at the top level of a file counts, outside any `try`, `if` or function. The search
starts at the program's main files, and follows their imports through the user's own modules.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torchld.graph import knowledge
from torchld.graph.imports import parsing
from torchld.graph.imports.modules import UNIMPORTED_NAMES, Module, Modules, name_of, source
from torchld.graph.observed import Start
from torchld.runtime import disk
from torchld.runtime.model import folders
from torchld.runtime.model.roots import Roots
from torchld.sources.catalog import Catalog
from torchld.sources.distributions import Distribution
from torchld.sources.install import Install, descend

# After a statement with one of these, a file's imports may find other modules or never be run.
_CHANGES_LATER_IMPORTS = re.compile(
    r"sys\.(path|modules)|addsitedir|importorskip|allow_module_level"
)
_NEVER_IMPORTED = ("__future__", "__main__", "antigravity", "this")
_OF_TOOLS = re.compile(r"test_\w*|\w*_test|noxfile|fabfile|tasks|hatch_build")
_SCRIPT = re.compile(r"(?m)^[^=\[\n]+= *([\w.]+)")


class ProgramImport(NamedTuple):
    module: str
    file: str  # The file that imports it. Empty if the settings or `--import` name it.
    is_always_run: bool  # False if no main leads to that file, so the program may never run it.
    follows_path_change: bool = False  # That file has changed `sys.path` before.


class ProgramImports:
    def __init__(
        self,
        install: Install,
        declared: Sequence[str],
        roots: Roots,
        catalog: Catalog,
        modules: Modules,
    ) -> None:
        self._mains, self._source_roots = install.mains, install.source_roots
        self._declared = declared
        self._roots, self._catalog, self._modules = roots, catalog, modules
        self._found: dict[str, ProgramImport] = {}
        self._read: set[str] = set()
        self._own_names: set[str] = set()

    def with_start(self, start: Start, *, alone: bool = False) -> ProgramImports:
        """Return the imports with those of the main that a start has run, or with those `alone`."""
        own = tuple(each for each in start.import_path if "/lib/python3" not in each)
        install = Install(mains=(start.script,) if start.script else (), source_roots=own)
        declared = [*start.modules]
        if not alone:
            install += Install(mains=self._mains, source_roots=self._source_roots)
            declared += self._declared
        return ProgramImports(install, declared, self._roots, self._catalog, self._modules)

    @cached_property
    def imports(self) -> list[ProgramImport]:
        """Those of the standard library too, since their order can matter. They are in order."""
        starts = list(self._starts())
        for module in (module for module, is_always_run in starts if is_always_run):
            self._follow(module, is_always_run=True)
        for name in self._declared:
            if own := self._own_module(name):
                self._follow(own, is_always_run=True)
            elif not (name in self._found and self._found[name].is_always_run):
                self._found[name] = ProgramImport(name, "", True)
        for module, _ in starts:
            self._follow(module, is_always_run=False)
        return list(self._found.values())

    @cached_property
    def _with_scripts(self) -> Modules:
        """Finds modules as a script does, which also sees those in its own folder."""
        scripts = (each for each in self._mains if os.path.isabs(each) and disk.isfile(each))
        homes = [
            *self._source_roots,
            *(os.path.dirname(x) for each in scripts for x in (each, disk.realpath(each))),
        ]
        if set(homes) <= set(self._roots.folders):
            return self._modules
        return Modules(Roots([*self._roots.folders, *homes]), self._catalog)

    def wheel_of(self, name: str) -> Distribution | None:
        while name and not ((module := self._modules.find(name)) and module.file):
            name = name.rpartition(".")[0]
        return self._catalog.owner(str(module.file)) if name and module else None

    def is_own(self, name: str) -> bool:
        """Tell whether a module is part of the user's own code."""
        return self._own_module(name) is not None

    def is_absent(self, name: str) -> bool:
        """Tell whether neither a dependency nor Python has a module, as far as the files show."""
        top = name.partition(".")[0]
        if knowledge.is_standard_module(top):
            return False
        # A package can make up submodules as it runs, but a namespace package cannot.
        while name and not self._modules.find(name):
            name = name.rpartition(".")[0]
            if (above := name and self._modules.find(name)) and above.file is None:
                return True
        return not name

    def _starts(self) -> Iterator[tuple[Module, bool]]:
        """Yield each file to start from, and whether the program is sure to run it."""
        for main in self._mains:
            if not os.path.isabs(main):
                parts = (main, f"{main}.__main__")
                modules = filter(None, (self._own_module(name) for name in parts))
                yield from ((each, True) for each in modules)
                if not self.is_own(main):
                    self._found[main] = ProgramImport(main, "", False)
            elif disk.isdir(main):
                yield from self._files_below(main)
            else:
                yield self._as_module(main), True
        for project in (each for each in self._catalog if each.is_from_a_folder):
            names = {project.name.replace("-", "_"), *self._modules.top_level(project)}
            scripts = _SCRIPT.findall(disk.text_or_nothing(project.location, "entry_points.txt"))
            for name in (*sorted(names), *scripts):
                if module := self._own_module(name):
                    yield module, name in names

    def _files_below(self, top: str) -> Iterator[tuple[Module, bool]]:
        """Yield the modules in a folder of the user's. The outermost count as its mains."""
        for folder, files, is_wheels in descend(Path(top)):
            disk.noted(folder)
            for file in (each for each in files if each.endswith(".py") and not is_wheels):
                path = os.path.join(folder, file)
                parts = name_of(os.path.relpath(path, top).replace(os.sep, "/")).split(".")
                self._own_names.update(_outermost_names(top, parts))
                if UNIMPORTED_NAMES.isdisjoint(parts) and not _OF_TOOLS.fullmatch(parts[-1]):
                    yield self._as_module(path), parts[1:] in ([], ["__main__"])

    def _as_module(self, path: str) -> Module:
        place = self._roots.enclosing(path)
        is_package = os.path.basename(path) == "__init__.py"
        name = name_of(place.relative) if place else "__main__"
        return Module(name, path, (os.path.dirname(path),) if is_package else ())

    def _follow(self, start: Module, *, is_always_run: bool) -> None:
        """Read a module, and at each import of the user's own code go on there first."""
        stack = [self._imports_in(start)]
        while stack:
            name, file, is_predictable = next(stack[-1], ("", "", True))
            if not name:
                stack.pop()
            elif own := self._own_module(name):
                stack.append(self._imports_in(own))
            elif self._is_third_party(name):
                found = ProgramImport(name, file, is_always_run, not is_predictable)
                self._found.setdefault(name, found)

    def _is_third_party(self, name: str) -> bool:
        top = name.partition(".")[0]
        if top in _NEVER_IMPORTED:
            return False
        if self.wheel_of(name) or (knowledge.is_standard_module(top) and top[0] != "_"):
            return True
        return not (top in self._own_names or self.is_own(top))

    def _imports_in(self, module: Module) -> Iterator[tuple[str, str, bool]]:
        """Yield each name that a module imports, with the packages above it first.

        With each comes the module's file, and whether the import path is still as it was.
        """
        file = module.file or ""
        if not (file.endswith(".py") or file in self._mains) or file in self._read:
            return
        self._read.add(file)
        is_predictable = True
        for statement in parsing.statements(source(file)):
            if not isinstance(statement, (ast.Import, ast.ImportFrom)):
                is_definition = isinstance(statement, (ast.FunctionDef, ast.ClassDef))
                if not is_definition and _CHANGES_LATER_IMPORTS.search(ast.unparse(statement)):
                    is_predictable = False
                continue
            for name in self._names_in(statement, module):
                parts = name.split(".")
                above = (".".join(parts[:end]) for end in range(1, len(parts)))
                yield from ((each, file, is_predictable) for each in above if self.is_own(each))
                if is_predictable or not self.is_absent(name):
                    yield name, file, is_predictable

    def _names_in(self, statement: ast.Import | ast.ImportFrom, module: Module) -> Iterator[str]:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
            return
        base = statement.module or ""
        if statement.level:
            parts = module.package.split(".")
            above = ".".join(parts[: len(parts) - statement.level + 1])
            if not (above and self.is_own(above)):
                return
            base = f"{above}.{base}".rstrip(".")
        yield base
        package = self._with_scripts.find(base)
        for name in (f"{base}.{alias.name}" for alias in statement.names if alias.name != "*"):
            if self._with_scripts.find(name) or (package and package.file is None):
                yield name

    def _own_module(self, name: str) -> Module | None:
        """Return a module if it is the user's."""
        module = self._with_scripts.find(name)
        if module is None or (
            knowledge.is_standard_module(name.partition(".")[0]) and name[0] != "_"
        ):
            return None
        if any(map(self._catalog.is_users, [module.file] if module.file else module.folders)):
            return module
        if module.file and (owner := self._catalog.owner(module.file)):
            return module if owner.is_from_a_folder else None
        places = map(self._roots.enclosing, [module.file] if module.file else module.folders)
        is_installed = any(place and folders.has_distributions(place.root) for place in places)
        return None if is_installed else module


def _outermost_names(top: str, parts: Sequence[str]) -> Iterator[str]:
    """Yield the names in a module's path that could be imported if their folder were a root."""
    for number, name in enumerate(parts):
        yield name
        if disk.isfile(os.path.join(top, *parts[: number + 1], "__init__.py")):
            return
