"""Plans each load just before it happens, and applies the plan to this process."""

from __future__ import annotations

import os

from torchld import disk
from torchld.binaries.names import is_library_name
from torchld.launcher import failures, host_copies, process, switches
from torchld.launcher.linker import linker
from torchld.launcher.lock import lock
from torchld.loader import trust
from torchld.loader.plan import LoadPlan, Process, frameworks_linked, plan
from torchld.loader.policy import Framework
from torchld.loader.search import Link, Search
from torchld.standins import Record, cache

_kept: tuple[list[str], Search] | None = None  # With the import path that it is for.
_prepared_packages: set[str] = set()
_packages_with_programs_served: set[str] = set()
_failures: dict[str, str] = {}  # The error of each preload that failed, by the library's name.


class Prepared(Record):
    name: str  # What to open: a bare name may stand for a locked file.
    links: tuple[Link, ...]
    may_fail: bool


def before_load(name: str, caller: str | None = None) -> Prepared | None:
    """`caller` is the Python file that asks, if it does so through `ctypes`."""
    with lock:
        is_path = bool(os.path.dirname(name))
        search = current_search(disk.absolute(name) if is_path else "")
        path = disk.absolute(name) if is_path else _locked_copy(search, name, caller)
        if path is None:
            return None
        if is_path and not disk.exists(path) and (other := _in_another_root(search, path, caller)):
            path, is_path = other, False
        name = name if is_path else path
        if path in search.policy.cuda and search.roots.holds(path) and linker.loaded(path):
            return Prepared(name, (), False)  # Torch opens each of them again, by its path.
        first = _framework_to_import(search, path)
    if first:  # Outside the lock, since this may wait for another thread to finish that import.
        switches.log(f"importing {first.package} for {path}")
        __import__(first.package)
    with lock:
        applied = _serve(search, path)
    links = tuple(need.link for need in applied.needs if not need.link.by_name)
    is_lost = any(not (x.locked_path or x.taken_path) or x.name in _failures for x in links)
    return Prepared(name, links, is_lost or bool(applied.unreachable))


def catch_up() -> None:
    """Serve the files that were loaded before the launcher was active."""
    with lock:
        search, mapped = current_search(), linker.mapped_libraries()
        host_copies.reject_loaded_cuda(search, mapped)
        for place in filter(None, map(search.roots.locate, mapped)):
            _serve(search, place.path)


def after_failure(prepared: Prepared, error: Exception, check_command: str) -> None:
    """Add to the loader's error what it leaves out: who needs the library, and what to run."""
    global _kept
    with lock:
        search, text = current_search(), str(error)
        _kept = None  # Whatever gets installed in answer to this error must be seen.
        link = linker.culprit(search, prepared.links, text, _failures)
        if link:
            failures.amend(error, search, link, _failures.get(link.name), check_command)


def find_library(stem: str) -> str | None:
    with lock:
        return linker.find_library(current_search(), stem)


def current_search(path: str = "") -> Search:
    """It is kept between loads of installed files. The program may have just built any other."""
    global _kept
    with lock:
        import_path, policy, host = process.import_path_key(), process.policy(), linker.host()
        is_new = _kept is None or _kept[0] != import_path
        search = _kept[1] if _kept and not is_new else None
        is_installed = search and search.roots.locate(path) and search.offers.is_installed(path)
        if not (search and is_installed and search.policy is policy and search.host is host):
            search = process.SYSTEM.search(
                search.roots if search else process.roots(), policy, host
            )
        _kept = import_path, search
        if is_new:
            linker.serve_roots(search)
        return search


def _framework_to_import(search: Search, path: str) -> Framework | None:
    is_there = any(search.roots.merged(each.package) for each in search.policy.frameworks)
    if not is_there or search.policy.framework_holding(search.roots.relative(path)):
        return None
    linked = frameworks_linked(search, path, linker.loaded)
    return next((framework for framework, link in linked if link.needs_repair), None)


def _locked_copy(search: Search, name: str, caller: str | None) -> str | None:
    name = process.SYSTEM.file_name(name)
    if name in search.policy.host or not is_library_name(name) or linker.loaded(name):
        return None
    link = search.link((linker.requester(),), name, thorough=True, caller=caller)
    if link.locked_path is None:
        host_copies.reject_host_cuda(search, [link.loader_path])
        host_copies.tell_of_distrusted([link])
    return link.locked_path


def _in_another_root(search: Search, path: str, caller: str | None) -> str | None:
    """A package may build a path into `nvidia/`, say, as if the wheels were merged."""
    place = search.roots.enclosing(path)
    others = filter(disk.isfile, search.roots.merged(place.relative) if place else ())
    return next((x for x in others if not trust.exposed_folder(search.roots, x, caller)), None)


def _serve(search: Search, path: str) -> LoadPlan:
    seen: list[str | None] = []

    @cache
    def loaded(name: str) -> str | None:
        seen.append(linker.loaded(name))
        return seen[-1]

    made = plan(search, path, Process(loaded, _prepared_packages), "preload")
    host_copies.reject_host_cuda(search, [path, *(link.loader_path for link in made.unlocked)])
    host_copies.reject_strays(search, made)
    _apply(search, made)
    _prepared_packages.update(filter(None, [made.package]))
    host_copies.reject_loaded_cuda(search, seen)
    place = search.roots.locate(path)
    if place and place.package_folder not in _packages_with_programs_served:
        _packages_with_programs_served.add(place.package_folder)
        if switches.exporting():
            _serve_programs(search, place.package_folder)
    return made


def _apply(search: Search, made: LoadPlan) -> None:
    linker.add_folders(made.folders)
    linked = {need.link.name for need in made.needs if not need.link.by_name}
    pins = list(made.pins)
    for link in made.preloads:
        path, needer = link.locked_path or link.name, search.roots.relative(link.needer)
        _failures.pop(link.name, None)
        if error := linker.preload(path):
            _failures[link.name] = error
            switches.log(f"could not preload {path} for {needer}: {error}")
            if link.name in linked and link.is_hidden:
                pins.append(link)
            elif link.name in linked:
                host_copies.stand_aside(search, link, f"could not be preloaded ({error})")
        else:
            instead = f"take {link.taken_path}" if link.taken_path else "miss it"
            switches.log(f"preloaded {path} for {needer}: the loader would {instead}")
    if pins and (error := linker.pin(search, made.root, pins)):
        switches.tell(f"{made.root} may get another wheel's {pins[0].name}: {error}")
    for link, _ in made.needs if switches.logging() else ():
        if link.needs_repair and not link.needs_preload:
            needer = search.roots.relative(link.needer)
            switches.log(f"the search path has {link.locked_path} for {needer}")
    for link in made.unreachable:
        switches.log(f"preloading cannot give {link.locked_path} to {link.needer}")
        host_copies.stand_aside(search, link, 'cannot be preloaded (set strategy = "env")')
    host_copies.tell_of_distrusted(made.unlocked)
    for link in made.unlocked:
        switches.log(f"no locked wheel has {link.name} for {link.needer}; left to the host")


def _serve_programs(search: Search, package_folder: str) -> None:
    try:
        linker.serve_programs(search, package_folder)
    except ValueError as error:
        switches.log(f"the programs in {package_folder} are not served: {error}")
