"""Turns edits into Poetry commands, and runs them on a copy of the project."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchld.fix.edits import CannotRun, Edit, Obstacle
from torchld.fix.project_tool import Commands, ProjectCopy, ProjectTool
from torchld.sources.locks.files import read_toml
from torchld.sources.locks.poetry_lock import PoetryLock, convert_constraint

# Poetry has no option that forbids builds. It calls every backend through `pyproject_hooks`, in a
# Python that inherits PYTHONPATH, so this `sitecustomize` stops a backend before it is imported.
_NO_BUILDS = """
import os, sys
if any(name in os.environ for name in ("_PYPROJECT_HOOKS_BUILD_BACKEND", "PEP517_BUILD_BACKEND")):
    sys.stderr.write("torchld builds nothing from source.\\n")
    os._exit(1)
"""
# The keys of a dependency that `poetry add` takes as options of the same name.
_KEYS_WITH_OPTIONS = ("source", "python", "platform")


class PoetryDependency(NamedTuple):
    """One requirement that the `pyproject.toml` declares.

    `poetry add` replaces a declaration as a whole, so this has all the details that must be kept.
    """

    options: tuple[str, ...]  # Such as "--group=dev" and "--source=pytorch".
    constraint: str = "*"
    extras: Sequence[str] = ()
    marker: str = ""
    # It is a list of constraints. `poetry add` cannot write that, so `poetry update` is used.
    has_alternatives: bool = False

    def rules_out(self, edit: Edit) -> bool:
        """Tell whether the edit asks for one release, which the constraint does not allow."""
        version = edit.version
        if version is None:
            return False
        ranges = map(SpecifierSet, convert_constraint(self.constraint))
        return not any(allowed.contains(version, prereleases=True) for allowed in ranges)


class PoetryTool(ProjectTool):
    """The relocker for a `poetry.lock`."""

    name = "Poetry"
    file: PoetryLock

    def commands(self, edits: Sequence[Edit]) -> Commands:
        """Return a `poetry add` for each set of options, and a `poetry update` for the rest."""
        folder = self._relative_path(self.file.folder)
        poetry = ["poetry"]
        if folder != ".":
            poetry.append(f"--project={folder}")
        additions_by_options: dict[tuple[str, ...], list[str]] = {}
        updates = []
        replaced_requirements = 0
        for edit in edits:
            declared = list(self._find_declarations(edit.project))
            conflicting = [declaration for declaration in declared if declaration.rules_out(edit)]
            if conflicting:
                replaced_requirements += 1
            for declaration in self._declarations_to_write(edit, declared, conflicting):
                if declaration.has_alternatives:
                    updates.append(edit.project)
                else:
                    requirement = self._requirement_to_add(declaration, edit)
                    additions_by_options.setdefault(declaration.options, []).append(requirement)
        lines = [
            [*poetry, "add", "--lock", *options, *requirements]
            for options, requirements in additions_by_options.items()
        ]
        if updates:
            lines.append([*poetry, "update", "--lock", *updates])
        if not lines:
            lines.append([*poetry, "lock"])
        return Commands(lines, replaced_requirements)

    def _declarations_to_write(
        self, edit: Edit, declared: list[PoetryDependency], conflicting: list[PoetryDependency]
    ) -> list[PoetryDependency]:
        """Return the declarations that get the edit's release.

        Poetry cannot lock a release without declaring it, so there is always at least one. The
        first choice is those that conflict with the edit, then another existing one, then a new
        one. Within each choice, those in the install's own extra or group are preferred.
        """
        selection = self._selections(edit)[0]
        own_list: tuple[str, ...] = ()  # The option that chooses the install's extra or group.
        if selection.extras:
            own_list = (f"--optional={selection.extras[0]}",)
        elif selection.groups:
            own_list = (f"--group={selection.groups[0]}",)

        def in_own_list(declarations: list[PoetryDependency]) -> list[PoetryDependency]:
            return [item for item in declarations if not set(own_list).isdisjoint(item.options)]

        if conflicting:
            return in_own_list(conflicting) or conflicting
        if declared:
            return in_own_list(declared) or declared[:1]
        # Declare the project in the group, and with the marker, that the lock has for it.
        packages = _find_packages(self.file, edit.project)
        groups = packages[0]["groups"] if packages else ["main"]
        options = own_list
        if not options and "main" not in groups:
            options = (f"--group={groups[0]}",)
        marker = packages[0].get("markers") if len(packages) == 1 else ""
        if not isinstance(marker, str) or "extra" in marker:
            marker = ""
        return [PoetryDependency(options, marker=marker)]

    def _requirement_to_add(self, declaration: PoetryDependency, edit: Edit) -> str:
        """Return the argument of `poetry add`. It keeps the declaration's extras and marker."""
        extras = ",".join(sorted({*declaration.extras, *edit.requirement.extras}))
        name = f"{edit.project}[{extras}]" if extras else edit.project
        has_source = any(option.startswith("--source=") for option in declaration.options)
        if edit.version and not has_source:
            # Leave out a label such as `+cpu`, since Poetry searches its usual sources for this.
            text = f"{name}=={edit.version.public}"
        else:
            text = f"{name}{edit.requirement.specifier}"
        if declaration.marker:
            return f"{text}; {declaration.marker}"
        if edit.is_addition:
            return self._new_requirement(edit._replace(text=text))
        return text

    def _find_declarations(self, name: str) -> Iterator[PoetryDependency]:
        """Yield each declaration of a project, in the standard tables or in `tool.poetry`."""
        pyproject = self.file.pyproject
        project = pyproject.get("project", {})
        poetry = pyproject.get("tool", {}).get("poetry", {})

        # The main group, with the extras.
        standard_lists: dict[tuple[str, ...], Any] = {(): project.get("dependencies", ())}
        for extra, lines in project.get("optional-dependencies", {}).items():
            standard_lists[(f"--optional={extra}",)] = lines
        options: tuple[str, ...] = ()
        for extra, members in poetry.get("extras", {}).items():
            if any(canonicalize_name(member) == name for member in members):
                options = (f"--optional={extra}",)
                break
        entry = _find_entry(poetry.get("dependencies", {}), name)
        yield from _declarations_in_group(name, standard_lists, entry, options)

        # The other groups.
        standard_groups = pyproject.get("dependency-groups", {})
        poetry_groups = {
            group: table.get("dependencies", {}) for group, table in poetry.get("group", {}).items()
        }
        poetry_groups.setdefault("dev", poetry.get("dev-dependencies", {}))
        for group in dict.fromkeys((*standard_groups, *poetry_groups)):
            options = (f"--group={group}",)
            standard_lists = {options: standard_groups.get(group, ())}
            entry = _find_entry(poetry_groups.get(group, {}), name)
            yield from _declarations_in_group(name, standard_lists, entry, options)

    def _find_program(self) -> str:
        if Path(self.file.name).name != "poetry.lock" or not self.file.pyproject:
            raise CannotRun("the lock is not the poetry.lock beside a pyproject.toml")
        program = shutil.which("poetry")
        if program is None:
            raise CannotRun("poetry is not on PATH")
        return os.path.abspath(program)

    def _prepare_copy(self, copy: ProjectCopy, edits: Sequence[Edit]) -> dict[str, str]:
        for name in ("pyproject.toml", "poetry.toml"):
            copy.add(self.file.folder / name)
        for package in self.file.packages:
            source = package.get("source", {})
            path = self.file.folder / source.get("url", "")
            if source.get("type") == "directory":
                copy.add(path / "pyproject.toml")
            elif source.get("type") == "file" and path.is_file():
                copy.link(path)
        guard_folder = copy.scratch / "guard"
        guard_folder.mkdir()
        (guard_folder / "sitecustomize.py").write_text(_NO_BUILDS, "utf-8")
        return {
            **os.environ,
            "PYTHONPATH": str(guard_folder),
            "POETRY_VIRTUALENVS_CREATE": "false",
            "POETRY_NO_INTERACTION": "1",
            "NO_COLOR": "1",
        }

    def _read_new_lock(self, text: str, copy: ProjectCopy) -> PoetryLock:
        """Read the new lock, and raise `Obstacle` if a project now comes from another index."""
        new_file = PoetryLock(self.file.name, self.file.folder, text)
        new_file.pyproject = read_toml(copy.path(self.file.folder / "pyproject.toml"))
        for name in {canonicalize_name(package["name"]) for package in self.file.packages}:
            old_sources = _source_names(self.file, name)
            new_sources = _source_names(new_file, name)
            if new_sources and new_sources != old_sources:
                raise Obstacle(f"`poetry add` would take {name} from another source.")
        return new_file


def _find_packages(file: PoetryLock, name: str) -> list[dict[str, Any]]:
    """Return the lock's entries for a project."""
    return [package for package in file.packages if canonicalize_name(package["name"]) == name]


def _source_names(file: PoetryLock, name: str) -> set[str]:
    """Return the names of the sources that the lock has a project from. PyPI's name is ""."""
    return {
        package.get("source", {}).get("reference", "") for package in _find_packages(file, name)
    }


def _find_entry(dependencies: dict[str, Any], name: str) -> Any:
    """Return a project's value in one of Poetry's tables of dependencies, or None."""
    for key, entry in dependencies.items():
        if canonicalize_name(key) == name:
            return entry
    return None


def _declarations_in_group(
    name: str,
    standard_lists: dict[tuple[str, ...], Any],
    entry: Any,
    entry_options: tuple[str, ...],
) -> Iterator[PoetryDependency]:
    """Yield a project's declarations in one group.

    `standard_lists` has the group's lists of standard requirements, each under the options that
    choose it. `entry` is the project's entry in Poetry's own table, and `entry_options` choose that
    table. If both name the project, the entry only adds to the requirement, such as its source.
    """
    details = entry if isinstance(entry, dict) else {}
    more_options = tuple(f"--{key}={details[key]}" for key in _KEYS_WITH_OPTIONS if key in details)
    if details.get("allow-prereleases"):
        more_options += ("--allow-prereleases",)
    is_in_standard_list = False
    for options, lines in standard_lists.items():
        for requirement in (Requirement(line) for line in lines if isinstance(line, str)):
            if canonicalize_name(requirement.name) == name:
                is_in_standard_list = True
                yield PoetryDependency(
                    options + more_options,
                    constraint=str(requirement.specifier) or "*",
                    extras=list(requirement.extras),
                    marker=str(requirement.marker or ""),
                )
    if entry is not None and not is_in_standard_list:
        yield PoetryDependency(
            entry_options + more_options,
            constraint=entry if isinstance(entry, str) else details.get("version", "*"),
            extras=details.get("extras", ()),
            marker=details.get("markers", ""),
            has_alternatives=isinstance(entry, list),
        )
