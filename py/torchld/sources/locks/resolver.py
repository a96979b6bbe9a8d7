"""Has uv resolve requirements from a lock's indexes, as near to the lock as it can."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from packaging.version import Version

from torchld.formats.text_files import parse_toml
from torchld.sources.locks import pylock
from torchld.sources.locks.lock_file import LockFile
from torchld.sources.locks.pins import Lock, Pin, Selection
from torchld.sources.locks.uv import Failed, Uv
from torchld.sources.locks.wanted import Wanted

_MOST_SERIES = 16
_NEVER = "sys_platform == 'none'"


class Resolver:
    def __init__(self, file: LockFile, lock: Lock, wanted: Wanted) -> None:
        self._file, self._lock, self._wanted = file, lock, wanted
        tool = file.tool(lock, wanted)
        self._uv, (self._options, self._variables) = Uv(tool.folder, wanted), tool.for_uv()

    def resolve(
        self, requirements: Sequence[str], near: Sequence[Pin], left_out: Collection[str] = ()
    ) -> list[Pin] | None:
        """None if they contradict each other, or have no wheels. It builds nothing."""
        with tempfile.TemporaryDirectory(prefix="torchld-") as name, self._file.reading():
            (project := Path(name, "pyproject.toml")).write_text(
                self._project(requirements), "utf-8"
            )
            # uv keeps the releases that its output file has already, wherever it can.
            (output := Path(name, "pylock.toml")).write_text(_as_pylock(near), "utf-8")
            (overrides := Path(name, "overrides.txt")).write_text(
                "".join(f"{each}; {_NEVER}\n" for each in left_out), "utf-8"
            )
            arguments = [str(project), f"--output-file={output}", "--only-binary=:all:"]
            arguments += [f"--overrides={overrides}"] if left_out else []
            arguments += [] if near else ["--no-deps"]
            arguments += [*self._uv.target(self._wanted.glibc[1]), *self._options]
            try:
                self._uv.output(
                    self._file.name, "pip", "compile", *arguments, variables=self._variables
                )
            except Failed as error:
                if "No solution found" in str(error):
                    return None
                raise
            table = parse_toml(output.read_text("utf-8"))
            pins = pylock.pins(table, self._file.name, Path(name), Selection(), self._wanted)
            indexes = {pin.name: pin.index_url for pin in self._lock.pins}
            return [pin._replace(index_url=indexes.get(pin.name, "")) for pin in pins]

    def releases(self, project: str, version: str, *, newer: bool) -> list[str]:
        """The last release of each minor series on one side of a version, the nearest first."""
        found: list[str] = []
        side = f"{project}{'>' if newer else '<'}{Version(version).public}"
        bound = ""
        while (newer or len(found) < _MOST_SERIES) and (pins := self.resolve([side + bound], ())):
            found.append(pins[0].version)
            release = Version(pins[0].version)
            bound = f",<{release.epoch}!{release.major}.{release.minor}"
        return found[::-1] if newer else found

    def _project(self, requirements: Sequence[str]) -> str:
        """Only a `pyproject.toml` can tie a project to the index that the lock has it from."""
        lines = ["[project]", "name = 'torchld-fix'", "version = '0'"]
        lines += [f"dependencies = {json.dumps(list(requirements))}", "[tool.uv.sources]"]
        tied = [pin for pin in self._lock.pins if pin.index_url]
        indexes = list(dict.fromkeys(pin.index_url for pin in tied))
        lines += (
            f"{json.dumps(x.name)} = {{ index = 'i{indexes.index(x.index_url)}' }}" for x in tied
        )
        for number, url in enumerate(indexes):
            lines += ["[[tool.uv.index]]", f"name = 'i{number}'", f"url = {json.dumps(url)}"]
            lines += ["explicit = true"]
        return "\n".join(lines)


def _as_pylock(pins: Sequence[Pin]) -> str:
    lines = ["lock-version = '1.0'", "created-by = 'torchld'", "packages = ["]
    lines += (
        f"{{ name = {json.dumps(pin.name)}, version = {json.dumps(pin.version)} }},"
        for pin in pins
        if pin.version
    )
    return "\n".join([*lines, "]"])
