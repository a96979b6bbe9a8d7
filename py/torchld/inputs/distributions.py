"""The installed wheels and conda packages: what they own, and what they ask for."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from torchld import disk
from torchld.errors import InputError
from torchld.loader import owners
from torchld.loader.roots import Roots, is_library_name


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str
    location: str  # Its dist-info folder, or its file in conda-meta.

    def __str__(self) -> str:
        return f"{'conda package ' if self.is_conda else ''}{self.name} {self.version}"

    @property
    def is_conda(self) -> bool:
        return self.location.endswith(".json")

    @property
    def pin(self) -> str:
        return f"{self.name}=={self.version}"

    @cached_property
    def tags(self) -> list[tuple[str, ...]]:
        """Each as (interpreter, ABI, platform)."""
        rows = [tag.strip().lower().split("-") for tag in self._field("WHEEL", "Tag")]
        return [
            (*row[:2], platform) for row in rows if len(row) == 3 for platform in row[2].split(".")
        ]

    @cached_property
    def requirements(self) -> list[Requirement]:
        parsed = []
        for text in self._field("METADATA", "Requires-Dist"):
            try:
                parsed.append(Requirement(" ".join(text.split())))
            except (InvalidRequirement, RecursionError):
                continue  # Old wheels have such lines, and installers took them.
        return parsed

    @property
    def installer(self) -> str:
        return self._text("INSTALLER").strip()

    @cached_property
    def pruned(self) -> list[str]:
        """The libraries that its RECORD lists, but that are not there."""
        root = os.path.dirname(self.location)
        names = (row[0] for row in owners.native_records(self.location))
        return [
            name
            for name in names
            if is_library_name(os.path.basename(name))
            and not os.path.lexists(disk.noted(os.path.join(root, name)))
        ]

    @cached_property
    def damage(self) -> tuple[str, str] | None:
        """A file of its dist-info folder that cannot be trusted, and why."""
        for file in ("METADATA", "RECORD"):
            try:
                text = owners.text_of(self.location, file)
            except OSError as error:
                is_absent = not os.path.lexists(os.path.join(self.location, file))
                if is_absent and file == "RECORD":
                    continue  # rules_python leaves it out.
                return file, str(error.strerror).lower()
            if "\0" in text or not text.strip():
                return file, "it is not text" if text.strip() else "it is empty"
            if file == "METADATA" and not (
                self._field(file, "Name") and self._field(file, "Version")
            ):
                return file, "it gives no name or no version"
            if file == "RECORD" and text.count(",") < 2 * len(list(filter(None, text.split("\n")))):
                return file, "a row has fewer than three fields"
        return None

    def satisfies(self, requirement: Requirement) -> bool:
        try:
            return requirement.specifier.contains(self.version, prereleases=True)
        except InvalidVersion:
            return True

    def _field(self, file: str, name: str) -> list[str]:
        head = self._text(file).partition("\n\n")[0]
        return re.findall(rf"(?im)^{name}:[ \t]*(.*(?:\n[ \t].*)*)", head)

    def _text(self, file: str) -> str:
        try:
            return owners.text_of(self.location, file)
        except OSError:
            return ""


class Catalog:
    def __init__(self, roots: Roots, conda_prefixes: Iterable[str]) -> None:
        self._roots = roots
        self._owners = owners.Owners()
        self._wheels = {
            info: Distribution(*owners.name_and_version(info), info)
            for root in roots.folders
            for info in owners.dist_infos(root)
        }
        self._conda = {path: owner for p in conda_prefixes for path, owner in _conda_files(p)}
        self._claimants: dict[str, list[Distribution]] = {}
        self._requirements: dict[Distribution, list[Requirement]] = {}
        self._by_name = {each.name: each for each in reversed(self._wheels.values())}

    def __iter__(self) -> Iterator[Distribution]:
        return (each for each in self._wheels.values() if not self.is_shadowed(each))

    def is_shadowed(self, distribution: Distribution | None) -> bool:
        """Whether an earlier import root has this project too, so that Python never gets here."""
        if distribution is None or distribution.location not in self._wheels:
            return False
        first = self._by_name[distribution.name]
        return os.path.dirname(first.location) != os.path.dirname(distribution.location)

    def named(self, name: str) -> Distribution | None:
        return self._by_name.get(canonicalize_name(name))

    def owner(self, path: str) -> Distribution | None:
        return next(iter(self.claimants(path)), None)

    def claimants(self, path: str) -> list[Distribution]:
        """Who installed a file there. If they disagree on its content, the one on disk is first."""
        if path not in self._claimants:
            self._claimants[path] = self._find_claimants(path)
        return self._claimants[path]

    def _find_claimants(self, path: str) -> list[Distribution]:
        if conda := self._conda.get(path):
            return [conda]
        place = self._roots.locate(path)
        if place is None:
            return []
        claims = self._owners.claims(place.path)
        if not claims:  # Merged wheels without RECORD files: go by the package's name.
            namesake = self.named(place.package.removesuffix(".libs"))
            return [namesake] if namesake and namesake.location.startswith(place.root) else []
        if len({claim.digest for claim in claims}) > 1:
            claims = sorted(claims, key=lambda claim: not _is_on_disk(claim, claims, path))
        else:
            claims = claims[:1]
        return [
            self._wheels.get(info) or Distribution(*owners.name_and_version(info), info)
            for info, _, _ in claims
        ]

    def requirements(self, of: Distribution, markers: Mapping[str, str]) -> list[Requirement]:
        """What a distribution asks for, also through the extras of others that it names.

        The markers must be the same in each call.
        """
        if of in self._requirements:
            return self._requirements[of]
        found = self._requirements[of] = []
        pending, done = [(of, "")], set()
        while pending:
            entry = distribution, extra = pending.pop(0)
            if entry in done:
                continue
            done.add(entry)
            for requirement in distribution.requirements:
                if _applies(requirement, {**markers, "extra": extra}):
                    found.append(requirement)
                    if other := self.named(requirement.name):
                        pending += [(other, each) for each in sorted(requirement.extras)]
        return found


def pin_of(requirement: Requirement) -> str:
    """A requirement as one would write it in a requirements file, without its marker."""
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}{requirement.specifier}"


def _applies(requirement: Requirement, markers: dict[str, str]) -> bool:
    try:
        return requirement.marker is None or requirement.marker.evaluate(markers)
    except (ValueError, KeyError, RecursionError):
        return False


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


def _conda_files(prefix: str) -> Iterator[tuple[str, Distribution]]:
    folder = os.path.join(prefix, "conda-meta")
    for file in (Path(folder, name) for name in disk.listdir(folder) if name.endswith(".json")):
        try:
            record = json.loads(owners.text_of(folder, file.name))
            package = Distribution(str(record["name"]), str(record["version"]), str(file))
            paths = (name.replace("\\", "/") for name in record.get("files", ()))
            names = [name for name in paths if is_library_name(name.rpartition("/")[2])]
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{file}: not a conda package record ({error!r})") from error
        yield from ((os.path.normpath(os.path.join(prefix, name)), package) for name in names)
