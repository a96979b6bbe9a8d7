"""The native files of an install, with what is known of each."""

from __future__ import annotations

import filecmp
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar

from torchld import disk, platforms
from torchld.binaries.elf_symbols import Symbols
from torchld.binaries.file import File, Unloadable, opened
from torchld.binaries.pe_symbols import DllSymbols
from torchld.checker import knowledge, systems
from torchld.checker.findings import Finding, Severity
from torchld.inputs import Install
from torchld.inputs.distributions import Catalog, Distribution
from torchld.loader import policy
from torchld.loader.policy import Patterns
from torchld.loader.roots import folded, is_dll_name, is_extension_name, is_library_name
from torchld.loader.windows import dll_folders
from torchld.settings import Settings
from torchld.targets import baseline

_Table = TypeVar("_Table")
_ABI_TAG = r"\.cp(?:ython-)?(\d+t?)"


class Inventory:
    def __init__(
        self,
        install: Install,
        settings: Settings,
        *,
        launcher: bool,
        tables: dict[str, Any] | None = None,
    ) -> None:
        """Without the `launcher`, this host's own libraries take part.

        Inventories of the same files may share their symbol `tables`.
        """
        self.install = install
        self.settings = settings
        self.launcher = launcher
        self.roots = install.all_roots()
        self.policy = policy.default().also_opening(settings.opens)
        self.allowed = Patterns(settings.host_libraries)
        self.required = Patterns(settings.required)
        self.optional = Patterns(settings.optional)
        self.catalog = Catalog(self.roots, dict.fromkeys(install.conda_prefixes))
        self.is_windows = systems.is_windows(
            install, settings.platform, self.catalog, self._candidates
        )
        search = systems.windows_search if self.is_windows else systems.glibc_search
        self.search = search(install, self.roots, self.policy, launcher)
        self.damaged: dict[str, str] = {}  # Files whose symbol tables would not read, and why.
        self._tables = {} if tables is None else tables

    @cached_property
    def files(self) -> list[str]:
        """Every file that is named like a library of the target's system, and every program."""
        native = [
            path
            for path in self._candidates
            if (is_library_name(os.path.basename(path)) and is_dll_name(path) == self.is_windows)
            or ((header := self.search.header(path)) and header.is_program)
        ]
        return [path for path in native if not self.catalog.is_shadowed(self.catalog.owner(path))]

    @cached_property
    def foreign_files(self) -> list[str]:
        """Those named like a library of the other system."""
        libraries = (path for path in self._candidates if is_library_name(os.path.basename(path)))
        return [path for path in libraries if is_dll_name(path) != self.is_windows]

    @cached_property
    def baseline(self) -> baseline.Baseline:
        if self.settings.platform:
            return baseline.declared(self.settings.platform)
        libraries = [path for path in self.files if is_library_name(os.path.basename(path))]
        torch = [path for path in libraries if self.name(path).startswith("torch/")]
        extensions = [path for path in libraries if is_extension_name(path)]
        headers = filter(None, map(self.search.header, torch or extensions or libraries))
        machines = Counter(header.machine for header in headers).most_common(1)
        usual = platforms.require("win_amd64").machine if self.is_windows else None
        return baseline.inferred(self.catalog, machines[0][0] if machines else usual)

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
        if re.search(_ABI_TAG, name):
            module = re.escape(name.partition(".")[0])
            # A folder may hold one build of a module for each release.
            builds = " ".join(self._names_by_folder.get(folder, [name]))
            return set(re.findall(rf"(?<!\S){module}{_ABI_TAG}", builds))
        header = self.search.header(path) if self.is_windows else None
        if linked := re.findall(
            r"\bpython(3\d+t?)\.dll", " ".join(header.needed if header else ())
        ):
            return set(linked)
        owner = self.catalog.owner(path)
        matches = [re.fullmatch(r"cp(\d+t?)[mu]*", tag[1]) for tag in owner.tags] if owner else []
        return {match[1] for match in matches if match} if all(matches) else set()

    def is_judged(self, path: str) -> bool:
        """Whether a file is the program's, and not the host's."""
        return self.launcher or self.roots.holds(path) or path in self.install.files

    def is_unpacked(self, path: str) -> bool:
        return path.startswith(self.install.unpacked)

    def other_copies(self, path: str) -> list[str]:
        """The files that other distributions offer under this one's name."""
        name, owner = folded(os.path.basename(path)), self.catalog.owner(path)
        owners = {each: self.catalog.owner(each) for each in self.roots.libraries.get(name, ())}
        others = [
            other
            for other, its in owners.items()
            if its and not (owner and its.name == owner.name) and not self.catalog.is_shadowed(its)
            if disk.isfile(other)
        ]
        if self.is_windows:  # One process has one DLL of a name, be it private or not.
            is_harmless = name in self.policy.host or knowledge.is_interchangeable(name)
            return [] if is_harmless else [o for o in others if not filecmp.cmp(path, o, False)]
        return [
            other
            for other in others
            if self.search.is_public(path)
            and self.search.is_public(other)
            and (path in self.policy.cuda or self.name(other) == self.name(path))
        ]

    def folder_name(self, folder: str) -> str | None:
        """A folder's path below its import root, whether or not it is there."""
        place = self.roots.enclosing(folder)
        return place.relative or "." if place else None

    def name(self, path: str) -> str:
        """How reports name a file: the same wherever the wheels were unpacked."""
        folder, name = os.path.split(path)
        if folder in self.roots.data_folders:
            below = {"bin": "Library/bin/", "lib": "lib/"}.get(os.path.basename(folder), "")
            return below + name
        return self.roots.relative(path)

    def describe(self, path: str) -> str:
        owner = self.catalog.owner(path)
        return f"{self.name(path)} ({owner})" if owner else self.name(path)

    def finding(
        self,
        code: str,
        severity: Severity,
        message: str,
        fix: str | None,
        *,
        about: str | None = None,
        needer: str | None = None,
        library: str | None = None,
        **details: Any,
    ) -> Finding:
        """One `about` a file, or one on a `library` that a `needer` lacks."""
        owner = self.catalog.owner(needer or about or "")
        return Finding(
            code,
            severity,
            message,
            fix,
            library=os.path.basename(about) if about else library,
            needed_by=needer and self.name(needer),
            distribution=owner.name if owner else None,
            **details,
        )

    def symbols(self, path: str) -> Symbols | None:
        return None if self.is_windows else self._read(Symbols, path)

    def dll_symbols(self, path: str) -> DllSymbols | None:
        return self._read(DllSymbols, path) if self.is_windows else None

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
        return name in self.policy.host or name in self.allowed or name in self._allowed_dlls

    def files_of(self, distribution: Distribution | None) -> list[str]:
        return self._files_by_owner.get(distribution, [])

    def cuda_release(self, paths: Iterable[str]) -> int | None:
        """The major release of CUDA that these files were built for."""
        headers = filter(None, map(self.search.header, paths))
        names = (name for header in headers for name in header.needed)
        return next(filter(None, map(knowledge.cuda_release, names)), None)

    def _read(self, reader: Callable[[File], _Table], path: str) -> _Table | None:
        if path in self.damaged or not self.search.header(path):
            return None
        if path not in self._tables:
            try:
                with opened(path) as file:
                    self._tables[path] = reader(file)
            except Unloadable as error:
                self.damaged[path] = str(error)
        return self._tables.get(path)

    @cached_property
    def _candidates(self) -> list[str]:
        folders = dict.fromkeys(map(os.path.abspath, self.install.roots))
        paths = [path for folder in folders for path in self.roots.native_files(folder)]
        # Bazel's C++ rules link the wheels' libraries into a folder of their own.
        known = set(map(disk.identity, paths)) if self.install.files else set()
        own = (path for path in self.install.files if disk.identity(path) not in known)
        return list(dict.fromkeys([*paths, *own]))

    @cached_property
    def _allowed_dlls(self) -> set[str]:
        folders = dll_folders.of_host(self.settings.dll_folders) if self.launcher else ()
        return {name.lower() for folder in folders for name in disk.listdir(folder)}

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
