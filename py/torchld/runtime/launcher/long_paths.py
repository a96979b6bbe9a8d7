"""Speeds up loads when the launcher's search path is very long.

glibc tries every folder for every name, which is slow with hundreds of wheels. The launcher already
knows where each library is, so it can use the library's path instead.
"""

from __future__ import annotations

from torchld.runtime.launcher import refusals
from torchld.runtime.launcher.linker import linker
from torchld.runtime.model.load import LoadPlan
from torchld.runtime.model.search import Search
from torchld.runtime.model.walk import soname

# A path with more folders than this is long. A CUDA stack has about 20.
_MAX_SHORT_PATH_FOLDERS = 64


def loaded(search: Search, name: str) -> str | None:
    """Do as `linker.loaded` does, but on a long search path ask for the library by its path.

    Asking for a name that is not loaded would make glibc try every folder. Asking by path overlooks
    another copy with that name, but `open_by_path` notices such a copy later.
    """
    if _is_long(search):
        return linker.loaded(search.search_path.files.get(name, name))
    return linker.loaded(name)


def open_by_path(search: Search, plan: LoadPlan) -> None:
    """On a long search path, preload by their paths the libraries that a load would find there.

    A library is preloaded only if all its own dependencies are loaded, so that the outcome is the
    same as that of glibc's search.
    """
    if not _is_long(search):
        return
    for link, path in reversed(plan.dependencies):
        if path and link.on_search_path and not link.by_name:
            is_leaf = all(map(linker.loaded, search.needed(path)))
            if is_leaf and path == link.on_search_path and soname(search, path) == link.name:
                linker.preload(path)
            loaded_path = linker.loaded(link.name)
            if loaded_path and refusals.is_foreign(search, loaded_path, link.name):
                refusals.check_already_loaded(
                    search, link._replace(loader_path=loaded_path, on_search_path=None)
                )


def _is_long(search: Search) -> bool:
    return len(search.search_path.folders) > _MAX_SHORT_PATH_FOLDERS
