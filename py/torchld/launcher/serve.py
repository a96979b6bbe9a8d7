"""Plans and preloads in this process, just before native code loads."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
import warnings

from torchld.launcher import children, switches
from torchld.launcher.hook import Refused
from torchld.loader import policy, roots
from torchld.loader.plan import Plan, unseen_files, walk
from torchld.loader.search import Link, Search

if sys.platform == "win32":
    from torchld.binaries.pe import library_name
    from torchld.launcher import windows as linker
    from torchld.loader.windows import dll_folders, host
    from torchld.loader.windows.search import WindowsSearch as SystemSearch
else:
    from torchld.launcher import glibc as linker
    from torchld.loader.glibc import host, library_path
    from torchld.loader.glibc.search import GlibcSearch as SystemSearch

_NOT_FOUND = ": cannot open shared object file"

_lock = threading.RLock()
_roots: tuple[list[str], roots.Roots] | None = None  # With the sys.path that they came from.
_prepared_packages: set[str] = set()
_preload_errors: dict[str, str] = {}
_reported: set[str] = set()


def before_load(name: str) -> str:
    """Preload what a file will need. Returns what to open, as a bare name may be a locked file."""
    search = _search()
    is_path = bool(os.path.dirname(name))
    path = os.path.abspath(name) if is_path else _locked_copy(search, name)
    if path is None:
        return name
    if is_path and path in search.policy.cuda and linker.loaded(path) and search.roots.holds(path):
        return name  # Torch opens each of them again, by its path.
    if "torch" not in sys.modules and _needs_torch(search, path):
        switches.log(f"importing torch for {path}")
        importlib.import_module("torch")
    _serve(search, [path])
    return name if is_path else path


def catch_up() -> None:
    """Serve the files that were loaded before the launcher was active."""
    search = _search()
    mapped = linker.mapped_libraries()
    _object_to_foreign(search, [path for path in mapped if _is_foreign_cuda(search, path)])
    places = filter(None, map(search.roots.locate, mapped))
    _serve(search, [place.path for place in places])


def expose_dll_folders() -> None:
    """On Windows this cannot wait for a load, since native code asks for DLLs unseen."""
    _search()


def explain(path: str, error: Exception, check_command: str) -> None:
    """Add to the loader's error what it leaves out: who needs the library, and what to run."""
    global _roots
    search, text = _search(), str(error)
    if not (os.path.dirname(path) and search.header(path)):
        return
    _roots = None  # Whatever gets installed in answer to this error must be seen.
    if link := _culprit(search, list(walk(search, os.path.abspath(path), linker.loaded)), text):
        fault = "is in none of the locked wheels"
        for other, folder in search.passed_over.items():
            if not link.meant and os.path.basename(other) == link.name:
                fault = f"was not loaded because other users can write {folder}"
        if link.meant:
            why = _preload_errors.get(link.name, "it needs strategy env")
            fault = f"could not be preloaded ({why})"
        text += f"\ntorchld: {link.name}, needed by {search.roots.relative(link.needer)}, {fault}."
        text += f" Run `{check_command}` for the cause and the fix."
        error.args = (text, *error.args[1:])
        if isinstance(error, ImportError):
            error.msg = text


def _culprit(search: Search, links: list[Link], error: str) -> Link | None:
    if sys.platform == "win32":  # Windows names only the file that was asked for.
        lost = (link for link in links if not (link.meant or link.found))
        return next((link for link in lost if link.name not in search.policy.known_dlls), None)
    # glibc names the first library that it missed, but that one's preload may have failed for
    # want of another.
    name, by_name = error.partition(_NOT_FOUND)[0], {link.name: link for link in links}
    while (deeper := _preload_errors.get(name, "").partition(_NOT_FOUND)[0]) in by_name:
        by_name.pop(name, None)
        name = deeper
    return by_name.get(name)


def _search() -> Search:
    global _roots
    current = _roots
    if current is None or current[0] != sys.path:
        current = _roots = list(sys.path), roots.of_this_process()
        if sys.platform == "win32":
            dll_folders.expose(current[1])
    this_host = host.of_this_process()
    if switches.strict():
        this_host = this_host._replace(system_folders=host.system_folders)
    return SystemSearch(current[1], policy.of_this_process(), this_host)


def _locked_copy(search: Search, name: str) -> str | None:
    if sys.platform == "win32":
        name = library_name(name)
    if name in search.policy.host or not roots.is_library_name(name):
        return None
    if linker.loaded(name):
        return None
    # ctypes searches on behalf of the interpreter, which must also be of the library's machine.
    link = search.link((os.path.realpath(sys.executable),), name, thorough=True)
    if link.meant is None and link.found and name in search.policy.cuda:
        _object_to_foreign(search, [link.found], is_loaded=False)
    return link.meant


def _needs_torch(search: Search, path: str) -> bool:
    return any(
        link.astray and link.name in search.policy.torch
        for link in walk(search, path, linker.loaded, thorough=False)
    ) and not search.roots.relative(path).startswith("torch/")


def _serve(search: Search, paths: list[str]) -> None:
    already_there: list[str] = []

    @functools.cache
    def loaded(name: str) -> str | None:
        path = linker.loaded(name)
        if path and _is_foreign_cuda(search, path):
            already_there.append(path)
        return path

    with _lock:
        plan = Plan(search, loaded)
        for path in paths:
            plan.add(path)
        places = filter(None, map(search.roots.locate, paths))
        packages = sorted({place.package_folder for place in places} - _prepared_packages)
        if sys.platform == "win32":
            packages = []  # What native code loads unseen finds its DLLs in the exposed folders.
        helpers: list[str] = []
        for package in packages:
            libraries, programs = unseen_files(search, package)
            helpers += programs
            for library in libraries:
                plan.add_late(library)
        from_host = [*paths, *(link.found for link in plan.unlocked if link.found)]
        _object_to_foreign(
            search, [path for path in from_host if _is_foreign_cuda(search, path)], is_loaded=False
        )
        _apply(search, plan)
        _prepared_packages.update(packages)
        if sys.platform != "win32" and helpers and switches.exporting():
            folders = library_path.for_programs(search.roots, search.policy, helpers)
            children.prepend_library_path(folders)
            for folder in folders:
                switches.log(f"exported {folder} on LD_LIBRARY_PATH for helper programs")
    _object_to_foreign(search, already_there)


def _apply(search: Search, plan: Plan) -> None:
    if sys.platform == "win32":
        # With their folders added, even DLLs that import each other can be loaded.
        dll_folders.add(os.path.dirname(str(link.meant)) for link in plan.beyond_repair)
        plan.beyond_repair.clear()
    for link in plan.preloads:
        needer = search.roots.relative(link.needer)
        _forestall_current_directory(search, str(link.meant))
        if error := linker.preload(str(link.meant)):
            _preload_errors[link.name] = error
            switches.log(f"could not preload {link.meant} for {needer}: {error}")
            if link.found and not link.by_name and _is_foreign_cuda(search, link.found):
                _object_to_foreign(search, [link.found], is_loaded=False)
        else:
            instead = f"take {link.found}" if link.found else "miss it or take the host's"
            switches.log(f"preloaded {link.meant} for {needer}: the loader would {instead}")
    for link in plan.beyond_repair:
        switches.log(f"preloading cannot give {link.meant} to {link.needer}; try strategy env")
    for path, folder in search.passed_over.items():
        switches.log(f"passed over {path}: other users can write {folder}")
    for link in plan.unlocked:
        switches.log(f"no locked wheel has {link.name} for {link.needer}; left to the host")


def _forestall_current_directory(search: Search, path: str) -> None:
    """Load from the host what a preload's relative RPATH entry would seek in the current directory.

    With no preload, some earlier library would have brought those in first.
    """
    for link in walk(search, path, linker.loaded, thorough=False):
        headers = filter(None, map(search.header, link.chain))
        entries = (entry for header in headers for entry in header.rpath + header.runpath)
        if not link.meant and link.found and any(entry[:1] not in ("/", "$") for entry in entries):
            linker.preload(link.name)


def _is_foreign_cuda(search: Search, path: str) -> bool:
    if os.path.basename(path) not in search.policy.cuda or search.roots.holds(path):
        return False
    return not (sys.platform == "win32" and dll_folders.is_allowed(path))


def _object_to_foreign(search: Search, paths: list[str], *, is_loaded: bool = True) -> None:
    """Refuse the host's CUDA libraries in strict mode; else warn of one that got in first."""
    for path in paths:
        if switches.strict():
            raise Refused(f"torchld: TORCHLD_STRICT refuses {path}: it is not from a locked wheel")
        header = search.header(path)
        if not (is_loaded and header and header.soname) or path in _reported:
            continue
        _reported.add(path)
        if locked := search.public_copies(header.soname):
            warnings.warn(
                f"torchld was too late: {path} is already loaded, so {locked[0]} will not be used."
                " Start the launcher before anything loads CUDA, and check LD_PRELOAD.",
                RuntimeWarning,
                stacklevel=1,
            )


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


# A fork may catch the lock held by a thread that the child does not have.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_lock)
