"""Has pip fetch one wheel."""

from __future__ import annotations

import ast
import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from packaging.specifiers import SpecifierSet
from packaging.utils import parse_sdist_filename, parse_wheel_filename

from torchld.errors import InputError
from torchld.runtime import disk
from torchld.sources.locks.pins import Pin
from torchld.sources.locks.tool import Tool, wrong_hash
from torchld.sources.locks.wanted import Wanted

_VARIABLES = {
    "PIP_CONSTRAINT": os.devnull,  # The lock has the last word.
    "PIP_REQUIRE_VIRTUALENV": "0",  # Nothing is installed.
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_INPUT": "1",
}
# uv's variable for each of pip's settings, and what it takes between values.
_FOR_UV = {
    "index-url": ("UV_INDEX_URL", ""),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", ""),
}


class Pip(Tool):
    def __init__(self, options: Sequence[tuple[str, ...]], wanted: Wanted) -> None:
        super().__init__()
        self._options, self._wanted = options, wanted

    @cached_property
    def sources(self) -> object:
        """With the files in any local folder among them."""
        links = self._settings.get("find-links", ())
        folders = filter(os.path.isdir, (each.removeprefix("file://") for each in links))
        files = (os.path.join(each, name) for each in folders for name in disk.listdir(each))
        return self._settings, list(map(disk.signature, files))

    def fetch(self, pin: Pin, scratch: Path) -> Path | Pin:
        wheel, log = self._download(pin, scratch, too_new=False)
        names = list(_files_of(pin, log))
        if not wheel and (pin.source or any("manylinux_2_" in name for name in names)):
            wheel, _ = self._download(pin, scratch, too_new=True)
        if bound := re.search(r"requires a different Python.* not in:? ?'(.*)'", _about(pin, log)):
            return wheel or pin._replace(obstacle=f"requires Python {bound[1]}")
        return wheel or self._wanted.without_wheel(pin, [pin.source] if pin.source else names)

    def for_uv(self) -> tuple[list[str], dict[str, str]]:
        given = (
            (*_FOR_UV[key], values) for key, values in self._settings.items() if key in _FOR_UV
        )
        variables = {name: gap.join(values if gap else values[-1:]) for name, gap, values in given}
        options = ["--no-config", "--index-strategy=unsafe-best-match"]
        return options + ["--no-index"] * ("no-index" in self._settings), variables

    @cached_property
    def _settings(self) -> dict[str, list[str]]:
        """Where it looks, by its configuration and then by the lock."""
        listed = self._run([*self._command, "config", "list"], _VARIABLES).stdout
        rows = re.findall(r"(?m)^(\S+)\.([\w-]+)=('.*'|\".*\")$", listed)
        settings = {
            key: ast.literal_eval(value).split()
            for wanted in ("global", "download", ":env:")
            for section, key, value in rows
            if section == wanted and (key in _FOR_UV or key == "no-index")
        }
        if settings.get("no-index", [])[:1] in ([], ["0"], ["false"], ["no"], ["off"]):
            settings.pop("no-index", None)
        for name, *value in self._options:
            if name == "--index-url":  # In a requirements file, it replaces all other indexes.
                settings.pop("extra-index-url", None)
            settings.setdefault(name[2:], []).extend(value)
        return settings

    def _download(self, pin: Pin, folder: Path, *, too_new: bool) -> tuple[Path | None, str]:
        """The wheel, if there is one that fits, and pip's log."""
        wanted, request, log = self._wanted, folder / "wanted.txt", folder / "pip.log"
        line = f"{pin.name} @ {pin.source}" if pin.source else str(pin)
        if not line.isprintable() or " -" in line:
            raise InputError(f"{pin.where}: {pin.source!r} is not a URL")
        options = [*self._options, *[("--index-url", pin.index_url)] * bool(pin.index_url)]
        hashes = [each for each in pin.hashes if re.match(r"sha(256|384|512):\w+$", each)]
        # In a file, since other users can read a command line, and a URL may hold a password.
        lines = [*map(shlex.join, options), " --hash=".join([line, *hashes])]
        request.write_text("\n".join(lines), "utf-8-sig")
        log.unlink(missing_ok=True)
        platforms = wanted.platform_tags(too_new=too_new) or wanted.platform_tags(too_new=False)
        arguments = (
            *("download", "--no-deps", "--only-binary=:all:", "--no-cache-dir", "--quiet"),
            *("--implementation=cp", f"--abi=cp{wanted.abi}", f"--python-version={wanted.python}"),
            *(f"--platform={tag}" for tag in platforms),
            *(f"--requirement={request}", f"--dest={folder}", f"--log={log}"),
        )
        done = self._run([*self._command, *arguments], _VARIABLES)
        details = log.read_text("utf-8", errors="replace") if log.exists() else ""
        wheel = None if done.returncode else next(folder.glob("*.whl"), None)
        if cause := _failure(pin, "" if wheel else done.stderr or "it gave no cause", details):
            raise InputError(f"{pin.where}: {cause}")
        return wheel, details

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


def _failure(pin: Pin, errors: str, log: str) -> str | None:
    """pip passes over an index that is down, though it may have had the better wheel."""
    failures = re.findall(r"Could not fetch URL (\S+): (?!404)(.*?)(?: - skipping)?\n", log)
    # Some indexes answer 403 for a project that they do not have. Then another must have it.
    if not errors or any(_files_of(pin, log)):
        failures = [(url, cause) for url, cause in failures if not cause.startswith("403")]
    if failures:
        cause = re.sub(r".*Caused by|<[^>]*>:?", "", failures[0][1]).strip(" ()")
        return f"the index cannot be reached for {pin}: {failures[0][0]}: {cause}"
    if "DO NOT MATCH THE HASHES" in errors:
        found = re.search(r"Got +(\w+)", errors)
        return wrong_hash(pin, found[1] if found else "unknown")
    if not errors or re.search("No matching distribution|different Python|supported wheel", errors):
        return None
    return f"pip could not fetch {pin}: {errors.strip().splitlines()[-1].removeprefix('ERROR: ')}"


def _files_of(pin: Pin, log: str) -> Iterator[str]:
    """The names of the release's files that pip has come across."""
    for name in dict.fromkeys(re.findall(r"[^/\\\s'\"]+\.(?:tar\.gz|zip|whl)\b", unquote(log))):
        try:
            parse = parse_wheel_filename if name.endswith(".whl") else parse_sdist_filename
            project, version, *_ = parse(name)
            if project == pin.name and SpecifierSet(f"=={pin.version}").contains(version, True):
                yield name
        except ValueError:
            continue


def _about(pin: Pin, log: str) -> str:
    """The log's lines on the release's files, and its errors."""
    names = ("ERROR", *_files_of(pin, log))
    return "\n".join(line for line in unquote(log).splitlines() if any(x in line for x in names))
