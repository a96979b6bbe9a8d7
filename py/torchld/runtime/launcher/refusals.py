"""Refuses a load that would take from the host a library that the lock has, or should have.

Each `check_*` function returns if the load may go ahead, and otherwise raises `log.Refused`.
"""

from __future__ import annotations

import os

from torchld.runtime import disk
from torchld.runtime.formats.names import fold_case
from torchld.runtime.launcher import failures, log, placeholders, switches
from torchld.runtime.launcher.linker import linker
from torchld.runtime.model.links import Link, requesting_files
from torchld.runtime.model.load import LoadPlan
from torchld.runtime.model.search import Search
from torchld.runtime.model.walk import soname, walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping


def check_before_preloads(search: Search, plan: LoadPlan, loaded: Mapping[str, str | None]) -> None:
    """Refuse a load whose plan shows that it would get a forbidden library of the host's.

    `loaded` has each name that the planner has asked the process about, with the file that is
    loaded under that name, or None.
    """
    check_strict_mode(search, [plan.file])
    for link in plan.unlocked:
        check_unlocked(search, link)
    files = [plan.file, *plan.added.values()]
    for name, path in loaded.items():
        if path and is_foreign(search, path, name):
            needed_by = next((file for file in files if name in search.needed(file)), None)
            if needed_by or (name in search.policy.cuda and name not in placeholders.causes):
                link = search.link((needed_by or plan.file,), name, thorough=False)
                check_already_loaded(search, link._replace(loader_path=path, on_search_path=None))
    for link in linker.find_foreign_parts(search):
        cause = "It is a part of another release than the locked one."
        if placeholders.keep_out(link.name, cause):
            continue
        paths = (plan.file, *(path for _, path in plan.dependencies if path))
        if part := next((path for path in paths if path in search.policy.families), None):
            fix = "To keep it out, mount /proc, or make XDG_CACHE_HOME writable."
            raise _refusal(search, link, f"{cause} {fix}", part)


def check_after_preloads(search: Search, plan: LoadPlan, errors: Mapping[str, str]) -> None:
    """Refuse a load if a locked library is still not loaded, and the host's would be taken.

    This examines the process itself, so it also catches a preload that has failed.
    """
    linked = plan.linked
    failed = [link for link in (*plan.preloads, *plan.stubs) if link.name in errors]
    for link in (*linked.values(), *failed):
        if not link.locked_path:
            continue
        taken = link.taken_path
        if not (taken and link.needs_preload and is_foreign(search, taken, link.name)):
            continue
        if (path := linker.loaded(link.name)) and not is_foreign(search, path, link.name):
            continue
        reason = failures.why_not_preloaded(search, link, errors.get(link.name))
        cause = f"The locked {link.locked_path} {reason}"
        if link.name in linked or (link.by_name and not _try_to_keep_out(search, link, cause)):
            raise _refusal(search, link, cause)


def _try_to_keep_out(search: Search, link: Link, cause: str) -> bool:
    """Try to keep a `dlopen` by name from getting the host's copy. Return whether it is safe.

    It is safe if the host's copy cannot load anyway. It is not safe if the file does ask for the
    library. If the name is only a guess, it is safe once some library has been loaded under that
    name, so this loads a placeholder if there is none.
    """
    if not _can_load(search, str(link.taken_path)):
        return True
    if search.is_asked_for(link):
        return False
    return bool(linker.loaded(link.name)) or placeholders.keep_out(link.name, cause)


def would_be_opened(search: Search, link: Link) -> bool:
    """Return whether a file does ask for a library by name, and the loader's copy would load.

    The caller knows that this copy is the wrong one. A native `dlopen` cannot be refused, so the
    load of the file that will call it must be refused instead.
    """
    return _can_load(search, str(link.taken_path)) and search.is_asked_for(link)


def _can_load(search: Search, path: str) -> bool:
    """Return whether the loader finds all the dependencies of a library.

    If the host's copy of a library lacks one, such as the driver, a `dlopen` of it just fails.
    """
    return all(link.taken_path for link in walk(search, path, linker.loaded))


def check_unlocked(search: Search, link: Link, caller: str | None = None) -> None:
    """Check whether the host may provide a dependency that no locked file provides."""
    if link.taken_path and is_foreign(search, link.taken_path, link.name):
        if search.is_refused(link, caller):
            raise _refusal(search, link, failures.why_not_locked(search, link, caller), caller)
        check_strict_mode(search, [link.taken_path])


def check_already_loaded(search: Search, link: Link, caller: str | None = None) -> None:
    """Check whether a file may use the host's copy of a library, which is already loaded."""
    if cause := placeholders.causes.get(link.name):
        unblocked = search.link(link.chain, link.name, thorough=False)
        raise _refusal(search, unblocked, cause, caller)
    locked = link.locked_path or next(iter(_shared_copies(search, link, caller)), None)
    if locked is None:
        check_unlocked(search, link, caller)
    elif search.sharing.must_be_used(locked) and not disk.same_file(locked, str(link.loader_path)):
        cause = (
            f"That file is loaded already, so the locked {locked} cannot be. Take it out of"
            " LD_PRELOAD, or start the launcher and this import before whatever loads it."
        )
        raise _refusal(search, link, cause, caller)


def _shared_copies(search: Search, link: Link, caller: str | None) -> list[str]:
    """Return the locked copies of a library that the requesters should get over the host's."""
    requesters = requesting_files(link.chain, caller)
    paths = search.roots.standalone_libraries.get(link.name, ())
    sharing = search.sharing
    return [
        path
        for path in paths
        if not sharing.is_private(path) and sharing.overrides_host(path, requesters)
    ]


def check_strict_mode(search: Search, paths: Iterable[str]) -> None:
    """Under TORCHLD_STRICT, refuse the host's CUDA even if no wheel has promised the library."""
    if not switches.strict():
        return
    for path in paths:
        if is_foreign(search, path, os.path.basename(path)) and _is_cuda(search, path):
            raise log.Refused(f"torchld: TORCHLD_STRICT refuses {path}: no locked wheel has it.")


def warn_if_too_late(search: Search, mapped: Iterable[str]) -> None:
    """Warn about each CUDA library of the host's that is loaded although the lock has a copy."""
    for path in mapped:
        if path not in search.policy.cuda:
            continue
        check_strict_mode(search, [path])
        name = soname(search, path) or ""
        if is_foreign(search, path, name) and (locked := search.sharing.copies(name)):
            import warnings

            warnings.warn(
                f"torchld was too late: {path} is already loaded, so a load that needs {locked[0]}"
                " will fail. Start the launcher before anything loads CUDA, and check LD_PRELOAD.",
                RuntimeWarning,
                stacklevel=1,
            )


def is_foreign(search: Search, path: str, name: str) -> bool:
    """Return whether a file is the host's, and neither the policy nor the user allows that."""
    return not (
        search.may_come_from_host(name) or search.roots.is_locked(path) or linker.is_allowed(path)
    )


def _refusal(search: Search, link: Link, cause: str, caller: str | None = None) -> log.Refused:
    """Return the exception that says which file of the host's was refused, and why."""
    needed_by = search.roots.relative(caller or link.needed_by)
    return log.Refused(
        f"torchld: {link.name}, needed by {needed_by}, would be the host's"
        f' {link.taken_path}. {cause} If you want the host\'s copy, add "{link.name}" to'
        " `host-libraries` in the settings, or to TORCHLD_HOST_LIBRARIES.",
        link.name,
    )


def _is_cuda(search: Search, path: str) -> bool:
    """Return whether a library is CUDA's.

    That is so if the policy lists it, or if a locked wheel of NVIDIA's has a library whose name is
    the same up to the first dot.
    """
    stem = fold_case(os.path.basename(path)).partition(".")[0]
    if path in search.policy.cuda:
        return True
    for name, copies in search.roots.standalone_libraries.items():
        if name.partition(".")[0] == stem:
            for copy in copies:
                place = search.roots.locate(copy)
                if place and place.package.startswith("nvidia"):
                    return True
    return False
