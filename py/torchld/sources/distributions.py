"""One installed wheel or conda package, and what its metadata says."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from functools import cached_property

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from torchld.formats import exclusions
from torchld.formats.platforms import Platform, parse
from torchld.runtime import disk
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.model import dist_info, folders

_EXTRA = re.compile(r"""\bextra *== *["']([^"']*)""")
_DEPTH_IN_PREFIX = 3  # A row that climbs higher leaves the environment.


def _places(root: str, name: str) -> list[str]:
    """Where a row of a RECORD may lie. rules_python lists data as in a venv, but keeps it apart."""
    base = folders.data_base(root) if name.startswith("../") else None
    moved = [os.path.join(base, re.sub(r"^(\.\./)+", "", name))] if base else []
    return [os.path.join(root, name), *moved]


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str
    location: str  # Its dist-info folder, or its file in conda-meta.
    is_alone: bool = field(default=False, compare=False)  # It has its import root to itself.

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
        rows = [
            tag.strip().lower().split("-")
            for tag in dist_info.header_values(self.location, "WHEEL", "Tag")
        ]
        return [
            (*row[:2], platform) for row in rows if len(row) == 3 for platform in row[2].split(".")
        ]

    @cached_property
    def platforms(self) -> list[Platform]:
        """Those of its tags that name Linux or Windows."""
        return list(filter(None, (parse(tag[2]) for tag in self.tags)))

    @property
    def promised_glibc(self) -> tuple[int, ...] | None:
        return max((each.glibc for each in self.platforms if each.glibc), default=None)

    @cached_property
    def oldest_abi3(self) -> tuple[int, int] | None:
        """The oldest Python that it is for, if it keeps to the stable ABI."""
        tags = [
            re.match(r"cp(3)(\d{1,3})", each[0]) if each[1] == "abi3" else None
            for each in self.tags
        ]
        return min((int(m[1]), int(m[2])) for m in tags if m) if tags and all(tags) else None

    @cached_property
    def extras(self) -> list[str]:
        return list(dict.fromkeys(extra for _, extras in self._requirements for extra in extras))

    @cached_property
    def _requirements(self) -> list[tuple[str, list[str]]]:
        texts = dist_info.header_values(self.location, "METADATA", "Requires-Dist")
        return [(text, list(map(canonicalize_name, _EXTRA.findall(text)))) for text in texts]

    def requirements(self, extra: str) -> list[Requirement]:
        """Those that may apply with this extra, or with "". Most belong to other extras."""
        parsed = []
        for text, extras in self._requirements:
            if extras and canonicalize_name(extra) not in extras:
                continue
            try:
                parsed.append(Requirement(" ".join(text.split())))
            except (InvalidRequirement, RecursionError):
                continue  # Old wheels have such lines, and installers took them.
        return parsed

    @property
    def is_editable(self) -> bool:
        return re.search(r'"editable" *: *true', self._origin) is not None

    @property
    def is_from_a_folder(self) -> bool:
        return '"dir_info"' in self._origin

    @property
    def _origin(self) -> str:
        return disk.text_or_nothing(self.location, "direct_url.json")

    @property
    def installer(self) -> str:
        return disk.text_or_nothing(self.location, "INSTALLER").strip()

    @cached_property
    def excluded(self) -> exclusions.Exclusions:
        text = disk.text_or_nothing(self.location, exclusions.FILE)
        return exclusions.parse(text) if text else exclusions.Exclusions()

    @cached_property
    def pruned(self) -> list[str]:
        """The libraries that it should have, but that are not there."""
        root = os.path.dirname(self.location)
        names = (row[0] for row in dist_info.native_records(self.location))
        return [
            name
            for name in dict.fromkeys((*names, *self.excluded.files))
            if is_library_name(os.path.basename(name))
            and not (os.path.isabs(name) or name.split("/").count("..") > _DEPTH_IN_PREFIX)
            and not any(os.path.lexists(disk.noted(each)) for each in _places(root, name))
        ]

    @cached_property
    def pruned_paths(self) -> list[str]:
        root = os.path.dirname(self.location)
        return [os.path.normpath(os.path.join(root, name)) for name in self.pruned]

    @cached_property
    def recorded(self) -> frozenset[str]:
        """The paths in its RECORD, from its import root."""
        rows = disk.text_or_nothing(self.location, "RECORD").splitlines()
        return frozenset(row.rsplit(",", 2)[0].strip('"') for row in rows)

    def may_own(self, path: str) -> bool:
        if self.is_alone or not self.recorded:
            return True
        relative = path[len(os.path.dirname(self.location)) + 1 :]
        return relative.replace(os.sep, "/") in self.recorded

    @cached_property
    def damage(self) -> tuple[str, str] | None:
        """A file of its dist-info folder that cannot be trusted, and why."""
        for file in ("METADATA", "RECORD"):
            try:
                text = disk.read_text(self.location, file)
            except OSError as error:
                is_absent = not os.path.lexists(os.path.join(self.location, file))
                if is_absent and file == "RECORD":
                    continue  # rules_python leaves it out.
                return file, str(error.strerror).lower()
            if not text or text.isspace():
                return file, "it is empty"
            if "\0" in text:
                return file, "it is not text"
            if file == "METADATA" and not (
                dist_info.header_values(self.location, file, "Name")
                and dist_info.header_values(self.location, file, "Version")
            ):
                return file, "it gives no name or no version"
            if file == "RECORD" and text.count(",") < 2 * sum(map(bool, text.split("\n"))):
                return file, "a row has fewer than three fields"
        return None

    def satisfies(self, requirement: Requirement) -> bool:
        try:
            return requirement.specifier.contains(self.version, prereleases=True)
        except InvalidVersion:
            return True
