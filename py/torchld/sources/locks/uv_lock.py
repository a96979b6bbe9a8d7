"""Reads a `uv.lock`. uv itself says which packages are in an install, through `uv export`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchld.errors import InputError
from torchld.formats.text_files import parse_toml
from torchld.sources import overrides
from torchld.sources.locks import indexes, processes, pylock, uv_config
from torchld.sources.locks.files import read_toml, to_toml
from torchld.sources.locks.indexes import Indexes
from torchld.sources.locks.lock_file import LockFile, Restriction
from torchld.sources.locks.pins import InstallSelection, Pin, PinSet
from torchld.sources.locks.processes import ToolError
from torchld.sources.locks.target_environment import TargetEnvironment
from torchld.sources.locks.uv import Uv

_PACKAGE_HEADER = "\n[[packages]]\n"  # It starts each package in the output of `uv export`.
# The kind of `Restriction` under each key of the lock's `[manifest]`.
_RESTRICTION_KINDS = {"overrides": "override", "constraints": "constraint", "excludes": "exclusion"}


class WorkspaceMember(NamedTuple):
    """A project of the workspace. A root with no `[project]` table has the name "".

    Each dependency is as the lock records it: a name, or a table with the key `name`.
    """

    name: str
    folder: str  # Relative to the lock's folder.
    dependencies: list[Any]
    extras: dict[str, list[Any]]  # The dependencies of each extra.
    groups: dict[str, list[Any]]  # The dependencies of each group.
    settings: dict[str, Any]  # Its `[tool.uv]` table, if its `pyproject.toml` is available.

    @property
    def default_groups(self) -> list[str]:
        """The groups that `uv sync` installs without being asked."""
        configured = self.settings.get("default-groups", ["dev"])
        if configured == "all":
            return list(self.groups)
        names = set(map(canonicalize_name, configured))
        return [group for group in self.groups if group in names]


class UvLock(LockFile):
    """A `uv.lock`, together with the `pyproject.toml` files of its workspace if they are there."""

    format_name = "uv.lock"
    members: dict[str, WorkspaceMember]

    def _parse(self) -> None:
        self.table = parse_toml(self.text)
        self.requires_python = self.table.get("requires-python", "")
        manifest = self.table.get("manifest", {})
        has_pyproject = (self.folder / "pyproject.toml").is_file()
        # A lock under another name, such as an old copy, may not belong to the project beside it.
        self.is_in_project = Path(self.name).name == "uv.lock" and has_pyproject
        self.members = {}
        for package in self.table.get("package", ()):
            folder = package["source"].get("editable") or package["source"].get("virtual")
            if folder and (folder == "." or package["name"] in manifest.get("members", ())):
                self.members[package["name"]] = self._read_member(package["name"], folder, package)
        self.root = self._find_root(manifest)
        self.overrides = tuple(overrides.from_uv(manifest))
        self.restrictions = [
            Restriction(kind, parse_requirement_entry(entry))
            for key, kind in _RESTRICTION_KINDS.items()
            for entry in manifest.get(key, ())
            if isinstance(entry, str) or "name" in entry
        ]

    def _find_root(self, manifest: dict[str, Any]) -> WorkspaceMember:
        """Return the workspace's root. If that is not a project, it can still have groups."""
        for member in self.members.values():
            if member.folder == ".":
                return member
        groups = manifest.get("dependency-groups", {})
        return self._read_member("", ".", {"dev-dependencies": groups})

    def _read_member(self, name: str, folder: str, package: dict[str, Any]) -> WorkspaceMember:
        pyproject = read_toml(self.folder / folder / "pyproject.toml") if self.is_in_project else {}
        return WorkspaceMember(
            name,
            folder,
            dependencies=package.get("dependencies", []),
            extras=package.get("optional-dependencies", {}),
            groups=package.get("dev-dependencies", {}),
            settings=pyproject.get("tool", {}).get("uv", {}),
        )

    def read_indexes(self) -> Indexes:
        member_folders = [self.folder / member.folder for member in self.members.values()]
        return indexes.read_uv_indexes(self.folder, member_folders if self.is_in_project else ())

    def list_selections(self, chosen: InstallSelection) -> list[InstallSelection]:
        """Return the installs to check, for the chosen member or else for the root and all members.

        If the user has chosen extras or groups, there is one install for each member that has them
        all. Otherwise each member gives its default install, and one for each extra and group.
        """
        members = self.members if self.root.name else {"": self.root, **self.members}
        if chosen.package:
            if chosen.package not in members:
                known = ", ".join(self.members)
                raise InputError(f"{self.name}: it has no package {chosen.package}. It has {known}")
            members = {chosen.package: members[chosen.package]}
        selections = []
        root_first = sorted(members.values(), key=lambda member: member is not self.root)
        for member in root_first:
            package = "" if member is self.root else member.name
            if chosen.extras or chosen.groups:
                has_extras = all(extra in member.extras for extra in chosen.extras)
                has_groups = all(group in member.groups for group in chosen.groups)
                if has_extras and has_groups:
                    selections.append(chosen._replace(package=package))
                continue
            selections.append(InstallSelection(package=package))
            for extra in member.extras:
                selections.append(InstallSelection(extras=(extra,), package=package))
            for group in member.groups:
                if group not in member.default_groups:
                    selections.append(InstallSelection(groups=(group,), package=package))
        if selections:
            return selections
        # No one member has all that was chosen. The base class reports a name that none has.
        all_extras = (extra for member in members.values() for extra in member.extras)
        all_groups = (group for member in members.values() for group in member.groups)
        self.extras = list(dict.fromkeys(all_extras))
        self.groups = list(dict.fromkeys(all_groups))
        return super().list_selections(chosen._replace(package=""))

    def installed_members(self, selection: InstallSelection) -> list[WorkspaceMember]:
        """Return the members that `uv sync` installs for a selection.

        If the root is not a project, that is every member, except those that are declared to
        conflict with another.
        """
        if selection.package or self.root.name:
            return [self.members[selection.package or self.root.name]]
        conflicting = {
            item["package"] for item in self._conflict_items() if item.keys() == {"package"}
        }
        others = (member for member in self.members.values() if member.name not in conflicting)
        return [self.root, *others]

    def _read_each_install(
        self, selections: Sequence[InstallSelection], environment: TargetEnvironment
    ) -> list[PinSet]:
        """Export the installs in parallel. Selections with the same packages share one export."""
        markers = self.table.get("supported-markers")
        if markers and not any(environment.marker_applies(marker) for marker in markers):
            return [self._uninstallable(f"is only for {' or '.join(markers)}")] * len(selections)
        keys = [self._export_key(selection) for selection in selections]
        selection_by_key = dict(zip(keys, selections))
        with processes.thread_pool(os.cpu_count()) as pool:
            exports = dict(zip(selection_by_key, pool.map(self._export, selection_by_key.values())))

        @cache  # Most packages have the same text in every export, so each is parsed only once.
        def parse_package(package_text: str) -> list[Pin]:
            return self._parse_exported_package(package_text, environment)

        requested = self._list_requested_projects()
        pin_sets = []
        for key in keys:
            _, *package_texts = exports[key].split(_PACKAGE_HEADER)
            pins = [pin for text in package_texts for pin in parse_package(text)]
            pin_sets.append(PinSet(pins, requested))
        return pin_sets

    def _read_install(self, selection: InstallSelection, environment: TargetEnvironment) -> PinSet:
        return self._read_each_install([selection], environment)[0]

    def _list_requested_projects(self) -> frozenset[str]:
        """Return the projects that any member requires directly, in any extra or group."""
        entries = []
        for member in (self.root, *self.members.values()):
            entries += member.dependencies
            for dependencies in (*member.extras.values(), *member.groups.values()):
                entries += dependencies
        return frozenset(entry if isinstance(entry, str) else entry["name"] for entry in entries)

    def _export_key(self, selection: InstallSelection) -> str:
        """Return a key that is equal for two selections only if their exports are the same.

        Two exports are the same if the selections have the same package and direct dependencies,
        and no declared conflict names one of their extras or groups.
        """
        if any(_is_selected(item, selection) for item in self._conflict_items()):
            return repr(selection)
        entries = []
        for member in self.installed_members(selection):
            entries += member.dependencies
            for extra in selection.extras:
                entries += member.extras.get(extra, [])
            for group in selection.groups:
                entries += member.groups.get(group, [])
        return repr((selection.package, sorted({repr(entry) for entry in entries})))

    def _export(self, selection: InstallSelection) -> str:
        """Run `uv export`, and return one install as the text of a `pylock.toml`."""
        members = self.installed_members(selection)
        member_names = [member.name for member in members if member.name]
        if self.members and not member_names:  # Each member conflicts with another.
            return ""
        default_groups = {group for member in members for group in member.default_groups}
        default_groups -= set(self._conflicting_groups(selection))
        arguments = ["export", "--frozen", "--format=pylock.toml", "--no-default-groups"]
        arguments += (f"--extra={extra}" for extra in selection.extras)
        arguments += (f"--group={group}" for group in sorted({*selection.groups, *default_groups}))
        is_whole_workspace = not members[0].name and len(member_names) == len(self.members)
        if not is_whole_workspace:
            arguments += (f"--package={name}" for name in member_names)
        runner = Uv(Indexes({}), cache_folder="cache")  # A frozen export needs no index.
        try:
            return runner.run(*arguments, files={**self._stub_workspace(), "uv.lock": self.text})
        except ToolError as error:
            raise InputError(f"{self.name}: uv cannot read it: {error.reason}") from error

    def _stub_workspace(self) -> dict[str, str]:
        """Return the `pyproject.toml` files of a stand-in workspace, by their relative paths.

        uv reads a lock only inside a project. The stand-in has the names of the members, extras and
        groups, and none of the user's settings.
        """
        files = {}
        others = (member for member in self.members.values() if member is not self.root)
        for number, member in enumerate((self.root, *others)):
            table: dict[str, Any] = {"dependency-groups": {group: [] for group in member.groups}}
            if member.name:
                table["project"] = {
                    "name": member.name,
                    "version": "0",
                    "optional-dependencies": {extra: [] for extra in member.extras},
                }
            if member is self.root:
                table["tool"] = {"uv": {"workspace": {"members": ["members/*"]}}}
            folder = "." if member is self.root else f"members/{number}"
            files[f"{folder}/pyproject.toml"] = to_toml(table)
        return files

    def _parse_exported_package(self, text: str, environment: TargetEnvironment) -> list[Pin]:
        """Return the pin for one package of an export, or no pin if its marker does not apply."""
        table = parse_toml(_PACKAGE_HEADER + text)
        pins = []
        for pin in pylock.read_pins(table, self.name, self.folder, InstallSelection(), environment):
            if pin.index_url:
                pin = pin._replace(index_url=uv_config.make_absolute(pin.index_url, self.folder))
            if "sdist" in table["packages"][0] and self._is_built_from_source(pin.name):
                pin = pin._replace(needs_build=True, may_omit_wheels=False, uninstallable_reason="")
            pins.append(pin)
        return pins

    def _is_built_from_source(self, project: str) -> bool:
        """Tell whether the root's settings make uv ignore a project's wheels."""
        no_binary = set(map(canonicalize_name, self.root.settings.get("no-binary-package", ())))
        return bool(self.root.settings.get("no-binary")) or project in no_binary

    def _conflict_items(self) -> Iterator[dict[str, Any]]:
        """Yield each extra, group or member that takes part in a declared conflict."""
        for conflict in self.table.get("conflicts", ()):
            yield from conflict

    def _conflicting_groups(self, selection: InstallSelection) -> Iterator[str]:
        """Yield the groups of each declared conflict that names a selected extra or group."""
        for conflict in self.table.get("conflicts", ()):
            if any(_is_selected(item, selection) for item in conflict):
                yield from (item["group"] for item in conflict if "group" in item)


def _is_selected(item: dict[str, Any], selection: InstallSelection) -> bool:
    """Tell whether one item of a declared conflict is an extra or a group of the selection."""
    return item.get("extra") in selection.extras or item.get("group") in selection.groups


def parse_requirement_entry(entry: str | dict[str, Any]) -> Requirement:
    """Read a requirement as the lock records it, which is either a table or just a name."""
    if isinstance(entry, str):
        return Requirement(entry)
    extras = ",".join(entry.get("extras", ()))
    marker = f"; {entry['marker']}" if "marker" in entry else ""
    return Requirement(f"{entry['name']}[{extras}]{entry.get('specifier', '')}{marker}")
