"""The distributions of an install, and which of them each file belongs to."""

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
    """A file as reports name it: the same wherever the wheels were unpacked."""

    name: str
    owner: Distribution | None

    def __str__(self) -> str:
        return f"{self.name} ({self.owner})" if self.owner else self.name


class Catalog:
    def __init__(self, roots: Roots, conda_prefixes: Collection[str]) -> None:
        self._roots = roots
        self._owners = owners.Owners(roots)
        self._wheels = {
            info: Distribution(*dist_info.name_and_version(info), info, len(infos) == 1)
            for infos in map(dist_info.folders_in, roots.folders)
            for info in infos
        }
        conda = [each for prefix in conda_prefixes for each in _conda_packages(prefix)]
        self._conda = {path: package for package, paths in conda for path in paths}
        self.conda_packages = {canonicalize_name(package.name) for package, _ in conda}
        self.has_conda = bool(conda_prefixes)
        self._by_name = {each.name: each for each in reversed(self._wheels.values())}
        self._in_use = [each for each in self._wheels.values() if not self.is_shadowed(each)]
        # Who installed a file. If they disagree on its content, the one on disk is first.
        self.claimants = cache(self._claimants)
        self.users_entries = cache(self._users_entries)

    def __iter__(self) -> Iterator[Distribution]:
        return iter(self._in_use)

    @cached_property
    def excluded_libraries(self) -> set[str]:
        """The names of the files that a program's layers leave out on purpose."""
        lists = ((*each.excluded.files, *each.excluded.libraries) for each in self)
        return {os.path.basename(name) for names in lists for name in names}

    @cached_property
    def data_libraries(self) -> dict[str, Distribution]:
        """The libraries that wheels have installed outside their import roots, with each owner."""
        return {path: each for each in reversed(self._in_use) for path in each.data_libraries}

    def shadowed(self) -> list[Distribution]:
        return list(filter(self.is_shadowed, self._wheels.values()))

    def is_shadowed(self, distribution: Distribution | None) -> bool:
        """Whether an earlier import root has this project too, so that Python never gets here."""
        if distribution is None or distribution.location not in self._wheels:
            return False
        first = self._by_name[distribution.name]
        return os.path.dirname(first.location) != os.path.dirname(distribution.location)

    def is_from_conda(self, distribution: Distribution) -> bool:
        """Tell whether a conda package holds this dist-info folder, whatever its INSTALLER says."""
        return os.path.join(distribution.location, "METADATA") in self._conda

    def _users_entries(self, root: str) -> frozenset[str]:
        """Return the names in an import root that no wheel has installed, and so are the user's.

        That is for a folder such as `pip install --target` fills. In a venv, they are Python's.
        """
        names, base = self._roots.names_in(root), folders.data_base(root)
        records = [disk.text_or_nothing(each, "RECORD") for each in dist_info.folders_in(root)]
        is_site = root.endswith("-packages") or (base and folders.is_prefix(base))
        if is_site or not (records and all(records)) or any(x.endswith(".egg-info") for x in names):
            return frozenset()
        unlisted = (x for x in names if not any(f"{x}/" in r or f"{x}," in r for r in records))
        return frozenset(x for x in unlisted if x not in ("__pycache__", ".prefix"))

    def is_users(self, path: str) -> bool:
        """Tell whether a path lies in an import root, but belongs to none of its wheels."""
        place = self._roots.enclosing(path)
        return bool(place and place.package in self.users_entries(place.root))

    def named(self, name: str) -> Distribution | None:
        return self._by_name.get(canonicalize_name(name))

    def owner(self, path: str) -> Distribution | None:
        return next(iter(self.claimants(path)), None)

    def name(self, path: str) -> str:
        """A file's path below its import root, or below the prefix."""
        if owner := self.data_libraries.get(path):
            return owner.data_libraries[path]
        folder, name = os.path.split(path)
        if self._roots.data_root(path):
            return {"bin": "Library/bin/", "lib": "lib/"}.get(os.path.basename(folder), "") + name
        return self._roots.relative(path)

    def file(self, path: str) -> NamedFile:
        return NamedFile(self.name(path), self.owner(path))

    def _claimants(self, path: str) -> list[Distribution]:
        if owner := self._conda.get(path) or self.data_libraries.get(path):
            return [owner]
        claims = self._owners.claims(path)
        name = os.path.basename(path)
        if not (claims and is_library_name(name)) and (place := self._roots.locate(path)):
            # The launcher's quick reading of RECORD passes over Python files and most programs.
            wheels = (x for x in self._wheels.values() if os.path.dirname(x.location) == place.root)
            recorded = next((each for each in wheels if place.relative in each.recorded), None)
            if recorded and not any(claim.digest for claim in claims):
                return [recorded]
        if len({claim.digest for claim in claims}) > 1:
            claims = sorted(claims, key=lambda claim: not _is_on_disk(claim, claims, path))
        else:
            claims = claims[:1]
        return [
            self._wheels.get(info) or Distribution(*dist_info.name_and_version(info), info)
            for info, _, _ in claims
        ]


def _is_on_disk(claim: owners.Claim, rivals: list[owners.Claim], path: str) -> bool:
    import base64
    import hashlib

    if not (disk.isfile(path) and os.access(path, os.R_OK)):
        return False
    if len({rival.size for rival in rivals}) == len(rivals):
        return claim.size == str(os.path.getsize(path))
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return claim.digest == "sha256=" + base64.urlsafe_b64encode(digest.digest()).decode().rstrip(
        "="
    )


def _conda_packages(prefix: str) -> Iterator[tuple[Distribution, list[str]]]:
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
