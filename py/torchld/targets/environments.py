"""Finds the Python environments inside an image, by their folders alone."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torchld.errors import InputError
from torchld.runtime.model import dist_info
from torchld.runtime.model.folders import has_distributions, is_prefix
from torchld.sources import interpreters, pth
from torchld.sources.install import Install, of_root
from torchld.targets.real_hosts import USUAL_PATH, RealHost

_SITE = re.compile(r"(.*)/lib(?:64)?/python(3[\d.t]*)/(?:site|dist)-packages")
_SYSTEM_PREFIX = re.compile(r"(/usr(/local)?|(/root|/home/[^/]+)/\.local)?")
_INSTALLERS = {"pip", "setuptools", "wheel", "uv", "packaging"}


class _Environment(NamedTuple):
    prefix: str  # "/usr" for the system's own.
    version: str  # As in "3.12". Empty if its folders do not say.


def python_version(host: RealHost, python: str = "") -> str | None:
    """Of this interpreter, or else of the one that the image's PATH leads to."""
    program = _program(host, python)
    name = os.path.basename(os.path.realpath(host.locate(program))) if program else ""
    return match[1] if (match := re.fullmatch(r"python(3\.\d+t?)", name)) else None


def install(host: RealHost, python: str | None) -> Install:
    """`python` is an interpreter in the image, an environment's folder, or a version."""
    found: dict[_Environment, list[str]] = {}
    on_python_path = list(filter(None, host.variables.get("PYTHONPATH", "").split(":")))
    for site in _sites(host):
        if site not in on_python_path:
            found.setdefault(_environment_of(site, host), []).append(site)
    # Debian keeps its own packages in one folder for all releases of Python.
    if any(each.prefix == "/usr" and each.version for each in found):
        shared = found.pop(_Environment("/usr", ""), [])
        found = {each: sites + shared * (each.prefix == "/usr") for each, sites in found.items()}
    if on_python_path and not found:
        found[_Environment("/usr", "")] = []
    chosen = _choose(host, found, python)
    sites = [*on_python_path, *found[chosen]]
    if interpreters.sees_the_system(host.locate(chosen.prefix)):
        sites += found.get(chosen._replace(prefix="/usr"), [])
    interpreter = _interpreter(host, chosen)
    is_tied = interpreters.home_of(host.locate(chosen.prefix)) or (
        chosen.prefix == "/usr" and python_version(host) != chosen.version
    )
    is_lost = is_tied and chosen.version and not interpreter
    result = Install(
        python=interpreter,
        python_abi=chosen.version.replace(".", "") or None,
        origins=(f"the environment in {chosen.prefix}",),
        lost_python=f"{chosen.prefix}/bin/python{chosen.version}" if is_lost else None,
    )
    for site in sites:
        result += of_root(Path(host.locate(site))) + Install(
            tuple(pth.folders(host.locate(site), host.root))
        )
    return result


def _sites(host: RealHost) -> list[str]:
    """A wheel that a runfiles tree links to is named by its place in that tree."""
    sites = list(_sites_below(host.root))
    linked = {real for site in sites if (real := os.path.realpath(site)) != site}
    return [site[len(host.root) :] for site in sites if site not in linked]


def _sites_below(top: str, *, is_link: bool = False) -> Iterator[str]:
    for folder, subfolders, _ in os.walk(top):
        if has_distributions(folder):
            yield folder
        if folder.endswith(".runfiles") and not is_link:
            for link in filter(os.path.islink, (os.path.join(folder, x) for x in subfolders)):
                yield from _sites_below(link, is_link=True)
        is_skipped = {".cache", *["pkgs"] * ("conda-meta" in subfolders)}  # Installers' downloads.
        is_source = not dist_info.folders_in(folder) and not _SITE.fullmatch(folder)
        subfolders[:] = sorted(set(subfolders) - is_skipped) if is_source else []


def _environment_of(site: str, host: RealHost) -> _Environment:
    if ".runfiles/" in site:
        return _Environment(site.partition(".runfiles/")[0] + ".runfiles", "")
    if not (match := _SITE.fullmatch(site)):
        return _Environment(site, "")
    return _Environment(_prefix(match[1], host), match[2] if "." in match[2] else "")


def _prefix(folder: str, host: RealHost) -> str:
    is_systems = _SYSTEM_PREFIX.fullmatch(folder) and not is_prefix(host.locate(folder))
    return "/usr" if is_systems else folder


def _choose(
    host: RealHost, found: dict[_Environment, list[str]], python: str | None
) -> _Environment:
    def is_used(each: _Environment) -> bool:
        infos = (info for site in found[each] for info in dist_info.folders_in(host.locate(site)))
        return any(dist_info.name_and_version(info)[0] not in _INSTALLERS for info in infos)

    if not found:
        raise InputError(f"{host.name} has no Python packages; name your wheels or lock as a PATH")
    used = list(filter(is_used, found)) or list(found)
    if python:
        fitting = [each for each in found if _is_named(host, each, python)]
        fitting = [each for each in fitting if each in used] or fitting
    else:  # The system's Python is on every PATH, so that shows no choice.
        fitting = [
            each for each in used if each.prefix != "/usr" and _is_named(host, each, "")
        ] or used
    if len(fitting) == 1:
        return fitting[0]
    names = ((_interpreter(host, each) or each.prefix).removeprefix(host.root) for each in found)
    problem = "several Python environments" if fitting else f"no packages for {python}"
    raise InputError(f"{host.name} has {problem}. Choose with --python among: {', '.join(names)}")


def _is_named(host: RealHost, environment: _Environment, python: str) -> bool:
    if python and python.rstrip("/") in environment:
        return True
    program = _program(host, python)
    if program is None:
        return False
    folder = os.path.realpath(host.locate(os.path.dirname(program)))[len(host.root) :]
    is_its_release = python_version(host, python) in (None, environment.version)
    return _prefix(os.path.dirname(folder).rstrip("/"), host) == environment.prefix and (
        is_its_release or not environment.version
    )


def _program(host: RealHost, python: str) -> str | None:
    folders = [""] if "/" in python else host.variables.get("PATH", USUAL_PATH).split(":")
    names = [python] if python else ["python3", "python"]
    paths = (os.path.join(folder, name) for folder in folders for name in names)
    # A venv's interpreter may be a link to one that is mounted later.
    return next(
        (
            path
            for path in paths
            if os.path.isfile(host.locate(path))
            or is_prefix(host.locate(f"{os.path.dirname(path)}/.."))
        ),
        None,
    )


def _interpreter(host: RealHost, environment: _Environment) -> str | None:
    prefixes = ("/usr/local", "/usr") if environment.prefix == "/usr" else (environment.prefix,)
    names = [f"python{environment.version or 3}", *["python"] * (environment.prefix != "/usr")]
    paths = (host.locate(f"{prefix}/bin/{name}") for prefix in prefixes for name in names)
    return next(filter(os.path.isfile, paths), None)
