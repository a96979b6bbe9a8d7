"""Turns edits into a `pex3 lock update` command, and runs it on a copy of the lock."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from torchld.fix.edits import CannotRun, Edit
from torchld.fix.project_tool import Commands, ProjectCopy, ProjectTool
from torchld.sources.locks import pip_config
from torchld.sources.locks.pex_lock import PexLock


class PexTool(ProjectTool):
    """The relocker for a lock of pex."""

    name = "pex"
    file: PexLock

    def commands(self, edits: Sequence[Edit]) -> Commands:
        """Return one command, in which `-p` moves a pin and `-R` replaces a user's requirement."""
        declared = {str(canonicalize_name(item.name)): item for item in self.file.requirements}
        options = []
        # A lock does not record its indexes, and pex ignores pip's unless it is told otherwise.
        if pip_config.read_settings().keys() & {"index-url", "extra-index-url", "find-links"}:
            options.append("--use-pip-config")
        replaced_requirements = 0
        for edit in edits:
            old = declared.get(edit.project)
            if old and edit.version and not old.specifier.contains(edit.version, prereleases=True):
                new = edit.requirement
                new.extras = old.extras
                new.marker = old.marker
                options += ["-R", str(new)]
                replaced_requirements += 1
            else:
                options += ["-p", edit.text]
        if not edits:  # With no project named, pex would upgrade them all.
            locked = self.file.table["locked_resolves"][0]["locked_requirements"][0]
            options += ["-p", f"{locked['project_name']}=={locked['version']}"]
        lock = self._relative_path(Path(self.file.name))
        return Commands([["pex3", "lock", "update", *options, lock]], replaced_requirements)

    def _find_program(self) -> str:
        if not os.path.isfile(self.file.name):
            raise CannotRun("the lock is not a file")
        program = shutil.which("pex3")
        if program is None:
            raise CannotRun("pex3 is not on PATH")
        return os.path.abspath(program)

    def _prepare_copy(self, copy: ProjectCopy, edits: Sequence[Edit]) -> dict[str, str]:
        """Forbid builds in the copy of the lock, which is where pex reads those options."""
        no_builds = {"allow_builds": False, "allow_wheels": True, "only_builds": []}
        copy.write(Path(self.file.name), json.dumps(self.file.table | no_builds))
        return {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}

    def _read_new_lock(self, text: str, copy: ProjectCopy) -> PexLock:
        return PexLock(self.file.name, self.file.folder, text)
