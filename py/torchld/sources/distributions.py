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
_MAX_PARENT_STEPS = 3  # A path in RECORD with more `..` than this leaves the environment.
# Files such as `libarrow.so.14-gdb.py` and `libssl.so.3.hmac` are only named after a library.
_NAMED_AFTER_A_LIBRARY = re.compile(r"\.so\.\d.*\.(?!so$)[a-z]+$")


@dataclass(frozen=True)
class Distribution:
    """An installed release of a project. Its metadata is read when it is first needed."""

    name: str
    version: str
    location: str  # Its dist-info folder, or its file in conda-meta.
    # Whether no other wheel shares its import root.
    has_own_root: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return f"{'conda package ' if self.is_conda else ''}{self.name} {self.version}"

    @property
    def is_conda(self) -> bool:
        """Whether this is a conda package, and not a wheel."""
        return self.location.endswith(".json")

    @property
    def pin(self) -> str:
        """The requirement for exactly this release, such as `numpy==1.26.4`."""
        return f"{self.name}=={self.version}"

    @cached_property
    def tags(self) -> list[tuple[str, ...]]:
        """The wheel's tags, each as (interpreter, ABI, platform), with one platform in each."""
        tags: list[tuple[str, ...]] = []
        for value in dist_info.header_values(self.location, "WHEEL", "Tag"):
            parts = value.strip().lower().split("-")
            if len(parts) == 3:
                interpreter, abi, platforms = parts
                tags += [(interpreter, abi, platform) for platform in platforms.split(".")]
        return tags

    @cached_property
    def platforms(self) -> list[Platform]:
        """The parsed platforms of those tags that are for Linux or Windows."""
        return list(filter(None, (parse(tag[2]) for tag in self.tags)))

    @property
    def promised_glibc(self) -> tuple[int, ...] | None:
        """The highest glibc version in the wheel's manylinux tags, or None if it has none."""
        return max((platform.glibc for platform in self.platforms if platform.glibc), default=None)

    @cached_property
    def oldest_abi3(self) -> tuple[int, int] | None:
        """The oldest Python that the wheel is for, if all its tags are for the stable ABI."""
        versions = []
        for interpreter, abi, _ in self.tags:
            match = re.match(r"cp3(\d{1,3})", interpreter)
            if abi != "abi3" or not match:
                return None
            versions.append((3, int(match[1])))
        return min(versions, default=None)

    @cached_property
    def extras(self) -> list[str]:
        """The names of the extras that its requirements mention."""
        requirements = dist_info.header_values(self.location, "METADATA", "Requires-Dist")
        return list(dict.fromkeys(map(canonicalize_name, _EXTRA.findall(" ".join(requirements)))))

    @property
    def is_editable(self) -> bool:
        """Whether it was installed as editable, as `pip install -e` does."""
        return re.search(r'"editable" *: *true', self._direct_url) is not None

    @property
    def is_from_a_folder(self) -> bool:
        """Whether it was installed from a local folder, and not from an index or a wheel file."""
        return '"dir_info"' in self._direct_url

    @property
    def _direct_url(self) -> str:
        return disk.read_text_or_empty(self.location, "direct_url.json")

    @cached_property
    def excluded(self) -> exclusions.Exclusions:
        """What `torchld layers` has left out on purpose, as the wheel's `EXCLUDED` file says."""
        text = disk.read_text_or_empty(self.location, exclusions.FILE_NAME)
        return exclusions.parse(text) if text else exclusions.Exclusions()

    @cached_property
    def _expected_libraries(self) -> dict[str, str | None]:
        """For each library that the wheel should have, its path on disk, or None if it is gone."""
        root = os.path.dirname(self.location)
        recorded = (row[0] for row in dist_info.native_records(self.location))
        libraries = {}
        for name in dict.fromkeys((*recorded, *self.excluded.files)):
            base_name = os.path.basename(name)
            if not is_library_name(base_name) or _NAMED_AFTER_A_LIBRARY.search(base_name):
                continue
            if os.path.isabs(name) or name.split("/").count("..") > _MAX_PARENT_STEPS:
                continue
            libraries[name] = dist_info.installed_path(root, name)
        return libraries

    @cached_property
    def missing_libraries(self) -> list[str]:
        """The libraries that the wheel should have but that are missing, as RECORD names them."""
        return [name for name, path in self._expected_libraries.items() if path is None]

    @cached_property
    def data_libraries(self) -> dict[str, str]:
        """The libraries that the wheel has installed outside its import root.

        Each path on disk maps to the name that the library would have below the prefix of a venv,
        such as `lib/libgmsh.so`.
        """
        root = os.path.dirname(self.location)
        base = folders.wheel_data_folder(root)
        paths = [path for path in self._expected_libraries.values() if path]
        if (
            base
            and os.path.basename(base) == "data"
            and disk.isdir(base)
            and not self.recorded_paths
        ):
            # Older releases of rules_python leave RECORD out, so list the data folder instead.
            files = folders.find_native_files(base).files
            paths = [path for path in files if is_library_name(os.path.basename(path))]
        prefixes = [f"{folder}{os.sep}" for folder in (base, folders.prefix_above(root)) if folder]
        found = {}
        for path in paths:
            prefix = next((folder for folder in prefixes if path.startswith(folder)), None)
            # PEX keeps a wheel's data in a hidden folder inside the import root.
            if prefix and (prefix.startswith(root) or not path.startswith(root + os.sep)):
                found[path] = path.removeprefix(prefix).replace(os.sep, "/")
        return found

    @cached_property
    def missing_library_paths(self) -> list[str]:
        """The paths at which the missing libraries should be."""
        root = os.path.dirname(self.location)
        return [os.path.normpath(os.path.join(root, name)) for name in self.missing_libraries]

    @cached_property
    def recorded_paths(self) -> frozenset[str]:
        """The paths in the wheel's RECORD, relative to its import root."""
        rows = disk.read_text_or_empty(self.location, "RECORD").splitlines()
        return frozenset(row.rsplit(",", 2)[0].strip('"') for row in rows)

    def may_own(self, path: str) -> bool:
        """Return whether a file in the wheel's import root may be the wheel's own.

        Any file may be, if the wheel has the root to itself or has no RECORD.
        """
        if self.has_own_root or not self.recorded_paths:
            return True
        relative = path[len(os.path.dirname(self.location)) + 1 :]
        return relative.replace(os.sep, "/") in self.recorded_paths

    @cached_property
    def metadata_damage(self) -> tuple[str, str] | None:
        """The name of a damaged file in the dist-info folder and what is wrong with it, if any."""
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
            if file == "RECORD" and _has_short_row(text):
                return file, "a row has fewer than three fields"
        return None

    def satisfies(self, requirement: Requirement) -> bool:
        """Return whether the version fits a requirement. An invalid version counts as fitting."""
        try:
            return requirement.specifier.contains(self.version, prereleases=True)
        except InvalidVersion:
            return True


def _has_short_row(record: str) -> bool:
    """Return whether the text of a RECORD has fewer than two commas for each row."""
    commas = record.count(",")
    line_count = record.count("\n") + (not record.endswith("\n"))
    # Blank lines are no rows. Counting those is slow, so it is done only if there is doubt.
    return commas < 2 * line_count and commas < 2 * sum(map(bool, record.split("\n")))
