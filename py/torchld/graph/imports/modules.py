"""Finds and reads the Python modules of an install, as the import system would."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from torchld.graph.imports import parsing
from torchld.runtime import disk
from torchld.runtime.formats.names import is_extension_name
from torchld.runtime.model.roots import Roots
from torchld.sources.catalog import Catalog
from torchld.sources.distributions import Distribution

# Some wheels install these by mistake, and nobody imports them.
UNIMPORTED_NAMES = frozenset(
    [
        "benchmarks",
        "bin",
        "conftest",
        "doc",
        "docs",
        "example",
        "examples",
        "setup",
        "test",
        "tests",
    ]
)

_PLAIN_IMPORT = re.compile(r"(?m)^(?!\w+ cython\b)(?:from [\w.]+ )?import [\w.]+")
_LONG_STRING = re.compile(r"(?s)\"\"\".*?\"\"\"|'''.*?'''")


class Module(NamedTuple):
    name: str
    file: str | None  # None for a namespace package.
    folders: tuple[str, ...]  # Where its submodules are.

    @property
    def package(self) -> str:
        return self.name if self.folders else self.name.rpartition(".")[0]


class Syntax(NamedTuple):
    body: list[ast.stmt]
    functions: dict[str, ast.FunctionDef]  # With methods. A class stands for its `__init__`.


def name_of(relative: str) -> str:
    """The name under which a file is imported, from its path below the import root."""
    *folders, file = relative.split("/")
    return ".".join([*folders, file.partition(".")[0]]).removesuffix(".__init__")


def source(path: str) -> str:
    return disk.text_or_nothing(path)


class Modules:
    def __init__(self, roots: Roots, catalog: Catalog) -> None:
        self._roots, self._catalog = roots, catalog
        self.find = cache(self._find)
        self.syntax = lru_cache(48)(_syntax)  # A tree takes fifty times the room of its text.
        self.top_names, self.top_level = cache(self._top_names), cache(self._top_level)
        self._files_in = cache(self._module_files)

    @staticmethod
    def size(path: str) -> int:
        return os.path.getsize(path) if path.endswith(".py") and disk.isfile(path) else 0

    @staticmethod
    def is_spread(package: Module) -> bool:
        """Whether it takes submodules from other wheels, as a namespace does."""
        return str(package.file).endswith(".py") and "extend_path" in source(str(package.file))

    def _top_level(self, distribution: Distribution) -> list[str]:
        """What `import` of a distribution means: its outermost modules, the public ones if any."""
        found = []
        for name, path in self.sources(distribution, outermost=True):
            if "." not in name or os.path.basename(path).startswith("__init__."):
                found += [name] if UNIMPORTED_NAMES.isdisjoint(name.split(".")) else []
        return [name for name in found if "._" not in f".{name}"] or found

    def sources(
        self,
        distribution: Distribution,
        enters: Callable[[str], bool] = bool,
        *,
        outermost: bool = False,
    ) -> Iterator[tuple[str, str]]:
        """The name and file of each of its modules, in the packages whose names it `enters`."""
        root, tops = os.path.dirname(distribution.location), self.top_names(distribution)
        pending, seen = [(root, "")], set()
        for folder, prefix in pending:
            if (identity := disk.identity(folder)) in seen:
                continue  # A link has led back to it.
            seen.add(identity)
            files = self._files_in(folder)
            if outermost and prefix and "__init__" in files:
                files, subfolders = {"__init__": files["__init__"]}, []
            elif prefix:
                subfolders = self._roots.names_in(folder)
            else:
                subfolders = sorted(tops)
                files = {name: files[name] for name in subfolders if name in files}
            for name, path in files.items():
                if distribution.may_own(path):
                    yield f"{prefix}{name}".removesuffix(".__init__"), path
            pending += (
                (os.path.join(folder, name), f"{prefix}{name}.")
                for name in subfolders
                if name.isidentifier() and name not in ("__pycache__", "include", "tests")
                if enters(prefix + name)
            )

    def _top_names(self, distribution: Distribution) -> frozenset[str]:
        root = os.path.dirname(distribution.location)
        if distribution.is_alone:
            paths = self._roots.names_in(root)
        else:  # Without a RECORD, only its name tells which packages are its own.
            paths = list(distribution.recorded) or [distribution.name.replace("-", "_")]
        names = {path.partition("/")[0].partition(".")[0] for path in paths}
        return frozenset(filter(str.isidentifier, names))

    def _find(self, name: str) -> Module | None:
        parent, _, last = name.rpartition(".")
        above = self.find(parent) if parent else None
        portions = []
        for folder in (above.folders if above else ()) if parent else self._roots.folders:
            path = os.path.join(folder, last)
            is_folder = last in self._roots.names_in(folder) and disk.isdir(path)
            if is_folder and (file := self._files_in(path).get("__init__")):
                # If a split layout hides its other parts, that is a finding of its own.
                others = self._roots.merged(name.replace(".", "/"))
                return Module(name, file, tuple(dict.fromkeys([path, *others])))
            if file := self._files_in(folder).get(last):
                return Module(name, file, ())
            portions += [path] if is_folder else []
        return Module(name, None, tuple(portions)) if portions else None

    def _module_files(self, folder: str) -> dict[str, str]:
        files: dict[str, str] = {}
        for file in self._roots.names_in(folder):
            name, _, suffix = file.partition(".")
            if is_extension_name(file) or (suffix == "so" and not name.startswith("lib")):
                files[name] = os.path.join(folder, file)  # It beats a source file.
            elif suffix in ("py", "pyc"):
                files.setdefault(name, os.path.join(folder, file))
        return {name: path for name, path in files.items() if name.isidentifier()}


def _python_of(path: str) -> str:
    """For an extension module, the plain imports of its Cython source, if the wheel has that."""
    if not path.lower().endswith((".so", ".pyd", ".pyc")):
        return source(path)
    folder, name = os.path.split(path)
    text = disk.text_or_nothing(folder, f"{name.partition('.')[0]}.pyx")
    return "\n".join(_PLAIN_IMPORT.findall(_LONG_STRING.sub("", text)))


def _syntax(path: str) -> Syntax:
    body = parsing.statements(_python_of(path))
    functions: dict[str, ast.FunctionDef] = {}
    pending: list[tuple[ast.AST, str]] = [(node, "") for node in body]
    for node, owner in pending:
        if isinstance(node, ast.FunctionDef):
            name = owner if node.name == "__init__" else node.name
            functions.setdefault(name if name == owner or not owner else f"{owner}.{name}", node)
        elif hasattr(node, "body"):
            owner = node.name if isinstance(node, ast.ClassDef) else owner
            blocks = (getattr(node, each, ()) for each in ("body", "handlers", "orelse"))
            pending += ((child, owner) for block in blocks for child in block)
    return Syntax(body, functions)
