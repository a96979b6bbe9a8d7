"""Tells the distributions that are locked only for their CUDA, and would settle for the CPU."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torchld.graph.scopes import Scope
from torchld.runtime.model.search import Search
from torchld.sources.distributions import Distribution
from torchld.sources.native_files import NativeFiles

# Such a project has a twin for the CPU, or is a plugin, and its name says so.
_NAME = re.compile(r".+-(gpu|cuda\d*x?|cu\d+)(-.*)?")


def is_plugin(distribution: Distribution) -> bool:
    return not distribution.name.startswith("nvidia-") and bool(_NAME.fullmatch(distribution.name))


def files_without_cuda(
    owner: Distribution, scopes: Sequence[Scope], search: Search, files: NativeFiles
) -> list[str]:
    """A plugin's files that link CUDA, if not one of them gets all of it."""
    if not is_plugin(owner):
        return []
    policy = search.policy
    wanted = {
        path: names
        for path in files.of(owner)
        if not policy.is_optional(search.roots.relative(path))
        if (names := {name for name in search.needed(path) if name in policy.cuda})
    }
    missing = {need.link.name for scope in scopes for need in scope.needs if need.is_missing}
    return list(wanted) if all(names & missing for names in wanted.values()) else []


def release(plugin: Distribution) -> int | None:
    """The major release of CUDA that its name shows."""
    match = re.search(r"-cu(?:da)?(\d\d)", plugin.name)
    return int(match[1]) if match else None
