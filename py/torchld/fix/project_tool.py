"""The base of the relockers for uv, Poetry and pex, which run commands on a copy of the project."""

from __future__ import annotations

import os
import re
import shlex
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from torchld.checking.lock_checks import LockChecker
from torchld.fix.edits import CannotRun, Edit, Obstacle, Relocked, is_nvidia_project
from torchld.sources.locks import files, processes
from torchld.sources.locks.lock_file import LockFile
from torchld.sources.locks.pins import InstallSelection, PinSet
from torchld.sources.locks.processes import ToolError

_TIMEOUT_SECONDS = 600  # For one command.


class Commands(NamedTuple):
    """The command lines that make some edits."""

    lines: list[list[str]]
    replaced_requirements: int = 0  # How many of the user's own requirements the edits replace.


class ProjectCopy:
    """A scratch folder for copies of the project's files.

    The copy of `/a/b` is `ROOT/a/b`, so a relative path such as `../lib` still works.
    """

    def __init__(self, scratch: str) -> None:
        self.scratch = Path(scratch)
        self.root = self.scratch / "root"

    def path(self, original: Path) -> Path:
        """Return where a file's copy belongs, and create the folder for it."""
        copy = self.root.joinpath(*Path(os.path.abspath(original)).parts[1:])
        copy.parent.mkdir(parents=True, exist_ok=True)
        return copy

    def write(self, original: Path, text: str) -> None:
        """Write `text` as the copy of a file."""
        self.path(original).write_text(text, "utf-8")

    def add(self, original: Path) -> None:
        """Copy a text file, if it exists."""
        if original.is_file():
            self.write(original, files.read_text(original))

    def link(self, original: Path) -> None:
        """Make a wheel, or a folder of wheels, visible in the copy. No tool writes to those."""
        copy = self.path(original)
        if original.is_dir() and copy.is_dir() and not copy.is_symlink():
            for wheel in original.glob("*.whl"):
                self.link(wheel)
        elif original.exists() and not os.path.lexists(copy):
            copy.symlink_to(os.path.abspath(original), original.is_dir())


class ProjectTool(ABC):
    """A relocker that runs the same commands that the user will be given."""

    name: str  # The tool's name in messages.

    def __init__(self, file: LockFile, checker: LockChecker, original: Sequence[PinSet]) -> None:
        self.file = file
        self._checker = checker
        self._original = original  # The pins of each install, before any edit.

    def methods(self, edit: Edit) -> Sequence[str]:
        return [""]

    @abstractmethod
    def commands(self, edits: Sequence[Edit]) -> Commands:
        """Return the commands that make the edits. With no edit, they only lock again."""

    @abstractmethod
    def _find_program(self) -> str:
        """Return the path of the tool, or raise `CannotRun` if it or the project is missing."""

    @abstractmethod
    def _prepare_copy(self, copy: ProjectCopy, edits: Sequence[Edit]) -> dict[str, str]:
        """Copy the project's metadata, and return the environment variables for the tool.

        The two together must keep the tool from building anything from source.
        """

    @abstractmethod
    def _read_new_lock(self, text: str, copy: ProjectCopy) -> LockFile:
        """Read the lock that the commands have written, as if it had replaced the user's."""

    def relock(self, edits: Sequence[Edit]) -> Relocked:
        """Run the commands for the edits on a copy of the project, and return the new lock.

        Raise `Obstacle` if the tool cannot lock these edits. Raise `CannotRun` if it is missing, or
        cannot lock even the unchanged project.
        """
        for edit in edits:
            if edit.is_removal:
                raise Obstacle(f"Only you can decide to do without {edit.project}.")
        with self.file.wrap_errors():
            commands = self.commands(edits)
        try:
            file = self._run_on_copy(commands, edits)
        except ToolError as error:
            if self._failure_without_edits:
                raise CannotRun(self._failure_without_edits) from error
            asked = " and ".join(edit.text for edit in edits)
            raise Obstacle(f"{self.name} cannot lock {asked}: {self._explain(error)}") from error
        steps = ["Run:", *map(shlex.join, commands.lines)]
        return Relocked(self._checker.read(file), steps, commands.replaced_requirements)

    def _explain(self, error: ToolError) -> str:
        """Return the tool's error, followed by the user's restrictions on the projects it names.

        uv describes the user's constraints as if they were requirements, which hides their origin.
        """
        words = {canonicalize_name(word) for word in re.findall(r"[\w.-]+", error.reason)}
        explanation = error.short_reason
        for kind, requirement in self.file.restrictions:
            if canonicalize_name(requirement.name) in words:
                explanation += f" Your {kind} `{requirement}` is involved."
        return explanation

    @cached_property
    def _failure_without_edits(self) -> str:
        """Why the tool cannot lock even the unchanged project, or "" if it can."""
        try:
            self._run_on_copy(self.commands(()), ())
        except ToolError as error:
            reason = error.short_reason.rstrip(".")
            return f"{self.name} cannot lock a copy of the project without building ({reason})"
        return ""

    def _run_on_copy(self, commands: Commands, edits: Sequence[Edit]) -> LockFile:
        """Run the commands on a new copy of the project, and return the lock that they write."""
        program = self._find_program()
        lock_path = Path(self.file.name)
        with tempfile.TemporaryDirectory(prefix="torchld-") as scratch:
            copy = ProjectCopy(scratch)
            with self.file.wrap_errors():
                copy.write(lock_path, self.file.text)
                variables = self._prepare_copy(copy, edits)
            variables = {**variables, "TMPDIR": scratch, "TEMP": scratch, "TMP": scratch}
            working_folder = copy.path(Path())
            working_folder.mkdir(exist_ok=True)
            try:
                for _, *arguments in commands.lines:
                    command = [program, *arguments]
                    processes.run(
                        command, str(working_folder), variables, timeout_seconds=_TIMEOUT_SECONDS
                    )
            except ToolError as error:
                # Show the user's own paths, and not those of the copy.
                raise ToolError(self.name, error.reason.replace(str(copy.root), "")) from error
            return self._read_new_lock(files.read_text(copy.path(lock_path)), copy)

    def _relative_path(self, path: Path) -> str:
        """Return a path as a command names it. A relative path means the same in the copy."""
        try:
            return os.path.relpath(path)
        except ValueError as error:
            raise CannotRun("the lock is on another drive") from error

    def _selections(self, edit: Edit) -> list[InstallSelection]:
        """Return the package, extras and groups of each of an edit's installs, without repeats.

        If one install is a package with no extra or group, that package's other installs are left
        out. They get a requirement from the package's main list too.
        """
        requests = self._checker.requests
        selections = [
            requests[install].selection or InstallSelection() for install in edit.installs
        ]
        plain_packages = {item.package for item in selections if not (item.extras or item.groups)}
        merged = [
            InstallSelection(package=item.package) if item.package in plain_packages else item
            for item in selections
        ]
        return list(dict.fromkeys(merged))

    def _new_requirement(self, edit: Edit) -> str:
        """Return the requirement to declare for an edit whose project is not declared yet.

        NVIDIA's wheels get a marker, so that the lock still installs on macOS, which lacks them.
        """
        if is_nvidia_project(edit.project) and not edit.requirement.marker:
            return f'{edit.text}; sys_platform != "darwin"'
        return edit.text
