"""Turns edits into uv commands, and runs them on a copy of the project."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from torchld.fix import uv_copy
from torchld.fix.checked_locks import locked_versions
from torchld.fix.edits import CannotRun, Edit, Obstacle, exact_version
from torchld.fix.project_tool import Commands, ProjectCopy, ProjectTool
from torchld.sources.locks import uv
from torchld.sources.locks.files import read_toml
from torchld.sources.locks.pins import InstallSelection
from torchld.sources.locks.uv_lock import UvLock

# A lock can hold several releases or builds of a project, which uv calls forks. So there are three
# methods of making an edit. The option `-P` of `uv lock` is short for `--upgrade-package`.
_ALL_FORKS = "all forks"  # Use `-P` without a marker.
_ONE_FORK = "one fork"  # Use `-P` with the markers of one fork.
_DECLARE = "declare"  # Use `uv add` to pin the project in one extra or group.


class UvDependency(NamedTuple):
    """One requirement that a `pyproject.toml` declares."""

    place: InstallSelection  # The package, and the extra or group, whose list has the requirement.
    requirement: Requirement
    is_legacy_dev: bool = False  # It is in `tool.uv.dev-dependencies`.


class UvTool(ProjectTool):
    """The relocker for a `uv.lock`."""

    name = "uv"
    file: UvLock

    def methods(self, edit: Edit) -> Sequence[str]:
        forks = self._forks(edit)
        if len(forks) < 2 or edit.is_addition:
            return [_ALL_FORKS]
        releases = {Version(fork["version"]).public for fork in forks}
        if len(releases) > 1 and all("resolution-markers" in fork for fork in forks):
            return [_ONE_FORK, _ALL_FORKS, _DECLARE]
        return [_ALL_FORKS, _DECLARE]

    def commands(self, edits: Sequence[Edit]) -> Commands:
        """Return a `uv add` for each declaration that must be written, and then one `uv lock`."""
        folder = self._relative_path(self.file.folder)
        project = [f"--project={folder}"] if folder != "." or "UV_PROJECT" in os.environ else []
        lines: list[list[str]] = []
        upgrades: list[str] = []
        replaced_requirements = 0
        for edit in edits:
            for declaration in self._declarations_to_write(edit):
                lines.append(["uv", "add", *project, "--frozen", *self._add_arguments(declaration)])
            if any(_rules_out(declaration, edit) for declaration in self._affected_by(edit)):
                replaced_requirements += 1
            upgrades += self._upgrades(edit, edits)
        lock_command = ["uv", "lock", *project]
        for upgrade in dict.fromkeys(upgrades):
            lock_command += ["-P", upgrade]
        return Commands([*lines, lock_command], replaced_requirements)

    def _forks(self, edit: Edit) -> list[dict[str, Any]]:
        """Return the lock's entries for an edit's project."""
        return [
            package
            for package in self.file.table.get("package", ())
            if package["name"] == edit.project and "version" in package
        ]

    def _upgrades(self, edit: Edit, all_edits: Sequence[Edit]) -> Iterator[str]:
        """Yield the values of `-P` for an edit.

        `-P` lets every fork of the project move. So with `_ONE_FORK`, each fork that must stay gets
        a value too, which pins it to its old release.
        """
        if edit.is_addition or edit.method == _DECLARE:
            return
        if edit.method != _ONE_FORK:
            yield edit.project + _specifier_for_any_build(edit)
            return
        specifier_by_old_release = {}
        for other in all_edits:
            if other.project == edit.project:
                old = locked_versions(self._original[other.installs[0]]).get(other.project)
                if old:
                    specifier_by_old_release[Version(old).public] = _specifier_for_any_build(other)
        for fork in self._forks(edit):
            release = Version(fork["version"]).public
            specifier = specifier_by_old_release.get(release, f"=={release}")
            # `Marker` prints double quotes, which keeps the shell's quoting of the command simple.
            marker = Marker(" or ".join(fork["resolution-markers"]))
            yield f"{edit.project}{specifier}; {marker}"

    def _affected_by(self, edit: Edit) -> list[UvDependency]:
        """Return the declarations that must allow the edit's release."""
        declarations = [
            declaration
            for declaration in self._declarations
            if canonicalize_name(declaration.requirement.name) == edit.project
        ]
        if edit.method == _ALL_FORKS and not edit.is_addition:
            return declarations
        return [declaration for declaration in declarations if self._applies(declaration, edit)]

    def _applies(self, declaration: UvDependency, edit: Edit) -> bool:
        """Tell whether one of the edit's installs has a declaration's extra, group and marker."""
        place = declaration.place
        for install in edit.installs:
            selection = self._checker.requests[install].selection or InstallSelection()
            groups = set(selection.groups)
            for member in self.file.installed_members(selection):
                groups.update(member.default_groups)
            is_selected = set(place.extras) <= set(selection.extras) and set(place.groups) <= groups
            environment = self._checker.readers[install].environment
            if is_selected and environment.marker_applies(declaration.requirement.marker):
                return True
        return False

    def _declarations_to_write(self, edit: Edit) -> Iterator[UvDependency]:
        """Yield the declarations that `uv add` must write: replacements, and then new ones."""
        affected = self._affected_by(edit)
        conflicting = [declaration for declaration in affected if _rules_out(declaration, edit)]
        for declaration in conflicting:
            yield declaration._replace(requirement=_edited_requirement(declaration, edit))
        if edit.is_addition or (edit.method == _DECLARE and not conflicting):
            for selection in self._selections(edit):
                place = self._place_for(selection)
                existing = [declaration for declaration in affected if declaration.place == place]
                if existing:
                    yield UvDependency(place, _edited_requirement(existing[0], edit))
                else:
                    yield UvDependency(place, Requirement(self._new_requirement(edit)))

    def _place_for(self, selection: InstallSelection) -> InstallSelection:
        """Return the package, and the extra or group, that gets a new requirement of an install."""
        members = self.file.installed_members(selection)
        package = selection.package or self.file.root.name
        if not package and not selection.groups:
            # The workspace's root is no project, so it has no dependencies. Use a member's list.
            names = [member.name for member in members if member.name and member.dependencies]
            package = names[0] if names else ""
        groups = () if selection.extras else selection.groups[:1]
        return InstallSelection(selection.extras[:1], groups, package)

    def _add_arguments(self, declaration: UvDependency) -> list[str]:
        """Return the arguments with which `uv add` writes a declaration into its list."""
        extras, groups, package = declaration.place
        options = []
        if package and package != self.file.root.name:
            options.append(f"--package={package}")
        options += [f"--optional={extra}" for extra in extras]
        if declaration.is_legacy_dev:
            options.append("--dev")
        else:
            options += [f"--group={group}" for group in groups]
        return [*options, str(declaration.requirement)]

    @cached_property
    def _declarations(self) -> list[UvDependency]:
        """Every requirement in the `pyproject.toml` files of the workspace."""
        if not self.file.is_in_project:
            return []
        declarations = []
        members = {self.file.root.name: self.file.root, **self.file.members}
        for name, member in members.items():
            pyproject = read_toml(self.file.folder / member.folder / "pyproject.toml")
            project = pyproject.get("project", {})
            lists = {InstallSelection(package=name): project.get("dependencies", ())}
            for extra, lines in project.get("optional-dependencies", {}).items():
                lists[InstallSelection(extras=(canonicalize_name(extra),), package=name)] = lines
            for group, lines in pyproject.get("dependency-groups", {}).items():
                lists[InstallSelection(groups=(canonicalize_name(group),), package=name)] = lines
            for place, lines in lists.items():
                for line in lines:
                    if isinstance(line, str):  # Otherwise it includes another group.
                        declarations.append(UvDependency(place, Requirement(line)))
            dev_group = InstallSelection(groups=("dev",), package=name)
            for line in member.settings.get("dev-dependencies", ()):
                declarations.append(UvDependency(dev_group, Requirement(line), is_legacy_dev=True))
        return declarations

    def _find_program(self) -> str:
        if not self.file.is_in_project:
            raise CannotRun("the lock is not the uv.lock beside a pyproject.toml")
        return uv.find_program()

    def _prepare_copy(self, copy: ProjectCopy, edits: Sequence[Edit]) -> dict[str, str]:
        fetcher = self._checker.readers[0].fetcher
        assert fetcher
        variables = uv_copy.prepare(self.file, copy, {edit.project for edit in edits})
        return {**variables, "UV_CACHE_DIR": fetcher.uv.cache_folder}

    def _read_new_lock(self, text: str, copy: ProjectCopy) -> UvLock:
        # uv writes an absolute path for some local indexes. Point it back at the user's folder.
        new_file = UvLock(self.file.name, self.file.folder, text.replace(copy.root.as_posix(), ""))
        if moved := uv_copy.find_moved_source_packages(self.file, new_file):
            raise Obstacle(f"It would move {moved[0]}, which only a build from source could judge.")
        return new_file


def _specifier_for_any_build(edit: Edit) -> str:
    """Return an edit's specifier without a label like `+cu128`, so each fork keeps its build."""
    return f"=={edit.version.public}" if edit.version else str(edit.requirement.specifier)


def _rules_out(declaration: UvDependency, edit: Edit) -> bool:
    """Tell whether a declaration conflicts with an edit, and so must be replaced.

    If the edit is a range, only a declaration that pins one release outside that range counts.
    """
    if edit.version:
        label = _local_label(declaration)
        version = f"{edit.version.public}{label}" if label else edit.version
        return not declaration.requirement.specifier.contains(version, prereleases=True)
    pinned = exact_version(declaration.requirement)
    return pinned is not None and not edit.requirement.specifier.contains(pinned, prereleases=True)


def _edited_requirement(declaration: UvDependency, edit: Edit) -> Requirement:
    """Return the declaration with the edit's release. It keeps its extras, marker and build."""
    old = declaration.requirement
    if edit.version:
        new = Requirement(f"{old.name}=={edit.version.public}{_local_label(declaration)}")
    else:
        new = edit.requirement
    new.extras = old.extras | edit.requirement.extras
    new.marker = old.marker
    return new


def _local_label(declaration: UvDependency) -> str:
    """Return "+cu128" for `torch==2.7.0+cu128`, or "" if the declaration pins no build."""
    pinned = exact_version(declaration.requirement)
    return f"+{pinned.local}" if pinned and pinned.local else ""
