"""Works out `LD_LIBRARY_PATH`: for the `env` strategy, and for a package's helper programs."""

from __future__ import annotations

import os

from torchld import disk
from torchld.loader import siblings, trust
from torchld.loader.glibc import offered
from torchld.loader.plan import Process, folders_of, plan
from torchld.loader.search import Link, Search


def for_everything(search: Search) -> tuple[list[str], dict[str, str]]:
    """See `System.folders`. The result may be used on a host that has other copies of CUDA."""
    roots, policy = search.roots, search.policy
    repairs: dict[str, Link] = {}
    distrusted: dict[str, str] = {}
    cuda = []
    for name, paths in roots.libraries.items():
        for path in (each for each in paths if roots.relative(each) not in policy.optional):
            for link in siblings.needs(search, path, lambda name: None, thorough=True):
                distrusted.update([link.distrusted] if link.distrusted else [])
                if link.needs_repair:
                    repairs.setdefault(link.name, link)
        for path in search.offers.copies(name) if name in policy.cuda else ():
            if folder := trust.exposed_folder(roots, path, None):
                distrusted[path] = folder
            elif search.header(path):
                cuda.append(os.path.dirname(path))
                break
    others = offered.search_path(roots, policy).folders
    return list(dict.fromkeys([*folders_of(repairs.values()), *cuda, *others])), distrusted


def for_program(search: Search, program: str) -> list[str]:
    """Entries that give a program its locked libraries, and mean nothing to any other program.

    glibc reads `$ORIGIN` here as the folder of the program that is starting. Each entry goes from
    there up two folders and down again by their names, so for other programs it leads nowhere.
    """
    home = os.path.dirname(disk.realpath(program))
    names = [name for name in home.split(os.sep)[-2:] if name]
    start = os.path.join("$ORIGIN", *[os.pardir] * len(names), *names)
    folders = plan(search, program, Process(), "env").folders
    return [os.path.join(start, os.path.relpath(folder, home)) for folder in folders]
