"""What only glibc has: symbol versions, underlinked libraries, executable stacks, path tokens."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchld.binaries.names import is_extension_name
from torchld.checker import framework_builds
from torchld.checker.faults import Fault
from torchld.checker.fixes import Advice, UseEnvStrategy
from torchld.checker.scopes import Scope
from torchld.checker.severities import Severity
from torchld.checker.systems.elf_binding import ElfBinding
from torchld.loader.search import Link
from torchld.loader.walk import members, soname
from torchld.platforms import numbers

_FAMILY = re.compile(r"(GLIBC|GLIBCXX|CXXABI)_([\d.]+)")
_PATH_TOKEN = re.compile(r"\$(\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)\b)")


class _Demand(NamedTuple):
    """A symbol version that a locked file needs from a library of the host's."""

    family: str
    version: tuple[int, ...]
    library: str
    path: str
    severity: Severity

    def __str__(self) -> str:
        return f"{self.family}_{'.'.join(map(str, self.version))}"


class GlibcRules(ElfBinding):
    def is_extension(self, path: str) -> bool:
        name = os.path.basename(path)
        if is_extension_name(name):
            return True
        symbols = self.tables.of(path) if name.endswith(".so") else None
        return bool(symbols and symbols.mentions(f"PyInit_{name.partition('.')[0]}"))

    def damage(self, path: str) -> str | None:
        return self.tables.damage(path)

    def other_cxx_abi(self, scope: Scope, names: Sequence[bytes]) -> int | None:
        if scope.framework is None:
            return None
        own = (self.tables.of(each) for each in scope.members if each in scope.framework.libraries)
        is_new = framework_builds.cxx11_abi(scope.framework, filter(None, own))
        file_is_new = any(b"cxx11" in name for name in names)
        file_is_old = not file_is_new and any(b"Ss" in name for name in names)  # std::string
        return is_new if (file_is_old if is_new else file_is_new) else None

    def clashes(self, path: str, other: str) -> bool:
        if any(map(self.search.offers.is_private, (path, other))):
            return False
        return path in self.search.policy.cuda or self.catalog.name(other) == self.catalog.name(
            path
        )

    def is_repair(self, link: Link) -> bool:
        return True

    def advice_on_host_copy(self, link: Link) -> str:
        return ""

    def faults(self, scopes: Sequence[Scope]) -> Iterator[Fault]:
        for scope in scopes:
            yield from self._path_tokens(scope)
            yield from self._beyond_preloading(scope)
        yield from self._too_old(scopes)
        for scope in scopes:
            yield from self._executable_stacks(scope)

    def minimum_host(self, scopes: Sequence[Scope]) -> dict[str, str]:
        newest = {each.family: str(each) for each in sorted(self._demands(scopes))}
        host = {
            "glibc": newest.get("GLIBC", "")[len("GLIBC_") :],
            "libstdc++": newest.get("GLIBCXX"),
        }
        return {part: version for part, version in host.items() if version}

    def _path_tokens(self, scope: Scope) -> Iterator[Fault]:
        """glibc replaces these words in a path even if they are part of a folder's name."""
        for path in scope.new:
            if token := _PATH_TOKEN.search(path):
                fixes, facts = (Advice("Rename the folder."),), {"path": path, "token": token[0]}
                file = self.catalog.file(path)
                yield Fault("unreadable-folder/token", scope.severity, fixes, file, None, facts, "")

    def _beyond_preloading(self, scope: Scope) -> Iterator[Fault]:
        def fault(kind: str, link: Link, **facts: object) -> Fault:
            facts["locked"] = self.catalog.file(str(link.locked_path))
            needer, fixes = self.catalog.file(link.needer), (UseEnvStrategy(),)
            return Fault(kind, scope.severity, fixes, needer, link.name, facts, link.name)

        for link in scope.plan.unreachable:
            if self.search.header(str(link.locked_path)):
                name = soname(self.search, str(link.locked_path))
                kind = "cannot-preload/cycle" if name == link.name else "cannot-preload/soname"
                yield fault(kind, link, soname=name or "absent")
        # An underlinked library loads together with its user, but not ahead of it.
        pending = set(scope.new)
        preloads = (link for link in scope.plan.preloads if not link.is_hidden)  # Or it is pinned.
        for link in (each for each in preloads if each.locked_path in scope.members):
            linked = members(self.search, str(link.locked_path), scope.loaded.get)
            for path in filter(pending.__contains__, linked):
                pending.remove(path)
                if names := self.borrowed_at_load(scope, linked, path):
                    borrower = self.catalog.name(path)
                    yield fault("cannot-preload/underlinked", link, by=borrower, symbol=min(names))

    def _demands(self, scopes: Sequence[Scope]) -> Iterator[_Demand]:
        for scope in scopes:
            for path in scope.new_locked:
                symbols = self.tables.of(path)
                for library, name in symbols.needed_versions.values() if symbols else ():
                    provider, match = scope.loaded.get(library), _FAMILY.fullmatch(name)
                    if match and (provider is None or provider in scope.host_files):
                        yield _Demand(match[1], numbers(match[2]), library, path, scope.severity)

    def _too_old(self, scopes: Sequence[Scope]) -> Iterator[Fault]:
        excess: dict[object, list[_Demand]] = {}
        for demand in self._demands(scopes):
            owner = self.catalog.owner(demand.path)
            if demand.version > (
                self.target.newest_version(demand.family, owner) or demand.version
            ):
                excess.setdefault(owner or demand.path, []).append(demand)
        for first, *rest in excess.values():
            alike = sorted(each for each in (first, *rest) if each.severity == first.severity)
            newest = list({each.family: each for each in alike}.values())
            file = self.catalog.file(newest[0].path)
            fix = Advice(
                "If your hosts are newer, say so with `platform` in the settings. If not, take a"
                f" build of {file.owner.name if file.owner else 'it'} for an older host."
            )
            facts = {"versions": ", ".join(map(str, newest)), "platform": self.target.platform}
            yield Fault("host-too-old", first.severity, (fix,), file, newest[0].library, facts)

    def _executable_stacks(self, scope: Scope) -> Iterator[Fault]:
        for path in scope.new_locked:
            header = self.search.header(path)
            if header and header.executable_stack and not header.is_program:
                file = self.catalog.file(path)
                is_fatal = self.target.refuses_executable_stacks and scope.severity == "error"
                severity: Severity = "error" if is_fatal else "warning"
                if self.search.policy.is_optional(self.catalog.name(scope.root)):
                    severity = "note"
                fix = "Link it with `-z noexecstack`."
                if file.owner:
                    fix = f"Take a newer {file.owner.name}, or run `patchelf --clear-execstack`"
                    fix += " on the file."
                group = file.owner or path
                yield Fault("executable-stack", severity, (Advice(fix),), file, group=group)
