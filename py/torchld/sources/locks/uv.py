"""Runs uv in a project's folder, where it finds the project's indexes and their credentials."""

from __future__ import annotations

import importlib
import json
import re
import shutil
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from torchld.errors import InputError
from torchld.formats import platforms
from torchld.sources.locks.pins import Pin
from torchld.sources.locks.tool import Tool, wrong_hash
from torchld.sources.locks.wanted import Wanted

_KNOWN_GLIBCS = (17, 28, *range(31, 41))  # The minor releases that uv takes as a platform.
_WINDOWS = {"win_amd64": "x86_64", "win_arm64": "aarch64", "win32": "i686"}
_VARIABLES = {"UV_PYTHON_DOWNLOADS": "never", "UV_NO_PROGRESS": "1", "NO_COLOR": "1"}


class Failed(InputError):
    pass


class Uv(Tool):
    sources = None  # Its lock gives each file's URL.

    def __init__(self, folder: Path | None, wanted: Wanted) -> None:
        super().__init__()
        self.folder, self._wanted = folder, wanted

    def fetch(self, pin: Pin, scratch: Path) -> Path:
        """uv cannot save a wheel's file, so it installs it. It verifies the hashes itself."""
        pairs = (map(json.dumps, each.split(":", 1)) for each in pin.checksums)
        hashes = ", ".join(" = ".join(pair) for pair in pairs)
        lines = ['lock-version = "1.0"', 'created-by = "torchld"', "[[packages]]"]
        lines += [f"name = {json.dumps(pin.name)}", f"version = {json.dumps(pin.version)}"]
        lines += [f"wheels = [{{ url = {json.dumps(pin.source)}, hashes = {{ {hashes} }} }}]"]
        (lock := scratch / "pylock.toml").write_text("\n".join(lines), "utf-8")
        options = (f"--prefix={scratch / 'prefix'}", *self.target(_KNOWN_GLIBCS[-1]))
        try:
            self.output(f"{pin.where}: {pin}", "pip", "install", f"--requirements={lock}", *options)
        except Failed as error:
            if found := re.search(r"Hash mismatch.*Computed: +\w+:(\w+)", str(error)):
                raise InputError(f"{pin.where}: {wrong_hash(pin, found[1])}") from error
            raise
        return scratch / "prefix"

    def for_uv(self) -> tuple[list[str], dict[str, str]]:
        return [], {}

    def target(self, glibc: int) -> tuple[str, ...]:
        """The options that say which wheels fit. The interpreter only has to exist."""
        name = platforms.machine_name(self._wanted.machine)
        minor = max((each for each in _KNOWN_GLIBCS if each <= glibc), default=_KNOWN_GLIBCS[0])
        system = (
            f"{_WINDOWS[name]}-pc-windows-msvc"
            if name in _WINDOWS
            else f"{name}-manylinux_2_{minor}"
        )
        version = f"--python-version={self._wanted.python}"
        return f"--python={sys.executable}", version, f"--python-platform={system}"

    def output(self, subject: str, *arguments: str, variables: Mapping[str, str] = {}) -> str:
        done = self._run([self._program, *arguments, "--quiet"], {**_VARIABLES, **variables})
        if done.returncode:
            cause = " ".join(re.sub(r"[^ -~]", " ", done.stderr).split()).removeprefix("error: ")
            raise Failed(f"{subject}: uv failed: {cause or 'it gave no cause'}")
        return done.stdout

    @cached_property
    def _program(self) -> str:
        try:
            return shutil.which("uv") or str(importlib.import_module("uv").find_uv_bin())
        except (ImportError, FileNotFoundError) as error:
            raise InputError("this takes uv. Put it on PATH, or install `torchld[uv]`") from error
