"""One installed wheel or conda package, and what its metadata says."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from functools import cached_property

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from torchld.formats import exclusions
from torchld.formats.platforms import Platform, parse
from torchld.runtime import disk
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.model import dist_info, folders

_EXTRA = re.compile(r"""\bextra *== *["']([^"']*)""")
_DEPTH_IN_PREFIX = 3  # A row that climbs higher leaves the environment.
# Files such as `libarrow.so.14-gdb.py` and `libssl.so.3.hmac` are only named after a library.
_COMPANION = re.compile(r"\.so\.\d.*\.(?!so$)[a-z]+$")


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
        """The names of the extras that its requirements mention."""
        texts = dist_info.header_values(self.location, "METADATA", "Requires-Dist")
        return list(dict.fromkeys(map(canonicalize_name, _EXTRA.findall(" ".join(texts)))))

    @property
    def is_editable(self) -> bool:
        return re.search(r'"editable" *: *true', self._origin) is not None

    @property
    def is_from_a_folder(self) -> bool:
        return '"dir_info"' in self._origin

    @property
    def _origin(self) -> str:
        return disk.text_or_nothing(self.location, "direct_url.json")

    @cached_property
    def excluded(self) -> exclusions.Exclusions:
        text = disk.text_or_nothing(self.location, exclusions.FILE)
        return exclusions.parse(text) if text else exclusions.Exclusions()

    @cached_property
    def _libraries(self) -> dict[str, str | None]:
        """For each library that it should have, where that is on disk, or None if it is gone."""
        root = os.path.dirname(self.location)
        names = (row[0] for row in dist_info.native_records(self.location))
        return {
            name: dist_info.installed_path(root, name)
            for name in dict.fromkeys((*names, *self.excluded.files))
            if is_library_name(base := os.path.basename(name)) and not _COMPANION.search(base)
            if not (os.path.isabs(name) or name.split("/").count("..") > _DEPTH_IN_PREFIX)
        }

    @cached_property
    def pruned(self) -> list[str]:
        """The libraries that it should have, but that are not there."""
        return [name for name, path in self._libraries.items() if path is None]

    @cached_property
    def data_libraries(self) -> dict[str, str]:
        """The libraries that it has installed outside its import root, by their paths on disk.

        Each has the name that it would have below the prefix of a venv, such as `lib/libgmsh.so`.
        """
        root = os.path.dirname(self.location)
        base = folders.data_base(root)
        paths = [path for path in self._libraries.values() if path]
        if base and os.path.basename(base) == "data" and disk.isdir(base) and not self.recorded:
            files = folders.walk(base).files  # Older releases of rules_python leave RECORD out.
            paths = [path for path in files if is_library_name(os.path.basename(path))]
        prefixes = [f"{each}{os.sep}" for each in (base, folders.prefix_above(root)) if each]
        found = {}
        for path in paths:
            prefix = next((each for each in prefixes if path.startswith(each)), None)
            # PEX keeps a wheel's data in a hidden folder inside the import root.
            if prefix and (prefix.startswith(root) or not path.startswith(root + os.sep)):
                found[path] = path.removeprefix(prefix).replace(os.sep, "/")
        return found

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
