"""Reads the lock of PEX, which Pants writes too. It lists what each project requires."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence, Set
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchld.sources.locks.lock_file import LockFile, command
from torchld.sources.locks.pins import Lock, Pin, Selection
from torchld.sources.locks.wanted import File, Wanted, file_name

_SYSTEMS = {"Linux": "linux", "Windows": "windows"}


class PexLock(LockFile):
    kind = "lock of PEX or Pants"

    def _parse(self) -> None:
        self._table = table = json.loads(re.sub(r"(?m)^\s*//.*", "", self.text))
        self._asked = list(map(Requirement, table["requirements"]))
        # Such as "CPython>=3.9", of which any one must hold.
        self._pythons = [re.sub(r"^[A-Za-z][\w+\[\]-]*", "", x) for x in table["requires_python"]]
        self.requires_python = self._pythons[0] if len(self._pythons) == 1 else ""

    def _install(self, selection: Selection, wanted: Wanted) -> Lock:
        systems = self._table.get("target_systems")
        if systems and _SYSTEMS[wanted.markers["platform_system"]] not in systems:
            return self._refused(f"is only for {' and '.join(systems)}")
        if self._pythons and not any(map(wanted.allows, self._pythons)):
            return self._refused(f"requires Python {' or '.join(self._pythons)}")
        # A lock for several platforms has one resolve for each.
        resolves = (x for x in self._table["locked_resolves"] if wanted.holds(x.get("marker")))
        installs = [self._closure(each["locked_requirements"], wanted) for each in resolves]
        if not installs:
            return self._refused("has no resolve that fits")
        pins = min(installs, key=lambda pins: sum(bool(x.obstacle) or x.needs_build for x in pins))
        return Lock(pins, asked=frozenset(canonicalize_name(each.name) for each in self._asked))

    def how_to_change(
        self, changed: Sequence[Pin], added: Sequence[Pin], required: Set[str]
    ) -> list[str]:
        pins = (*changed, *(pin for pin in added if pin.name not in required))
        if self.text.lstrip().startswith("//") or os.path.exists(f"{self.name}.metadata"):
            lines = (f"  {each}" for each in pins)
            return ["Put these in the resolve, then run `pants generate-lockfiles`:", *lines]
        asked = {canonicalize_name(each.name) for each in self._asked}
        options = [("-R" if x.name in asked else "-p", str(x)) for x in pins]
        return ["Run:", command("pex3", "lock", "update", *sum(options, ()), self.name)]

    def _closure(self, locked: Sequence[dict[str, Any]], wanted: Wanted) -> list[Pin]:
        by_name = {canonicalize_name(each["project_name"]): each for each in locked}
        pending = [each for each in self._asked if wanted.holds(each.marker)]
        pins: dict[str, Pin] = {}
        seen = set()
        for requirement in pending:
            if (project := by_name.get(name := canonicalize_name(requirement.name))) is None:
                continue  # It was excluded. The check says what that costs.
            if name not in pins:
                pins[name] = self._pin(name, project, bool(requirement.url), wanted)
            for extra in (each for each in ("", *requirement.extras) if (name, each) not in seen):
                seen.add((name, extra))
                needs = map(Requirement, project["requires_dists"])
                pending += (each for each in needs if wanted.holds(each.marker, extra))
        return list(pins.values())

    def _pin(self, name: str, project: dict[str, Any], is_direct: bool, wanted: Wanted) -> Pin:
        files = []
        for each in project["artifacts"]:
            url = self.secrets.expanded(each["url"])
            source = url2pathname(urlsplit(url).path) if url.startswith("file:") else url
            files.append(File(file_name(url), source, (f"{each['algorithm']}:{each['hash']}",)))
        pin = Pin(self.name, name, project["version"], is_direct=is_direct)
        return wanted.with_best(pin, files, project.get("requires_python") or "")
