"""The native files of an install, with what is known of each."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from torchld.checker import baseline
from torchld.checker.distributions import Catalog, Distribution
from torchld.checker.symbols import Symbols
from torchld.errors import InputError
from torchld.inputs import Install
from torchld.runtime import elf, host, policy
from torchld.runtime.policy import Patterns
from torchld.runtime.roots import is_extension_name, is_library_name
from torchld.runtime.search import Host, Search
from torchld.settings import Settings


class Inventory:
    def __init__(self, install: Install, settings: Settings, *, launcher: bool) -> None:
        """Without the `launcher`, this host's own libraries take part."""
        self.install = install
        self.settings = settings
        self.launcher = launcher
        self.roots = install.all_roots()
        self.policy = policy.default().also_opening(settings.opens)
        self.allowed = Patterns(settings.host_libraries)
        self.required = Patterns(settings.required)
        self.optional = Patterns(settings.optional)
        self.search = Search(
            self.roots, self.policy, (_no_host if launcher else _this_host)(install)
        )
        self.catalog = Catalog(self.roots, dict.fromkeys(install.conda_prefixes))
        self.damaged: dict[str, str] = {}  # Files whose symbol tables would not read, and why.
        self._symbols: dict[str, Symbols | None] = {}
        _require_linux(self.catalog)

    @cached_property
    def files(self) -> list[str]:
        """Every file that is named like a library, and every program."""
        folders = dict.fromkeys(map(os.path.abspath, self.install.roots))
        paths = [path for folder in folders for path in self.roots.native_files(folder)]
        native = [
            path
            for path in dict.fromkeys([*paths, *self.install.files])
            if is_library_name(os.path.basename(path))
            or ((header := self.search.header(path)) and header.is_program)
        ]
        return [path for path in native if not self.catalog.is_shadowed(self.catalog.owner(path))]

    @cached_property
    def baseline(self) -> baseline.Baseline:
        if self.settings.platform:
            return baseline.declared(self.settings.platform)
        libraries = [path for path in self.files if is_library_name(os.path.basename(path))]
        torch = [path for path in libraries if self.name(path).startswith("torch/")]
        extensions = [path for path in libraries if is_extension_name(path)]
        headers = filter(None, map(self.search.header, torch or extensions or libraries))
        machines = Counter(header.machine for header in headers).most_common(1)
        return baseline.inferred(self.catalog, machines[0][0] if machines else None)

    @cached_property
    def python_abi(self) -> str | None:
        """That of the interpreter if it is known, else torch's, else the commonest."""
        torch = [path for path in self.files if self.name(path).startswith("torch/_C.")]
        abis = Counter(
            abi for path in torch or self.files for abi in sorted(self.python_abis_of(path))
        )
        return self.install.python_abi or next((abi for abi, _ in abis.most_common(1)), None)

    def python_abis_of(self, path: str) -> set[str]:
        """The Python releases that a file is there for. Empty if it is not tied to any."""
        folder, name = os.path.split(path)
        if ".cpython-" in name:
            module = re.escape(name.partition(".")[0])
            # A folder may hold one build of a module for each release.
            builds = " ".join(self._names_by_folder.get(folder, [name]))
            return set(re.findall(rf"(?<!\S){module}\.cpython-(\d+t?)", builds))
        owner = self.catalog.owner(path)
        matches = [re.fullmatch(r"cp(\d+t?)[mu]*", tag[1]) for tag in owner.tags] if owner else []
        return {match[1] for match in matches if match} if all(matches) else set()

    def is_judged(self, path: str) -> bool:
        """Whether a file is the program's, and not the host's."""
        return self.launcher or self.roots.holds(path) or path in self.install.files

    def other_copies(self, path: str) -> list[str]:
        """The files that other distributions offer under this one's name."""
        owner = self.catalog.owner(path)
        return [
            other
            for other in self.roots.libraries.get(os.path.basename(path), ())
            if self.search.is_public(path)
            and self.search.is_public(other)
            and self.catalog.owner(other) not in (owner, None)
            and (path in self.policy.cuda or self.name(other) == self.name(path))
        ]

    def folder_name(self, folder: str) -> str | None:
        """A folder's path below its import root, whether or not it is there."""
        place = self.roots.enclosing(folder)
        return place.relative or "." if place else None

    def name(self, path: str) -> str:
        """How reports name a file: the same wherever the wheels were unpacked."""
        if os.path.dirname(path) in self.roots.data_folders:
            return f"lib/{os.path.basename(path)}"
        return self.roots.relative(path)

    def describe(self, path: str) -> str:
        owner = self.catalog.owner(path)
        return f"{self.name(path)} ({owner})" if owner else self.name(path)

    def symbols(self, path: str) -> Symbols | None:
        if path not in self._symbols:
            try:
                symbols = Symbols(path) if self.search.header(path) else None
            except elf.Unloadable as error:
                symbols, self.damaged[path] = None, str(error)
            self._symbols[path] = symbols if symbols and symbols.is_known else None
        return self._symbols[path]

    def is_extension(self, path: str) -> bool:
        name = os.path.basename(path)
        if is_extension_name(name):
            return True
        symbols = self.symbols(path) if name.endswith(".so") else None
        return bool(symbols and symbols.mentions(f"PyInit_{name.partition('.')[0]}"))

    def is_dispensable(self, name: str) -> bool:
        """Whether the settings or the policy let a program do without the file of this name."""
        return name in self.optional or self.policy.is_dispensable(name)

    def is_from_host(self, name: str) -> bool:
        return name in self.policy.host or name in self.allowed

    def files_of(self, distribution: Distribution | None) -> list[str]:
        return self._files_by_owner.get(distribution, [])

    def cuda_release(self, paths: Iterable[str]) -> int | None:
        """The major release of CUDA that these files were built for."""
        headers = filter(None, map(self.search.header, paths))
        for name in (name for header in headers for name in header.needed):
            major = name.partition(".so.")[2].partition(".")[0]
            if name.startswith(("libcudart", "libcublas")) and major.isdecimal():
                return int(major)
        return None

    @cached_property
    def _names_by_folder(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for folder, name in map(os.path.split, self.files):
            names.setdefault(folder, []).append(name)
        return names

    @cached_property
    def _files_by_owner(self) -> dict[Distribution | None, list[str]]:
        owned: dict[Distribution | None, list[str]] = {}
        for path in self.files:
            owned.setdefault(self.catalog.owner(path), []).append(path)
        return owned


def _no_host(install: Install) -> Host:
    """A conda prefix's interpreter is locked too, and its RPATH serves every library."""
    pythons = (os.path.realpath(f"{prefix}/bin/python") for prefix in install.conda_prefixes)
    return Host(interpreter=next(pythons, None), is_sealed=True)


def _this_host(install: Install) -> Host:
    library_path = host.split_library_path(os.environ.get("LD_LIBRARY_PATH", ""))
    interpreter = install.python and os.path.realpath(install.python)
    return Host(library_path, interpreter, host.system_folders)


def _require_linux(distributions: Iterable[Distribution]) -> None:
    for distribution in distributions:
        platforms = [tag[2] for tag in distribution.tags]
        if platforms and all(name.startswith(("win", "macosx")) for name in platforms):
            raise InputError(f"{distribution} is for {platforms[0]}; only Linux can be checked")
