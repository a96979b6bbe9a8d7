"""Decides which wheels' libraries may go to a file whose RPATH does not lead to them."""

from __future__ import annotations

from torchld.loader import dist_info, folders, owners
from torchld.loader.policy import Policy
from torchld.loader.roots import Place, Roots
from torchld.standins import cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


class Offers:
    """A library is one of three kinds, for the files that ask for it.

    - Private: its package keeps it for itself. Nobody else gets it.
    - Offered: it is there for others, so it beats the host's copy.
    - Any other is only a last resort, for a load that would fail without it.
    """

    def __init__(self, roots: Roots, policy: Policy) -> None:
        self._roots, self._policy = roots, policy
        self.owners = owners.Owners(roots)
        self._required_projects = cache(dist_info.required_projects)

    def is_private(self, path: str) -> bool:
        place = self._roots.locate(path)
        if place is None:
            return False
        if place.relative in self._policy.private:
            framework = self._policy.framework_holding(place.relative)
            return not (framework and path in framework.libraries)
        return path in self._policy.cuda and self._is_among_modules(place)

    def is_offered(self, path: str, askers: Sequence[str] = ()) -> bool:
        """By a wheel of libraries to everyone, and by any package to itself and its dependents."""
        place = self._roots.locate(path)
        if place is None or path in self._policy.cuda:
            return True
        is_for_everyone = self.is_installed(path) and not self._is_among_modules(place)
        return is_for_everyone or self._is_related(path, askers)

    def is_installed(self, path: str) -> bool:
        """By an installer or by Bazel. In a source tree a library may be just lying around."""
        place = self._roots.locate(path)
        return (
            not place or ".runfiles" in path or folders.has_wheels(self._roots.names_in(place.root))
        )

    def copies(self, name: str, askers: Sequence[str] = ()) -> list[str]:
        """The files of this name that are not private, the best one for the `askers` first."""
        # CUDA inside a package with code is private, so there is no need to walk those.
        index = self._roots.bare_libraries if name in self._policy.cuda else self._roots.libraries
        paths = [path for path in index.get(name, ()) if not self.is_private(path)]
        if len(paths) > 1:
            paths.sort(key=lambda p: (not self._is_related(p, askers), not self.is_offered(p)))
        return paths

    def _is_related(self, path: str, askers: Sequence[str]) -> bool:
        """Whether an asker is in the library's own package or wheel, or in one that requires it."""
        if any(same_package(self._roots, path, asker) for asker in askers):
            return True
        wheel = self.owners.dist_info(path)
        return wheel is not None and any(
            other == wheel or dist_info.name_and_version(wheel)[0] in self._required_projects(other)
            for other in filter(None, map(self.owners.dist_info, askers))
        )

    def _is_among_modules(self, place: Place) -> bool:
        """Whether a file is in a package with code of its own, and not in a wheel of libraries."""
        while relative := place.relative.rpartition("/")[0]:
            place = Place(place.root, relative)
            if folders.has_modules(self._roots.names_in(place.path)):
                return True
        return False


def same_package(roots: Roots, one: str, other: str) -> bool:
    places = roots.locate(one), roots.locate(other)
    return bool(places[0] and places[1] and places[0].package_folder == places[1].package_folder)
