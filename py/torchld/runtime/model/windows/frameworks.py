"""How a framework's import loads its DLLs, as its own `__init__.py` shows.

Torch up to 2.15 loads every DLL in its folder by itself, and tries again through PATH. From 2.16 it
only adds that folder and imports its module, after asking a finder for CUDA.
"""

from __future__ import annotations

import os

from torchld.runtime import disk
from torchld.runtime.model.policy import Framework, Patterns, Policy
from torchld.runtime.model.roots import Roots
from torchld.runtime.stdlib import cache

_EVERY_DLL = "*.dll"


def as_locked(policy: Policy, roots: Roots) -> Policy:
    """The policy for the releases that are in these roots."""
    frameworks, required = [], policy.required
    for framework in policy.frameworks:
        loads_all, names_finder = _read(framework, roots)
        if loads_all and not loads_every_dll(framework):
            glob = f"{framework.folder}/{_EVERY_DLL}"
            framework = framework._replace(loads=(glob, *framework.loads))
            required = Patterns((*required.globs, glob))
        has_finder = names_finder and any(map(disk.isdir, roots.merged(framework.finder)))
        frameworks.append(framework if has_finder else framework._replace(found=Patterns()))
    return policy._replace(frameworks=tuple(frameworks), required=required)


def loads_every_dll(framework: Framework) -> bool:
    """It does so through kernel32, where the launcher does not see it."""
    return f"{framework.folder}/{_EVERY_DLL}" in framework.loads


def _read(framework: Framework, roots: Roots) -> tuple[bool, bool]:
    for folder in roots.merged(framework.package):
        if disk.isfile(path := os.path.join(folder, "__init__.py")):
            return _read_file(folder, framework.finder, *disk.signature(path))
    return False, False


@cache
def _read_file(folder: str, finder: str, *_signature: int) -> tuple[bool, bool]:
    text = disk.text_or_nothing(folder, "__init__.py")
    loads_all = any(f"{quote}{_EVERY_DLL}{quote}" in text for quote in "\"'")
    return loads_all, bool(finder) and finder.replace("/", ".") in text
