"""Plans each load just before it happens, and applies the plan to this process.

`hook.call` reaches the public functions by their names, and holds the lock while they run.
"""

from __future__ import annotations

import os

from torchld.runtime import disk
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.launcher import (
    compilers,
    failures,
    log,
    long_paths,
    process,
    refusals,
    switches,
)
from torchld.runtime.launcher.linker import linker
from torchld.runtime.model import folders, trust
from torchld.runtime.model.links import Link
from torchld.runtime.model.load import LoadPlan, ProcessState, find_linked_frameworks, plan_load
from torchld.runtime.model.policy import Framework
from torchld.runtime.model.search import Search
from torchld.runtime.model.walk import soname
from torchld.runtime.stdlib import Record

_prepared_packages: set[str] = set()  # The `LoadPlan.package` of each plan that was applied.
_seen_packages: set[str] = set()  # The folders of the packages from which a file has been loaded.
_errors: dict[str, str] = {}  # The error message of each failed preload, by the library's name.


class PreparedLoad(Record):
    """What `hook` needs to know about a load that the launcher has prepared."""

    name: str  # What to open. It differs from the requested name if another file is the right one.
    path: str  # The file that will be loaded.
    links: tuple[Link, ...] = ()  # Its dependencies, with which a failure is explained.
    # If set, the load is not prepared yet. Import this package, and then call `after_framework`.
    framework: str = ""


def prepare() -> None:
    """Do the work that need not wait for a load, such as exporting the CUDA toolkit."""
    compilers.export_toolkit(_search().roots, process.settings().toolkit)


def before_load(name: str, caller: str | None) -> PreparedLoad | None:
    """Prepare for the load of a library, given by its name or its path.

    Return None if the launcher has nothing to do with the load. `caller` is the Python file that
    asks, if it does so through `ctypes` or cffi.
    """
    search = _search()
    if folders.is_standard_module(name):
        return _prepare_load(search, name, name) if search.contested_names else None
    requested_path = disk.absolute(name) if os.path.dirname(name) else None
    if not (
        requested_path
        and search.roots.locate(requested_path)
        and search.sharing.is_installed(requested_path)
    ):
        search.forget_files()  # The program may have just built it.
    if requested_path:
        path = _resolve_path(search, requested_path, caller)
        name = name if path == requested_path else path
    elif link := _resolve_name(search, name, caller):
        path = str(link.wanted_path or link.loader_path)
        name = link.wanted_path or name
    else:
        return None
    if path in search.policy.cuda and search.roots.is_locked(path) and linker.loaded(path):
        # A loaded library needs no plan. This is common, as torch reopens each CUDA library.
        return PreparedLoad(name, path)
    if framework := _framework_to_import(search, path):
        return PreparedLoad(name, path, framework=framework.package)
    return _prepare_load(search, name, path)


def after_framework(prepared: PreparedLoad) -> PreparedLoad:
    """Finish preparing a load, now that its framework has been imported."""
    return _prepare_load(_search(), prepared.name, prepared.path)


def catch_up() -> None:
    """Plan for the files that were loaded before the launcher was active, and warn of any harm."""
    search, mapped = _search(), linker.mapped_libraries()
    refusals.warn_if_too_late(search, mapped)
    for place in filter(None, map(search.roots.locate, mapped)):
        try:
            _plan_and_apply(search, place.path)
        except log.Refused as refusal:  # It is too late to refuse that load.
            log.warn(str(refusal).removeprefix("torchld: "))


def after_failure(prepared: PreparedLoad, error: Exception, check_command: str) -> None:
    """Add to the loader's error what it leaves out: who needs the library, and what to run."""
    search = _search()
    process.invalidate_search()
    if link := linker.find_failed_dependency(search, prepared.links, str(error), _errors):
        failures.add_line(
            error, failures.explain_failure(search, link, _errors.get(link.name), check_command)
        )
        failures.add_line(error, failures.why_command(search, link.name))
    elif search.roots.is_locked(prepared.path) and failures.is_from_the_loader(error):
        # Windows names no library or symbol, so there the question is about the file itself.
        is_windows = os.name == "nt"
        question = search.roots.relative(prepared.path) if is_windows else str(error)
        failures.add_line(error, failures.why_command(search, question))


def explain_refusal(refusal: log.Refused) -> str:
    """Return the message of a refused load, which ends with the command that explains it."""
    if not refusal.library:
        return str(refusal)
    return f"{refusal}\n{failures.why_command(_search(), refusal.library)}"


def find_library(stem: str) -> str | None:
    """Return the locked library that `ctypes.util.find_library` should give, if any."""
    return linker.find_library(_search(), stem)


def _prepare_load(search: Search, name: str, path: str) -> PreparedLoad:
    return PreparedLoad(name, path, tuple(_plan_and_apply(search, path).linked.values()))


def _search() -> Search:
    """Return the search for this process, after letting the linker prepare for its roots."""
    search = process.search()
    linker.prepare_roots(search)
    return search


def _framework_to_import(search: Search, path: str) -> Framework | None:
    """Return the framework whose libraries a file links, and would miss without its import."""
    is_installed = any(
        search.roots.paths_in_all_roots(framework.package) for framework in search.policy.frameworks
    )
    if not is_installed or search.policy.framework_holding(search.roots.relative(path)):
        return None
    linked = find_linked_frameworks(search, path, linker.loaded)
    return next((framework for framework, link in linked if link.needs_repair), None)


def _resolve_name(search: Search, name: str, caller: str | None) -> Link | None:
    """Resolve a library that is requested by its name. Return None if no plan is needed."""
    name = process.SYSTEM.file_name(name)
    if not is_library_name(name) or (
        name in search.policy.host and name not in search.contested_names
    ):
        return None
    if loaded := linker.loaded(name):
        if refusals.is_foreign(search, loaded, name):
            link = Link((linker.requester(),), name, None, loaded, by_name=True)
            refusals.check_already_loaded(search, link, caller)
        return None
    link = search.link((linker.requester(),), name, thorough=True, caller=caller)
    if not link.locked_path:
        refusals.check_unlocked(search, link._replace(by_name=True), caller)
    return link if link.wanted_path or search.provider(link) else None


def _resolve_path(search: Search, path: str, caller: str | None) -> str:
    """Return the file to load for a path that Python code has requested.

    That is usually the same path. But a wheel may build a path as if the wheels were merged, or may
    go and look in the host's CUDA. It then gets the locked file instead.
    """
    if not caller:
        return path
    if (place := search.roots.enclosing(path)) and not disk.exists(path):
        others = filter(disk.isfile, search.roots.paths_in_all_roots(place.relative))
        return next(
            (
                other
                for other in others
                if not trust.find_untrusted_folder(search.roots, other, caller)
            ),
            path,
        )
    name = soname(search, path) if path in search.policy.cuda else None
    if name and refusals.is_foreign(search, path, name) and search.sharing.wheels_of([caller]):
        link = search.link((linker.requester(),), name, thorough=False, caller=caller)
        if link.locked_path:
            return link.locked_path
        refusals.check_unlocked(search, link._replace(loader_path=path, by_name=True), caller)
    return path


def _plan_and_apply(search: Search, path: str) -> LoadPlan:
    """Plan the load of a file, and apply the plan. Raises `log.Refused`.

    The first load from a package also sets up that package's helper programs, and XLA's compiler.
    """
    answers: dict[str, str | None] = {}

    def loaded(name: str) -> str | None:
        if name not in answers:
            answers[name] = long_paths.loaded(search, name)
        return answers[name]

    plan = plan_load(search, path, ProcessState(loaded, _prepared_packages), "launcher")
    try:
        refusals.check_before_preloads(search, plan, answers)
        _apply(search, plan)
        long_paths.open_by_path(search, plan)
        refusals.check_after_preloads(search, plan, _errors)
    except log.Refused:
        process.invalidate_search()
        raise
    if plan.package:
        _prepared_packages.add(plan.package)
    place = search.roots.locate(path)
    if place and place.package_folder not in _seen_packages:
        _seen_packages.add(place.package_folder)
        if place.relative in search.policy.xla:
            compilers.export_for_xla(search.roots, process.settings().toolkit)
        if switches.exporting():
            _prepare_programs(search, place.package_folder)
    return plan


def _apply(search: Search, plan: LoadPlan) -> None:
    """Make the repairs of a plan: add its folders, preload its libraries and load its stubs."""
    linker.add_folders(plan.folders)
    linked = plan.linked
    stubs = [link for link in plan.stubs if link.name in linked or link.locked_path]
    for link in plan.preloads:
        path = link.wanted_path or link.name
        needed_by = search.roots.relative(link.needed_by)
        _errors.pop(link.name, None)
        if error := linker.preload(path):
            _errors[link.name] = error
            log.debug(f"could not preload {path} for {needed_by}: {error}")
            if link.name in linked and link.on_search_path:
                stubs.append(link._replace(chain=linked[link.name].chain))
        else:
            instead = f"take {link.taken_path}" if link.taken_path else "miss it"
            log.debug(f"preloaded {path} for {needed_by}: the loader would {instead}")
    _load_with_stubs(search, plan.file, stubs)
    if switches.logging():
        _log_not_preloaded(search, plan)


def _load_with_stubs(search: Search, root: str, links: list[Link]) -> None:
    """Load `root` through RPATH stubs for `links`, if there are any.

    If that fails, try again without the libraries that `root` may never open. If it still fails,
    refuse the load, because Python would go on to load `root` with whatever the search path has.
    """
    if links and (error := linker.load_with_stubs(search, root, links)):
        kept = [
            link
            for link in links
            if link.is_hidden or not link.by_name or refusals.would_be_opened(search, link)
        ]
        if kept == links:
            raise log.Refused(error)
        _errors.update((link.name, error) for link in links if link not in kept)
        log.debug(f"could not load {root} with what it may never open: {error}")
        _load_with_stubs(search, root, kept)


def _log_not_preloaded(search: Search, plan: LoadPlan) -> None:
    """Log the dependencies for which the plan has no preload."""
    for link, _ in plan.dependencies:
        if link.needs_repair and not link.needs_preload:
            needed_by = search.roots.relative(link.needed_by)
            log.debug(f"the search path has {link.locked_path} for {needed_by}")
    for link in plan.unreachable:
        log.debug(f"preloading cannot give {link.wanted_path} to {link.needed_by}")
    for link in plan.unlocked:
        log.debug(f"no locked wheel has {link.name} for {link.needed_by}; left to the host")


def _prepare_programs(search: Search, package_folder: str) -> None:
    """Set up a package's helper programs, or warn if the library path cannot hold their folders."""
    try:
        linker.prepare_programs(search, package_folder)
    except ValueError as error:
        log.warn(f"the programs in {package_folder} may miss their locked libraries: {error}")
