"""Has pip fetch one wheel. So the index, its credentials and any proxy are the user's own."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidSdistFilename, parse_sdist_filename

from torchld.errors import InputError
from torchld.runtime import disk
from torchld.sources.locks.pins import Pin, Wanted

_VARIABLES = {
    "PIP_CONSTRAINT": os.devnull,  # The lock has the last word.
    "PIP_REQUIRE_VIRTUALENV": "0",  # Nothing is installed.
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_INPUT": "1",
}


class Pip:
    def __init__(self, options: Sequence[tuple[str, ...]], wanted: Wanted) -> None:
        self._options, self._wanted = options, wanted
        self._running: set[subprocess.Popen[str]] = set()
        self._is_stopped = False

    @cached_property
    def sources(self) -> object:
        """Changes with where pip looks, and with the files in any local folder among those."""
        listed = self._run("config", "list")[1].splitlines()
        settings = [
            line for line in listed if re.search("index|find-links", line.partition("=")[0])
        ]
        words = [*re.findall(r"[^\s'=]+", " ".join(settings)), *(x[-1] for x in self._options)]
        folders = filter(os.path.isdir, (word.removeprefix("file://") for word in words))
        files = (os.path.join(each, name) for each in folders for name in disk.listdir(each))
        return settings, self._options, list(map(disk.signature, files))

    def download(self, pin: Pin, folder: Path) -> Path | None:
        """None if the release has no wheel for the target, but has source."""
        wanted, request, log = self._wanted, folder / "wanted.txt", folder / "pip.log"
        line = f"{pin.name} @ {pin.source}" if pin.source else str(pin)
        if not line.isprintable() or " -" in line:
            raise InputError(f"{pin.where}: {pin.source!r} is not a URL")
        # In a file, since other users can read a command line, and a URL may hold a password.
        lines = [*map(shlex.join, self._options), " --hash=".join([line, *pin.hashes])]
        request.write_text("\n".join(lines), "utf-8-sig")
        status, output = self._run(
            *("download", "--no-deps", "--only-binary=:all:", "--no-cache-dir", "--quiet"),
            *("--implementation=cp", f"--abi=cp{wanted.abi}"),
            f"--python-version={wanted.python.rstrip('t')}.99",
            *(f"--platform={tag}" for tag in wanted.platform_tags),
            *(f"--requirement={request}", f"--dest={folder}", f"--log={log}"),
        )
        if not status and (wheel := next(folder.glob("*.whl"), None)):
            return wheel
        details = log.read_text("utf-8", errors="replace") if log.exists() else ""
        if cause := _cause(pin, wanted, output, details):
            raise InputError(f"{pin.where}: {cause}")
        return None

    def stop(self) -> None:
        self._is_stopped = True
        for process in list(self._running):
            process.terminate()

    @cached_property
    def _command(self) -> list[str]:
        if importlib.util.find_spec("pip"):
            return [sys.executable, "-m", "pip"]
        for name, *arguments in (["pip3"], ["pip"], ["uv", "tool", "run", "--quiet", "pip"]):
            if program := shutil.which(name):
                return [program, *arguments]
        raise InputError(
            "a lock's wheels are fetched with pip. Install it, or put it or uv on PATH"
        )

    def _run(self, *arguments: str) -> tuple[int, str]:
        with subprocess.Popen(
            [*self._command, *arguments],
            env={**os.environ, **_VARIABLES},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            self._running.add(process)
            if self._is_stopped:
                process.terminate()
            output = process.communicate()[0]
            self._running.remove(process)
        return process.returncode, output


def _cause(pin: Pin, wanted: Wanted, output: str, log: str) -> str | None:
    if "DO NOT MATCH THE HASHES" in output:
        found = re.search(r"Got +(\w+)", output)
        return wrong_hash(pin, found[1] if found else "unknown")
    if "No matching distribution" not in output:
        errors = [line.removeprefix("ERROR: ") for line in output.splitlines() if line.strip()]
        return f"pip could not fetch {pin}: {errors[-1].strip() if errors else 'it gave no cause'}"
    # An index that does not have the project answers 404, which is no failure to reach it.
    failures = re.findall(r"Could not fetch URL (\S+): (?!404)(.*?)(?: - skipping)?\n", log)
    if failures:
        cause = re.sub(r".*Caused by|<[^>]*>:?", "", failures[0][1]).strip(" ()")
        return f"the index cannot be reached for {pin}: {failures[0][0]}: {cause}"
    if any(_is_source_of(pin, name) for name in re.findall(r"[^/\\\s]+\.(?:tar\.gz|zip)", log)):
        return None
    return f"the index has no file of {pin} for {wanted}. Name others with --python and --platform"


def wrong_hash(pin: Pin, found: str) -> str:
    return (
        f"the wheel of {pin} has the hash {found}, which the lock does not list. Either the file"
        " has changed, or the lock is for another platform or Python"
    )


def _is_source_of(pin: Pin, file: str) -> bool:
    try:
        name, version = parse_sdist_filename(file)
    except (InvalidSdistFilename, ValueError):
        return False
    return name == pin.name and version in SpecifierSet(f"=={pin.version}", prereleases=True)
