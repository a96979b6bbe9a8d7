"""Works out `LD_LIBRARY_PATH`: for the `env` strategy, and for a package's helper programs."""

from __future__ import annotations

import os
from collections.abc import Iterable

from torchld.launcher import children
from torchld.loader.glibc import host
from torchld.loader.glibc.search import GlibcSearch
from torchld.loader.plan import Plan
from torchld.loader.policy import Policy
from torchld.loader.roots import Roots
from torchld.loader.search import Host


def for_programs(roots: Roots, policy: Policy, programs: Iterable[str]) -> list[str]:
    """The fewest folders that let these programs start as children of this process."""
    inherited = host.split_library_path(os.environ.get("LD_LIBRARY_PATH", ""))
    plan = Plan(GlibcSearch(roots, policy, Host(inherited)))
    for program in programs:
        plan.add(program)
    return _repaired_folders(plan)


def for_everything(roots: Roots, policy: Policy) -> list[str]:
    """The folders that put the locked libraries first for every native file in the roots."""
    foreign = host.split_library_path(children.users_library_path())
    search = GlibcSearch(roots, policy, Host(foreign))
    plan = Plan(search)
    cuda: list[str] = []
    for name, paths in roots.libraries.items():
        for path in paths:
            if roots.relative(path) not in policy.optional:
                plan.add_late(path, thorough=True)
        # Whether or not this host has a rival copy: the result may be used on one that does.
        if name in policy.cuda and search.header(paths[0]):
            safe = (path for path in search.public_copies(name) if search.is_safe(path, None))
            cuda += list(map(os.path.dirname, safe))[:1]
    return list(dict.fromkeys(_repaired_folders(plan) + cuda))


def _repaired_folders(plan: Plan) -> list[str]:
    links = plan.preloads + plan.beyond_repair
    return list(dict.fromkeys(os.path.dirname(link.meant) for link in links if link.meant))
