"""Works out a lock's new pins with `uv pip compile`, where the lock's own tool cannot be run."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchld.checking.lock_checks import LockChecker
from torchld.errors import InputError
from torchld.fix import moves
from torchld.fix.checked_locks import CheckedLock, locked_versions
from torchld.fix.edits import Edit, Obstacle, Relocked, is_nvidia_project
from torchld.sources.locks.files import to_toml
from torchld.sources.locks.pins import Pin, PinSet
from torchld.sources.locks.processes import ToolError

# An override with this marker makes uv leave a project out.
_FALSE_MARKER = "sys_platform == 'none'"

# Returns the steps for the user, given the edits and the locks that they have led to.
DescribeSteps = Callable[[Sequence[Edit], Sequence[PinSet]], list[str]]


class Resolver:
    """A relocker that resolves each install on its own, starting from the install's pins."""

    def __init__(
        self, checker: LockChecker, original: CheckedLock, describe_steps: DescribeSteps
    ) -> None:
        self._checker = checker
        self._original = original
        self._describe_steps = describe_steps

    def methods(self, edit: Edit) -> Sequence[str]:
        return [""]

    def relock(self, edits: Sequence[Edit]) -> Relocked:
        """Resolve each install that an edit applies to, or each failing one if there is no edit."""
        locks = []
        for install, lock in enumerate(self._original.locks):
            own_edits = [edit for edit in edits if self._applies_to(edit, install)]
            if own_edits or (not edits and not self._original.installs[install].report.ok):
                locks.append(PinSet(self._resolve(install, own_edits), lock.requested))
            else:
                locks.append(lock)
        return Relocked(locks, self._describe_steps(edits, locks))

    def _applies_to(self, edit: Edit, install: int) -> bool:
        """Tell whether an edit changes an install.

        Installs that share a pin get it from one line of the lock, so it changes for all of them.
        """
        if install in edit.installs:
            return True
        # The defaults differ ("" and None), so two installs that both lack a project do not match.
        version = self._original.versions[install].get(edit.project, "")
        return version == self._original.versions[edit.installs[0]].get(edit.project)

    def _resolve(self, install: int, edits: Sequence[Edit]) -> list[Pin]:
        """Return an install's pins after the edits.

        uv keeps each other project at its release where it can. The frameworks are pinned as well,
        and may move only if there is no other solution.
        """
        pins = self._original.locks[install].pins
        edited = {edit.project for edit in edits}
        top_level = self._top_level_projects(install)
        for edit in edits:
            if edit.is_removal and edit.project in top_level:
                raise Obstacle(f"Only you can decide to do without {edit.project}.")

        carried_over = _unresolvable_pins(pins, edited)
        left_out = {pin.name for pin in carried_over if pin.name}
        left_out.update(edit.project for edit in edits if edit.is_removal)
        overrides = self._overrides_for_unmet_requirements(install, edited) if edits else {}
        overrides.update({name: f"{name}; {_FALSE_MARKER}" for name in left_out})

        requirements = [edit.text for edit in edits if not edit.is_removal]
        requirements += sorted(top_level - left_out)
        held_frameworks = moves.framework_names() - edited - left_out
        framework_pins = [str(pin) for pin in pins if pin.name in held_frameworks]
        try:
            versions = self._compile(install, framework_pins + requirements, overrides.values())
        except Obstacle:
            if not framework_pins:
                raise
            versions = self._compile(install, requirements, overrides.values())

        old_pins = {pin.name: pin for pin in pins}
        resolved = [
            _make_pin(name, version, old_pins.get(name), pins[0])
            for name, version in versions.items()
        ]
        return resolved + carried_over

    def _top_level_projects(self, install: int) -> set[str]:
        """Return the projects that the user may have asked for.

        Any other project stays in the lock only while one of these requires it.
        """
        checked = self._original.installs[install]
        requirements = [item for listed in checked.requirements.values() for item in listed]
        names = set(locked_versions(checked.lock))
        if checked.lock.requested is not None:
            required = {canonicalize_name(requirement.name) for requirement in requirements}
            return {
                name for name in names if name in checked.lock.requested or name not in required
            }
        # The lock does not record what the user has asked for. So count every project, except for
        # the CUDA wheels that another wheel pins exactly.
        pinned = {
            canonicalize_name(requirement.name)
            for requirement in requirements
            if "==" in str(requirement.specifier)
        }
        return {name for name in names if not (is_nvidia_project(name) and name in pinned)}

    def _overrides_for_unmet_requirements(
        self, install: int, edited: Collection[str]
    ) -> dict[str, str]:
        """Return overrides, by project, that leave unmet the requirements that cause no problem.

        The user may have left a wheel out, or have overridden a version range, on purpose. Without
        these overrides, uv would undo that.
        """
        involved: set[str | None] = set(edited)  # The projects that an edit or a problem is about.
        for problem in self._original.problems:
            if problem.install == install:
                involved.add(problem.fault.distribution)
                for move in moves.suggested_moves(problem.fault):
                    involved.update(moves.named_projects(move))
        versions = self._original.versions[install]
        host_libraries = self._checker.requests[install].settings.policy().host_libraries
        overrides = {}
        for dependent, requirements in self._original.installs[install].requirements.items():
            for requirement in requirements:
                name = str(canonicalize_name(requirement.name))
                version = versions.get(name)
                if version is None:
                    if name not in involved or name in host_libraries:
                        overrides[name] = f"{name}; {_FALSE_MARKER}"
                elif (
                    version
                    and not requirement.specifier.contains(version, prereleases=True)
                    and involved.isdisjoint([name, dependent])
                ):
                    overrides[name] = f"{name}=={version}"
        return overrides

    def _compile(
        self, install: int, requirements: Sequence[str], overrides: Collection[str]
    ) -> dict[str, str]:
        """Run `uv pip compile` for an install's target, and return each project's version."""
        fetcher = self._checker.readers[install].fetcher
        file = self._checker.requests[install].lock
        assert fetcher and file
        pins = self._original.locks[install].pins

        # Only a `pyproject.toml` can tie a project to the index that the lock has it from.
        urls = dict.fromkeys(pin.index_url for pin in pins if pin.index_url)
        index_by_url = {
            url: {"name": f"tied-{number}", **fetcher.uv.indexes.entry_for(url), "explicit": True}
            for number, url in enumerate(urls)
        }
        sources = {
            pin.name: {"index": index_by_url[pin.index_url]["name"]}
            for pin in pins
            if pin.index_url
        }
        pyproject = {
            "project": {"name": "torchld-fix", "version": "0", "dependencies": list(requirements)},
            "tool": {"uv": {"sources": sources, "index": list(index_by_url.values())}},
        }
        files = {
            "pyproject.toml": to_toml(pyproject),
            # uv keeps the releases that its output file has already, wherever it can.
            "pins.txt": "".join(f"{pin}\n" for pin in pins if pin.name and pin.version),
        }

        constraints = [item.requirement for item in file.restrictions if item.kind == "constraint"]
        settings = {
            "constraint-dependencies": [str(constraint) for constraint in constraints],
            "override-dependencies": list(overrides),
        }
        indexes = fetcher.uv.indexes.with_settings(settings)
        uv = replace(fetcher.uv, indexes=indexes)
        options = ["--output-file=pins.txt", "--no-header", "--no-annotate"]
        options += fetcher.index_client.target_options
        try:
            printed = uv.run("pip", "compile", "pyproject.toml", *options, files=files)
        except ToolError as error:
            if not error.is_conflict:
                raise InputError(f"{file.name}: {error}") from error
            raise Obstacle(f"uv finds no such lock: {error.short_reason}") from error
        rows = re.findall(r"(?m)^([\w.-]+)==(\S+)(?: ; (.*))?", printed)
        return {
            name: version
            for name, version, marker in rows
            if fetcher.environment.marker_applies(marker)
        }


def _unresolvable_pins(pins: Sequence[Pin], edited: Collection[str]) -> list[Pin]:
    """Return the pins that no edit names and that uv cannot resolve, which stay as they are."""
    unedited = [pin for pin in pins if pin.name not in edited]
    # The resolver cannot choose another release of these.
    found = [pin for pin in unedited if pin.is_direct or pin.needs_build]
    names = {pin.name for pin in found if pin.name}
    # A release with no wheel is a problem of its own, which a later step of the search fixes.
    return found + [pin for pin in unedited if pin.uninstallable_reason and pin.name not in names]


def _make_pin(name: str, version: str, old: Pin | None, any_pin: Pin) -> Pin:
    """Return the pin for a resolved release.

    An unchanged pin keeps its hashes, and a changed one keeps its index. A new project borrows its
    place in the lock file, which messages show, from `any_pin`.
    """
    if old is None:
        return Pin(any_pin.location, name, version, index_url="")
    if old.version and SpecifierSet(f"=={old.version}").contains(version, prereleases=True):
        return old
    return Pin(old.location, name, version, index_url=old.index_url)
