"""Lists the distributions of an install, and finds the one to which each file belongs."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from torchld.errors import InputError
from torchld.runtime import disk
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.model import dist_info, folders, owners
from torchld.runtime.model.roots import Roots
from torchld.sources.distributions import Distribution


class NamedFile(NamedTuple):
    """A file under the name that reports use, which does not depend on where it was unpacked."""

    name: str  # For a wheel's file, its path below the import root, such as "torch/lib/libc10.so".
    owner: Distribution | None

    def __str__(self) -> str:
        return f"{self.name} ({self.owner})" if self.owner else self.name


class Catalog:
    """The wheels and conda packages of an install.

    Iterating gives the wheels that Python can import, and so leaves out the shadowed ones.
    """

    def __init__(self, roots: Roots, conda_prefixes: Collection[str]) -> None:
        self._roots = roots
        self._owners = owners.Owners(roots)
        self._wheels: dict[str, Distribution] = {}  # By the dist-info folder.
        for infos in map(dist_info.find_dist_infos, roots.folders):
            for info in infos:
                name, version = dist_info.name_and_version(info)
                self._wheels[info] = Distribution(name, version, info, has_own_root=len(infos) == 1)
        conda = [entry for prefix in conda_prefixes for entry in _read_conda_packages(prefix)]
        self._conda_owners = {path: package for package, paths in conda for path in paths}
        self.conda_packages = {canonicalize_name(package.name) for package, _ in conda}
        self.has_conda = bool(conda_prefixes)
        # Reversed, so that the first wheel on the import path wins.
        self._by_name = {wheel.name: wheel for wheel in reversed(self._wheels.values())}
        self._in_use = [wheel for wheel in self._wheels.values() if not self.is_shadowed(wheel)]
        # These two are methods that remember their results.
        self.claimants = cache(self._find_claimants)
        self.user_code_entries = cache(self._find_users_entries)

    def __iter__(self) -> Iterator[Distribution]:
        return iter(self._in_use)

    @cached_property
    def excluded_libraries(self) -> set[str]:
        """The base names of the files that a program's layers leave out on purpose."""
        lists = ((*wheel.excluded.files, *wheel.excluded.libraries) for wheel in self)
        return {os.path.basename(name) for names in lists for name in names}

    @cached_property
    def data_libraries(self) -> dict[str, Distribution]:
        """The owner of each library that a wheel has installed outside its import root, by path."""
        return {path: wheel for wheel in reversed(self._in_use) for path in wheel.data_libraries}

    def shadowed(self) -> list[Distribution]:
        """Return the wheels that an earlier copy of the same project hides."""
        return list(filter(self.is_shadowed, self._wheels.values()))

    def is_shadowed(self, distribution: Distribution | None) -> bool:
        """Return whether an earlier import root has this project too, so Python never gets here."""
        if distribution is None or distribution.location not in self._wheels:
            return False
        first = self._by_name[distribution.name]
        return os.path.dirname(first.location) != os.path.dirname(distribution.location)

    def is_from_conda(self, distribution: Distribution) -> bool:
        """Return whether a conda package holds this dist-info folder, whatever INSTALLER says."""
        return os.path.join(distribution.location, "METADATA") in self._conda_owners

    def _find_users_entries(self, root: str) -> frozenset[str]:
        """Return the names in an import root that no wheel has installed, and so are the user's.

        This is for a folder such as the one that `pip install --target` fills. The result is empty
        for a `site-packages`, where such names are not the user's code. It is also empty if a
        distribution has no RECORD, because its files cannot then be told from the user's.
        """
        names = self._roots.names_in(root)
        base = folders.wheel_data_folder(root)
        records = [
            disk.read_text_or_empty(info, "RECORD") for info in dist_info.find_dist_infos(root)
        ]
        if root.endswith("-packages") or (base and folders.is_prefix(base)):
            return frozenset()
        if not (records and all(records)) or any(name.endswith(".egg-info") for name in names):
            return frozenset()

        def is_recorded(name: str) -> bool:
            return any(f"{name}/" in record or f"{name}," in record for record in records)

        unrecorded = frozenset(name for name in names if not is_recorded(name))
        return unrecorded - {"__pycache__", ".prefix"}

    def is_user_code(self, path: str) -> bool:
        """Return whether a path lies in an import root, but belongs to none of its wheels."""
        place = self._roots.enclosing(path)
        return bool(place and place.package in self.user_code_entries(place.root))

    def find_distribution(self, name: str) -> Distribution | None:
        """Return the wheel of a project that comes first on the import path, if there is one."""
        return self._by_name.get(canonicalize_name(name))

    def find_owner(self, path: str) -> Distribution | None:
        """Return the distribution that has installed a file, or None if none has."""
        return next(iter(self.claimants(path)), None)

    def display_name(self, path: str) -> str:
        """Return a file's name in reports: its path below its import root, or below the prefix."""
        if owner := self.data_libraries.get(path):
            return owner.data_libraries[path]
        folder, name = os.path.split(path)
        if self._roots.data_root(path):
            return {"bin": "Library/bin/", "lib": "lib/"}.get(os.path.basename(folder), "") + name
        return self._roots.relative(path)

    def named_file(self, path: str) -> NamedFile:
        """Return a file's name in reports, together with its owner."""
        return NamedFile(self.display_name(path), self.find_owner(path))

    def _find_claimants(self, path: str) -> list[Distribution]:
        """Return the distributions that have installed a file.

        If their RECORD files agree about its content, only the first distribution is returned.
        Otherwise all are, and the one whose copy is on the disk comes first.
        """
        if owner := self._conda_owners.get(path) or self.data_libraries.get(path):
            return [owner]
        claims = self._owners.claims(path)
        name = os.path.basename(path)
        # The launcher's fast reader of RECORD skips Python files and most programs.
        is_settled = any(claim.digest or is_library_name(name) for claim in claims)
        place = None if is_settled else self._roots.locate(path)
        if place and (recorded := self._find_in_records(place.root, place.relative)):
            return [recorded]
        if len({claim.digest for claim in claims}) > 1:
            claims = sorted(claims, key=lambda claim: not _matches_file(claim, claims, path))
        else:
            claims = claims[:1]
        return [
            self._wheels.get(info) or Distribution(*dist_info.name_and_version(info), info)
            for info, _, _ in claims
        ]

    def _find_in_records(self, root: str, relative: str) -> Distribution | None:
        """Return the first wheel of an import root whose RECORD lists a path."""
        for wheel in self._wheels.values():
            if os.path.dirname(wheel.location) == root and relative in wheel.recorded_paths:
                return wheel
        return None


def _matches_file(claim: owners.Claim, rivals: list[owners.Claim], path: str) -> bool:
    """Return whether the file on the disk is the one that a row of RECORD describes.

    The size decides if all the rival rows give different sizes. Otherwise the file is hashed.
    """
    import base64

    from torchld.sources.hashing import hash_file

    if not (disk.isfile(path) and os.access(path, os.R_OK)):
        return False
    if len({rival.size for rival in rivals}) == len(rivals):
        return claim.size == str(os.path.getsize(path))
    digest = hash_file(path, ["sha256"])["sha256"]
    encoded = base64.urlsafe_b64encode(digest).decode().rstrip("=")
    return claim.digest == f"sha256={encoded}"


def _read_conda_packages(prefix: str) -> Iterator[tuple[Distribution, list[str]]]:
    """Yield each package of a prefix, with the paths of its libraries and METADATA files."""
    folder = os.path.join(prefix, "conda-meta")
    for file in (Path(folder, name) for name in disk.listdir(folder) if name.endswith(".json")):
        try:
            record = json.loads(disk.read_text(folder, file.name))
            package = Distribution(str(record["name"]), str(record["version"]), str(file))
            paths = (name.replace("\\", "/") for name in record.get("files", ()))
            names = [
                name
                for name in paths
                if is_library_name(name.rpartition("/")[2]) or name.endswith(".dist-info/METADATA")
            ]
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{file}: not a conda package record ({error!r})") from error
        yield package, [os.path.normpath(os.path.join(prefix, name)) for name in names]
