"""Finds and reads the Python modules of an install, as the import system would."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from torchld.graph.imports import parsing
from torchld.runtime import disk
from torchld.runtime.formats.names import is_extension_name
from torchld.runtime.model.roots import Roots
from torchld.sources import pth
from torchld.sources.catalog import Catalog
from torchld.sources.distributions import Distribution

# Some wheels install modules of these names by mistake, and nobody imports them.
UNIMPORTED_NAMES = frozenset(
    [
        "benchmarks",
        "bin",
        "build_backend",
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

_SKIPPED_FOLDERS = ("__pycache__", "include", "tests")
_CYTHON_IMPORT = re.compile(r"(?m)^(?!\w+ cython\b)(?:from [\w.]+ )?import [\w.]+")
_TRIPLE_QUOTED = re.compile(r"(?s)\"\"\".*?\"\"\"|'''.*?'''")


class Module(NamedTuple):
    """A module or package that can be imported."""

    name: str
    file: str | None  # None for a namespace package.
    folders: tuple[str, ...]  # Where its submodules are. Empty if it is not a package.

    @property
    def package(self) -> str:
        """The module's `__package__`, from which its relative imports start."""
        return self.name if self.folders else self.name.rpartition(".")[0]


class ParsedModule(NamedTuple):
    """A module's statements, with an index of its functions."""

    body: list[ast.stmt]
    # A method has the key "Class.method". A class's `__init__` has the class's name as its key.
    functions: dict[str, ast.FunctionDef]


def module_name_from_path(relative: str) -> str:
    """Return the name of the module at a path below an import root, as "a.b" for "a/b.abi3.so"."""
    *folders, file = relative.split("/")
    return ".".join([*folders, file.partition(".")[0]]).removesuffix(".__init__")


def read_source(path: str) -> str:
    """Return the text of a source file, or "" if it cannot be read."""
    return disk.read_text_or_empty(path)


class Modules:
    """Finds the modules in a list of import roots, and caches the results."""

    def __init__(self, roots: Roots, catalog: Catalog) -> None:
        self._roots = roots
        self._catalog = catalog
        self.find = cache(self._find)
        # The cache is small, since a syntax tree takes fifty times the memory of its source.
        self.parse = lru_cache(48)(_parse_module)
        self.top_names = cache(self._top_names)
        self.modules_to_import = cache(self._modules_to_import)
        self.modules_in = cache(self._list_modules)

    @staticmethod
    def source_size(path: str) -> int:
        """Return the size in bytes of a `.py` file, and 0 for any other."""
        return os.path.getsize(path) if path.endswith(".py") and disk.isfile(path) else 0

    @staticmethod
    def extends_path(package: Module) -> bool:
        """Tell whether a package takes submodules from other wheels, by `pkgutil.extend_path`."""
        return str(package.file).endswith(".py") and "extend_path" in read_source(str(package.file))

    def _modules_to_import(self, distribution: Distribution) -> list[str]:
        """Return the modules that stand for a distribution when it is imported, as PIL for Pillow.

        They are its outermost modules. Private ones count only if it has no public one.
        """
        names = []
        for name, path in self.walk(distribution, outermost=True):
            is_entry = "." not in name or os.path.basename(path).startswith("__init__.")
            if is_entry and UNIMPORTED_NAMES.isdisjoint(name.split(".")):
                names.append(name)
        public = [name for name in names if "._" not in f".{name}"]
        return public or names

    def modules_behind_pth_files(self, distribution: Distribution) -> list[str]:
        """Return a distribution's public top-level modules in the folders that `.pth` files add."""
        names: list[str] = []
        for relative in self._folders_added_by_pth_files:
            folder = os.path.join(os.path.dirname(distribution.location), relative)
            files = dict(self.modules_in(folder))
            for name in filter(str.isidentifier, self._roots.names_in(folder)):
                if init_file := self.modules_in(os.path.join(folder, name)).get("__init__"):
                    files[name] = init_file
            names += (name for name, path in files.items() if distribution.may_own(path))
        return [name for name in names if name not in UNIMPORTED_NAMES and name[0] != "_"]

    @cached_property
    def _folders_added_by_pth_files(self) -> list[str]:
        roots = self._roots
        added = {folder for root in roots.folders for folder in pth.find_inner_folders(root, roots)}
        return sorted(added)

    def walk(
        self,
        distribution: Distribution,
        should_enter: Callable[[str], bool] = lambda package: True,
        *,
        outermost: bool = False,
    ) -> Iterator[tuple[str, str]]:
        """Yield the name and the file of each of a distribution's modules.

        `should_enter` gets the name of each package, and may exclude it. With `outermost`, the walk
        yields only the `__init__` of a regular package, and goes deeper only in namespace packages.
        """
        root = os.path.dirname(distribution.location)
        top_names = self.top_names(distribution)
        pending = [(root, "")]  # Each folder, with the prefix of its modules' names.
        seen = set()
        for folder, prefix in pending:
            identity = disk.file_identity(folder)
            if identity in seen:
                continue  # A symbolic link has led back to this folder.
            seen.add(identity)
            files = self.modules_in(folder)
            if outermost and prefix and "__init__" in files:
                files = {"__init__": files["__init__"]}
                subfolders = []
            elif prefix:
                subfolders = self._roots.names_in(folder)
            else:
                subfolders = sorted(top_names)
                files = {name: files[name] for name in subfolders if name in files}
            for name, path in files.items():
                if distribution.may_own(path):
                    yield f"{prefix}{name}".removesuffix(".__init__"), path
            for name in subfolders:
                is_package_name = name.isidentifier() and name not in _SKIPPED_FOLDERS
                if is_package_name and should_enter(prefix + name):
                    pending.append((os.path.join(folder, name), f"{prefix}{name}."))

    def _top_names(self, distribution: Distribution) -> frozenset[str]:
        """Return the importable names that a distribution has directly in its import root."""
        root = os.path.dirname(distribution.location)
        if distribution.has_own_root:
            paths = self._roots.names_in(root)
        else:  # Without a RECORD, only the distribution's name tells which package is its own.
            paths = list(distribution.recorded_paths) or [distribution.name.replace("-", "_")]
        names = {path.partition("/")[0].partition(".")[0] for path in paths}
        return frozenset(filter(str.isidentifier, names))

    def _find(self, name: str) -> Module | None:
        """Return the module that importing a dotted name would give, or None."""
        parent_name, _, last = name.rpartition(".")
        search_folders: Sequence[str] = self._roots.folders
        if parent_name:
            parent = self.find(parent_name)
            search_folders = parent.folders if parent else ()
        namespace_folders = []
        for folder in search_folders:
            path = os.path.join(folder, last)
            is_folder = last in self._roots.names_in(folder) and disk.isdir(path)
            if is_folder and (file := self.modules_in(path).get("__init__")):
                # Include the package's parts in other roots. If a split layout hides those from
                # Python, another rule reports that.
                other_parts = self._roots.paths_in_all_roots(name.replace(".", "/"))
                return Module(name, file, tuple(dict.fromkeys([path, *other_parts])))
            if file := self.modules_in(folder).get(last):
                return Module(name, file, ())
            if is_folder:
                namespace_folders.append(path)
        return Module(name, None, tuple(namespace_folders)) if namespace_folders else None

    def _list_modules(self, folder: str) -> dict[str, str]:
        """Return the path of each module that is a file in this folder, by the module's name."""
        files: dict[str, str] = {}
        for file in self._roots.names_in(folder):
            name, _, suffix = file.partition(".")
            if is_extension_name(file) or (suffix == "so" and not name.startswith("lib")):
                files[name] = os.path.join(folder, file)  # Python prefers it to a source file.
            elif suffix in ("py", "pyc"):
                files.setdefault(name, os.path.join(folder, file))
        return {name: path for name, path in files.items() if name.isidentifier()}


def _read_python(path: str) -> str:
    """Return the Python code to trace for a module.

    For a compiled module, that is the plain imports in its Cython source, if the wheel has one.
    """
    if not path.lower().endswith((".so", ".pyd", ".pyc")):
        return read_source(path)
    folder, name = os.path.split(path)
    text = disk.read_text_or_empty(folder, f"{name.partition('.')[0]}.pyx")
    return "\n".join(_CYTHON_IMPORT.findall(_TRIPLE_QUOTED.sub("", text)))


def _parse_module(path: str) -> ParsedModule:
    body = parsing.parse_statements(_read_python(path))
    functions: dict[str, ast.FunctionDef] = {}
    pending: list[tuple[ast.AST, str]] = [(node, "") for node in body]
    for node, class_name in pending:
        if isinstance(node, ast.FunctionDef):
            name = class_name if node.name == "__init__" else node.name
            if class_name and name != class_name:
                name = f"{class_name}.{name}"
            functions.setdefault(name, node)
        elif hasattr(node, "body"):
            if isinstance(node, ast.ClassDef):
                class_name = node.name
            for block in ("body", "handlers", "orelse"):
                pending += [(child, class_name) for child in getattr(node, block, ())]
    return ParsedModule(body, functions)
