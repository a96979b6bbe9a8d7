"""Takes back the time that the launcher, and one import root for each wheel, add to imports."""

from __future__ import annotations

import gc
import sys
from _frozen_importlib_external import FileFinder, SourceFileLoader

from torchld.runtime.model.roots import Roots

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FEWEST_ROOTS = 8
_FROZEN_BY_PYTHON = 1000  # 3.12 has a few hundred. A program's own `gc.freeze()` has thousands.


class _WheelFinder(FileFinder):
    """`importlib.invalidate_caches()` makes it an ordinary finder again."""

    stems: set[str]

    def find_spec(self, fullname: str, target: Any = None) -> Any:
        if fullname in self.stems or "." in fullname:
            return super().find_spec(fullname, target)
        return None

    def invalidate_caches(self) -> None:
        self.__class__ = FileFinder  # type: ignore[assignment]
        FileFinder.invalidate_caches(self)


def put_off_collections(roots: Roots) -> None:
    """A program that imports a wheel's module is still starting, and what it makes now will stay.

    Each full collection would go through all of it and free next to nothing. Freezing and thawing
    restarts the count towards the next one, and changes no setting. It takes no time unless the
    collector is incremental or free-threaded.
    """
    if sys.version_info >= (3, 14) or "t" in getattr(sys, "abiflags", ""):
        return
    if "create_module" in vars(SourceFileLoader):  # It was activated before.
        return
    wheels, real = tuple(roots.with_wheels), SourceFileLoader.create_module

    def create_module(self: Any, spec: Any) -> Any:
        is_counting = gc.get_count()[2] and gc.isenabled()
        is_ours = is_counting and str(getattr(spec, "origin", "")).startswith(wheels)
        if is_ours and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            gc.freeze()
            gc.unfreeze()
        return real(self, spec)

    SourceFileLoader.create_module = create_module  # type: ignore[method-assign]


def speed_up(roots: Roots) -> None:
    """For each top-level import, Python asks the disk about every root in turn.

    A root that holds one installed wheel does not change, so its listing can answer instead.
    """
    if sys.platform != "linux" or len(roots.with_wheels) < _FEWEST_ROOTS:
        return
    for root in roots.with_wheels:
        names = roots.names_in(root)
        if sum(name.endswith(".dist-info") for name in names) == 1:
            finder: Any = sys.path_importer_cache.get(root) or _finder_of(root)
            if type(finder) is FileFinder:
                vars(finder)["stems"] = {name.partition(".")[0] for name in names}
                finder.__class__ = _WheelFinder


def _finder_of(root: str) -> object:
    """As Python makes it when it first gets to that root."""
    for path_hook in sys.path_hooks:
        try:
            return sys.path_importer_cache.setdefault(root, path_hook(root))
        except ImportError:
            continue
    return None
