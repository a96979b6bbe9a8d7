"""Where glibc looks for a library, and where the RPATHs would lead if the wheels were merged."""

from __future__ import annotations

import os

from torchld.runtime import disk
from torchld.runtime.formats import elf
from torchld.runtime.formats.file import Unloadable, parse_binary
from torchld.runtime.formats.names import is_extension_name, is_so_name
from torchld.runtime.model.glibc.host import expand_origin, normalize_folder, with_hwcaps
from torchld.runtime.model.links import Chain, Link, SearchStep
from torchld.runtime.model.search import Search
from torchld.runtime.stdlib import Record, cache, cached_property

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_ORIGINS = ("$ORIGIN", "${ORIGIN}")


class _RpathFolders(Record):
    """The folders that a file's RPATH or RUNPATH stands for."""

    literal: list[str]  # The folders that glibc really searches.
    locked: list[str]  # Those of `literal` that belong to the wheels and exist.
    merged: list[str]  # The locked folders, and their counterparts in the other import roots.


class GlibcSearch(Search):
    """The search for ELF libraries."""

    can_add_folders = False
    read_header = staticmethod(elf.read_header)

    def forget_files(self) -> None:
        super().forget_files()
        self._by_entries: dict[object, _RpathFolders] = {}
        self._tidy = cache(normalize_folder)
        self._inaccessible_names = cache(self._find_inaccessible_names)
        self._folders = cache(self._expand_entries)
        self._isdir = cache(_may_be_folder)
        self._refers_to_dlopen = cache(_refers_to_dlopen)
        self._namesakes_in = cache(self._namesakes)
        self._contains_any_string = cache(_contains_any_string)

    def steps(self, chain: Chain, name: str) -> Iterator[SearchStep]:
        source, loaders = self._rpath_sources(chain)
        library_path = [SearchStep("LD_LIBRARY_PATH", folder) for folder in self.host.library_path]
        if source == "RUNPATH":
            yield from library_path
        for loader in loaders:
            label = f"{source} of {os.path.basename(loader)}"
            yield from (SearchStep(label, folder, True) for folder in self._folders(loader).literal)
        if source == "RPATH":
            yield from library_path
        for folder in self.host.system_folders(name):
            yield SearchStep("ld.so.cache and default folders", folder)

    def locked_folders(self, chain: Chain) -> Iterator[str]:
        """Yield the locked folders that glibc itself reaches, then those in the other roots."""
        for loader in self._rpath_sources(chain)[1]:
            if loader in chain:
                yield from self._folders(loader).locked
        for loader in chain:
            yield from self._folders(loader).merged
        if self.host.interpreter:  # Conda's Python has an RPATH to the prefix's libraries.
            folders = self._folders(self.host.interpreter).literal
            yield from (folder for folder in folders if folder in self.roots.data_folders)

    def may_open_siblings(self, path: str) -> bool:
        return self._refers_to_dlopen(path)

    def is_asked_for(self, link: Link) -> bool:
        """Return True unless the dependency is a guess whose name does not occur in the file.

        Part of the name is enough, since code may build the name, as in `"libfoo.so.%d"`, or from
        the pieces "lib", "foo" and ".so".
        """
        start = link.name.partition(".so")[0]
        stem = start.removeprefix("lib")
        parts = [f"{start}.so", f"{start}%", f"{start}\0"]
        if len(stem) > 2:  # Any file contains a shorter string by chance.
            parts.append(f"\0{stem}\0")
        return not link.is_guess or self._contains_any_string(link.needed_by, *parts)

    def is_from_current_directory(self, link: Link) -> bool:
        headers = filter(None, map(self.header, link.chain))
        entries = (entry for header in headers for entry in header.rpath + header.runpath)
        folder = os.path.dirname(link.loader_path or "")
        return any(
            entry[:1] not in ("/", "$") and normalize_folder(entry) == folder for entry in entries
        )

    def _resolve(self, chain: Chain, name: str, thorough: bool, caller: str | None) -> Link:
        """Resolve a name by a search. A name with a slash is a path, and glibc does not search."""
        if "/" not in name:
            link = super()._resolve(chain, name, thorough, caller)
            return self._with_search_path(link) if name in self.search_path.files else link
        path = (self.host.expand_rpath or expand_origin)(name, chain[0])
        locked = path if disk.isfile(path) and self.roots.is_locked(path) else None
        taken = path if locked or (not self.host.is_sealed and disk.isfile(path)) else None
        return Link(chain, name, locked, taken)

    def _with_search_path(self, link: Link) -> Link:
        """Return the link, with the copy that the loader finds in the launcher's folders.

        Those folders come after any RPATH, and before everything else.
        """
        source, loaders = self._rpath_sources(link.chain)
        if source == "RPATH":
            found_in = os.path.dirname(link.loader_path or "")
            if any(found_in in self._folders(loader).literal for loader in loaders):
                return link
        path = self.search_path.files[link.name]
        if path == link.locked_path:
            return link._replace(on_search_path=path)
        paths = (f"{folder}/{link.name}" for folder in self.search_path.folders)
        return link._replace(on_search_path=next(self._loadable(paths, link.chain), None))

    def _risky_dlopens(self, chain: Chain) -> Iterator[Link]:
        """Yield the libraries of which a `dlopen` by this file would get the wrong copy.

        Nothing says which names the file passes to `dlopen`, so this tries each name for which
        there is a wrong copy to get. It tries fewer names for NVIDIA's and the frameworks'
        libraries, since the policy says what those open.
        """
        path = chain[0]
        policy = self.policy
        if self.host.search_path is None or not self.roots.is_locked(path):
            return
        names = [*self._hidden_baseline, *self._inaccessible_names(disk.effective_uid())]
        if not (path in policy.cuda or policy.framework_holding(self.roots.relative(path))):
            for folder in self._folders(path).merged:
                names += self._namesakes_in(folder)
            names += self._other_risky_names
        if not (names and self._refers_to_dlopen(path)):
            return
        for name in dict.fromkeys(names):
            link = self.link(chain, name, thorough=True)._replace(by_name=True)
            if link.locked_path:
                is_wrong = link.needs_preload and not policy.is_optional(
                    self.roots.relative(link.locked_path)
                )
            else:
                is_wrong = link.is_hidden or self.is_refused(link)
            if is_wrong and link.taken_path and name not in self.needed(path):
                yield link

    def _namesakes(self, folder: str) -> list[str]:
        """Return the names of a folder's libraries that also exist elsewhere as another file.

        Elsewhere means on the launcher's search path or, for a name that is not there, on the host.
        """

        def has_other(name: str) -> bool:
            if found := self.search_path.files.get(name):
                return not disk.same_file(found, f"{folder}/{name}")
            return name in self.host_names and name not in self.policy.host

        names = filter(is_so_name, self._listdir(folder))
        return [name for name in names if not is_extension_name(name) and has_other(name)]

    def _find_inaccessible_names(self, user: int) -> list[str]:
        """Return the names on the search path that this user cannot reach, and that the host has.

        `user` is only the key of the cache, since a process may change its user.
        """
        files = self.search_path.files.items()
        return [
            name for name, path in files if name in self.host_names and disk.is_inaccessible(path)
        ]

    @cached_property
    def _hidden_baseline(self) -> list[str]:
        """The names that every host supplies, but of which the search path has a copy too."""
        return [name for name in self.contested_names if name in self.policy.host]

    @cached_property
    def _other_risky_names(self) -> list[str]:
        """The names for which a `dlopen` would reach the host, although it should not.

        They are the host's libraries that the lock has lost, and those of which the lock has a
        shared copy that is not on the search path.
        """
        shared = () if self.search_path.has_all_shared else self.sharing.shared_libraries.values()
        names = (os.path.basename(path) for paths in shared for path in paths)
        found = [name for name in names if name in self.host_names]
        found += self.losses.filter_lost(self.host_names)
        return [name for name in found if name not in self.search_path.files]

    def dead_rpath_entries(self, path: str) -> list[str]:
        header = self.header(path)
        entries = (header.runpath or header.rpath) if header else ()
        return [
            entry for entry in entries if not any(map(self._isdir, self._if_merged(entry, path)))
        ]

    def _rpath_sources(self, chain: Chain) -> tuple[str, list[str]]:
        """Return the tag that applies to the chain's first file, and the files whose tags count.

        A file with a RUNPATH uses only that. Any other file uses its own RPATH, and also those of
        the files that led to it and of the interpreter.
        """
        if (header := self.header(chain[0])) and header.runpath:
            return "RUNPATH", [chain[0]]
        loaders = filter(None, (*chain, self.host.interpreter))
        return "RPATH", [path for path in loaders if (own := self.header(path)) and own.rpath]

    def _expand_entries(self, path: str) -> _RpathFolders:
        """Work out the folders that a file's RPATH or RUNPATH stands for."""
        header = self.header(path)
        entries = (header.runpath or header.rpath) if header else ()
        # A library's $ORIGIN is the folder in which it was opened. For a program, glibc resolves
        # symlinks first.
        origin = disk.realpath(path) if header and header.is_program else path
        # The files of one folder often have the same entries, and then share the result.
        key = (os.path.dirname(origin), os.path.dirname(path), entries)
        if key not in self._by_entries:
            literal = []
            locked = []
            merged = []
            for entry in entries:
                folder = self._tidy((self.host.expand_rpath or expand_origin)(entry, origin))
                if entry.startswith(_ORIGINS) or (
                    os.path.isabs(entry) and self.roots.is_locked(os.path.join(folder, "_"))
                ):
                    literal.append(folder)
                    locked.append(folder)
                    merged += [folder, *self._if_merged(entry, path)]
                elif not self.host.is_sealed:
                    literal += with_hwcaps(folder)
            self._by_entries[key] = _RpathFolders(
                literal, self._existing(locked), self._existing(merged)
            )
        return self._by_entries[key]

    def _existing(self, folders: list[str]) -> list[str]:
        return list(filter(self._isdir, dict.fromkeys(folders)))

    def _if_merged(self, entry: str, path: str) -> list[str]:
        """Return the folders to which an RPATH entry of a file would lead if the roots were one."""
        place = self.roots.locate(path)
        if not (place and entry.startswith(_ORIGINS)):
            return []
        folder = os.path.normpath(expand_origin(entry, os.path.join(os.curdir, place.relative)))
        if folder.startswith(os.pardir):  # It leads to the wheels' data, in the prefix.
            folder = os.path.normpath(f"lib/python3/site-packages/{folder}")
            prefixes = () if folder.startswith(os.pardir) else self.roots.wheel_prefixes
            return [f"{prefix}/{folder}" for prefix in prefixes]
        return self.roots.paths_in_all_roots("" if folder == os.curdir else folder)


def _may_be_folder(path: str) -> bool:
    """Return whether a path is a folder, or this user is not allowed to find out."""
    return disk.isdir(path) or disk.is_inaccessible(path)


def _contains_any_string(path: str, *strings: str) -> bool:
    """Return whether a file contains any of these strings. An unreadable file is assumed to."""
    try:
        return parse_binary(path, lambda file: elf.contains_any_string(file, *strings))
    except Unloadable:
        return True


def _refers_to_dlopen(path: str) -> bool:
    """Return whether a file refers to `dlopen` or the like. An unreadable file does not."""
    try:
        return parse_binary(path, elf.can_open_libraries)
    except Unloadable:
        return False
