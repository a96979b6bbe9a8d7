"""Reads a `uv.lock`. uv itself says which packages are in an install."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchld.formats.text_files import parse_toml
from torchld.sources.locks import pylock
from torchld.sources.locks.lock_file import LockFile, command, text_of
from torchld.sources.locks.pins import Lock, Pin, Selection
from torchld.sources.locks.uv import Uv
from torchld.sources.locks.wanted import Wanted


class UvLock(LockFile):
    kind = "uv.lock"

    def _parse(self) -> None:
        self._table = table = parse_toml(self.text)
        self.requires_python = table.get("requires-python", "")
        self._manifest, packages = table.get("manifest", {}), table.get("package", ())
        tops = (x for x in packages if "." in map(x["source"].get, ("virtual", "editable")))
        self._top = next((each["name"] for each in tops), None)
        names = self._manifest.get("members", [self._top])
        members = [each for each in packages if each["name"] in names]
        extras = [x for each in members for x in each.get("optional-dependencies", {}).items()]
        groups = [x for each in members for x in each.get("dev-dependencies", {}).items()]
        groups += self._manifest.get("dependency-groups", {}).items()
        self.extras, self.groups = list(dict(extras)), list(dict(groups))
        needs = (*(x.get("dependencies", ()) for x in members), *(x for _, x in extras + groups))
        self._asked = frozenset(need["name"] for each in needs for need in each)
        project = self.folder / "pyproject.toml"
        self._is_in_project = Path(self.name).name == "uv.lock" and project.is_file()
        settings = parse_toml(text_of(project)) if self._is_in_project else {}
        default = settings.get("tool", {}).get("uv", {}).get("default-groups", ["dev"])
        self.default_groups = self.groups if default == "all" else default

    def _install(self, selection: Selection, wanted: Wanted) -> Lock:
        supported = self._table.get("supported-markers")
        if supported and not any(map(wanted.holds, supported)):
            return self._refused(f"is only for {' or '.join(supported)}")
        options = [f"--extra={each}" for each in selection.extras]
        options += [f"--group={each}" for each in selection.groups]
        options += [f"--no-group={each}" for each in self._rival_groups(selection)]
        with self._project() as folder:
            arguments = ("export", "--frozen", "--all-packages", "--format=pylock.toml", *options)
            exported = parse_toml(Uv(folder, wanted).output(self.name, *arguments))
        pins = pylock.pins(exported, self.name, self.folder, Selection(), wanted)
        return Lock(list(pins), asked=self._asked)

    def tool(self, lock: Lock, wanted: Wanted) -> Uv:
        return Uv(self.folder, wanted)

    def how_to_change(
        self, changed: Sequence[Pin], added: Sequence[Pin], required: Set[str]
    ) -> list[str]:
        new = [str(pin) for pin in added if pin.name not in required]
        steps = [command("uv", "add", "--frozen", *new)] * bool(new)
        moved = (word for pin in (*changed, *added) for word in ("-P", str(pin)))
        steps += [command("uv", "lock", *moved)]
        if own := [pin.name for pin in changed if pin.name in self._asked]:
            return [f"Let pyproject.toml allow that release of {', '.join(own)}, then run:", *steps]
        return ["Run:", *steps]

    def _rival_groups(self, selection: Selection) -> Iterator[str]:
        def is_chosen(item: dict[str, Any]) -> bool:
            return item.get("extra") in selection.extras or item.get("group") in selection.groups

        for items in self._table.get("conflicts", ()):
            others = (each for each in items if "group" in each and not is_chosen(each))
            yield from (each["group"] for each in others if any(map(is_chosen, items)))

    @contextmanager
    def _project(self) -> Iterator[Path]:
        """uv reads a lock only in its project. One that has none gets a bare project."""
        if self._is_in_project:
            yield self.folder
            return
        with tempfile.TemporaryDirectory(prefix="torchld-") as folder:
            own = f"[project]\nname = {json.dumps(self._top)}\nversion = '0'\n" * bool(self._top)
            Path(folder, "pyproject.toml").write_text(f"{own}[tool.uv.workspace]\n", "utf-8")
            Path(folder, "uv.lock").write_text(self.text, "utf-8")
            yield Path(folder)
