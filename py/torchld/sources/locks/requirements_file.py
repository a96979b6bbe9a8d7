"""Reads a pinned requirements file. pip itself would judge its markers by this machine."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from textwrap import shorten

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from torchld.errors import InputError
from torchld.sources.locks.pins import Lock, Pin, text_of
from torchld.sources.locks.secrets import Secrets

_LONG = {"-r": "--requirement", "-e": "--editable", "-f": "--find-links", "-i": "--index-url"}
_FOR_PIP = ("--index-url", "--extra-index-url", "--no-index", "--find-links", "--trusted-host")
# A pin leaves these nothing to decide.
_IGNORED = (
    "-c",
    "--constraint",
    "--pre",
    "--prefer-binary",
    "--only-binary",
    "--require-hashes",
    "--use-feature",
)
_OPTION = re.compile(r"(--[\w-]+|-\w)[=\s]*(.*)")
_HASH = re.compile(r"""\s--hash[=\s]+["']?([^\s"']*)""")
_NOT_REQUIREMENTS = re.compile(r"(\s*#.*\n)*\s*(//|\{|version *= *\d|\[\[?(package|metadata)\])")
_MAX_DEPTH = 50
_LONGEST_CAUSE = 300


def read(file: Path, markers: Mapping[str, str], secrets: Secrets) -> Lock:
    lock = Lock()
    from_source: set[str] = set()
    for where, folder, line in _lines(file, (), secrets):
        try:
            if not (option := _option(line)):
                lock.pins += _pins(where, line, folder, markers)
            elif option[0] == "--editable":
                name = re.search(r"[#&]egg=([\w.-]+)", option[1])
                lock.pins.append(
                    Pin(where, name[1] if name else "", source=option[1], needs_build=True)
                )
            elif option[0] == "--no-binary":
                from_source.update(map(canonicalize_name, option[1].split(",")))
            elif option[0] == "--find-links":
                lock.options.append((option[0], _beside(folder, option[1])))
            elif option[0] in _FOR_PIP:
                lock.options.append(tuple(filter(None, option)))
            elif option[0] not in _IGNORED:
                raise ValueError(f"{option[0]} is not an option of a requirements file")
        except (ValueError, LookupError, RecursionError) as error:
            cause = secrets.hidden(str(error)).splitlines()[0]
            raise InputError(f"{where}: {shorten(cause, _LONGEST_CAUSE)}") from error
    lock.pins = [
        pin._replace(needs_build=True) if from_source & {pin.name, ":all:"} else pin
        for pin in lock.pins
    ]
    return lock


def _lines(
    file: Path, above: tuple[Path, ...], secrets: Secrets
) -> Iterator[tuple[str, Path, str]]:
    """Without comments, and with those of the files that it includes."""
    text = text_of(file)
    if file.resolve() in above or len(above) > _MAX_DEPTH:
        raise InputError(f"{file}: it includes itself")
    if _NOT_REQUIREMENTS.match(text):
        raise InputError(
            f"{file}: not a requirements file. Export it as one, or as pylock.toml, with"
            " `uv export`, `poetry export`, `pdm export` or `pex3 lock export`"
        )
    line, start = "", 0
    for number, part in enumerate([*text.split("\n"), ""], 1):
        part = re.sub(r"(^|\s)#.*", "", part).rstrip()
        line, start = line + part.removesuffix("\\"), start if line else number
        if part.endswith("\\"):
            continue
        whole, line = secrets.expanded(line.strip()), ""
        if (option := _option(whole)) and option[0] == "--requirement":
            yield from _lines(file.parent / option[1], (*above, file.resolve()), secrets)
        elif whole:
            yield f"{file}:{start}", file.parent, whole


def _option(line: str) -> tuple[str, str] | None:
    match = _OPTION.fullmatch(line)
    return (_LONG.get(match[1], match[1]), match[2].strip("\"'")) if match else None


def _pins(where: str, line: str, folder: Path, markers: Mapping[str, str]) -> Iterator[Pin]:
    hashes = tuple(each.lower() for each in _HASH.findall(line))
    for each in hashes:
        if not re.fullmatch(r"sha(256|384|512):[0-9a-f]+", each):
            raise ValueError(f"{each!r} is not a hash, such as sha256:...")
    text = re.split(r"\s--", line)[0].strip()
    is_bare = re.match(r"[./\\]|[\w+]+:[/\\]|[^\s@;=]*(/|\.whl\b|\.tar\.gz\b|\.zip\b)", text)
    try:
        # A path or a URL with no name before it may have a marker too.
        source, _, marker = text.partition(";")
        requirement = Requirement(f"x{';' if marker else ''}{marker}" if is_bare else text)
    except InvalidRequirement as error:
        raise ValueError(f"{text!r} is not a requirement") from error
    if requirement.marker and not requirement.marker.evaluate({**markers, "extra": ""}):
        return
    name = "" if is_bare else canonicalize_name(requirement.name)
    if source := source.strip() if is_bare else requirement.url or "":
        is_wheel = re.search(r"([^/\\-]+)-[^/\\]*\.whl($|[#?\[])", source)
        name = name or (canonicalize_name(is_wheel[1]) if is_wheel else "")
        source = re.sub(r"(?<=\.whl)\[.*\]$", "", source)
        yield Pin(where, name, "", hashes, _beside(folder, source), needs_build=not is_wheel)
        return
    exact = [
        x.version for x in requirement.specifier if x.operator[:2] == "==" and "*" not in x.version
    ]
    if not exact:
        raise ValueError(
            f"{text.partition(';')[0].strip()} is not pinned to one version. Check the lock"
            " that `pip-compile` or `uv pip compile` makes of this file"
        )
    yield Pin(where, name, exact[0], hashes)


def _beside(folder: Path, source: str) -> str:
    """A relative path starts at the file that names it, or else at the current directory."""
    paths = (os.path.abspath(each) for each in (folder / source, source))
    return next(filter(os.path.exists, paths), source)
