"""Recognises CUDA plugins: distributions such as onnxruntime-gpu and jax-cuda12-plugin.

A user locks such a distribution only to use the GPU. If its CUDA libraries are missing, it may
fall back to the CPU with no error, so the check must treat its CUDA files as required.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from torchld.graph.scopes import Scope
from torchld.runtime.model.search import Search
from torchld.sources.distributions import Distribution
from torchld.sources.native_files import NativeFiles

# Such a project is the GPU variant of another project, or a plugin for one, and its name says so.
_PLUGIN_NAME = re.compile(r".+-(gpu|cuda\d*x?|cu\d+)(-.*)?")


def is_plugin(distribution: Distribution) -> bool:
    """Tell whether a distribution's name marks it as a CUDA plugin. NVIDIA's own wheels are not."""
    name = distribution.name
    return not name.startswith("nvidia-") and bool(_PLUGIN_NAME.fullmatch(name))


def files_without_cuda(
    owner: Distribution, scopes: Sequence[Scope], search: Search, files: NativeFiles
) -> list[str]:
    """Return a plugin's files that link CUDA, if every one of them misses a CUDA library.

    The result is empty if at least one such file gets all its CUDA libraries, or if the
    distribution is not a plugin. Files that the policy lists as optional are ignored.
    """
    if not is_plugin(owner):
        return []
    policy = search.policy
    cuda_libraries: dict[str, set[str]] = {}  # By the path of the file that links them.
    for path in files.owned_by(owner):
        if policy.is_optional(search.roots.relative(path)):
            continue
        if names := {name for name in search.needed(path) if name in policy.cuda}:
            cuda_libraries[path] = names
    missing = {need.link.name for scope in scopes for need in scope.dependencies if need.is_missing}
    if all(names & missing for names in cuda_libraries.values()):
        return list(cuda_libraries)
    return []


def cuda_release_in_name(plugin: Distribution) -> int | None:
    """Return the major release of CUDA in a plugin's name, such as 12 for jax-cuda12-plugin."""
    match = re.search(r"-cu(?:da)?(\d\d)", plugin.name)
    return int(match[1]) if match else None
