"""Finds the Python environments inside an image from their folders, without running anything."""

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
from torchld.sources.install import Install, from_import_root
from torchld.targets.real_hosts import USUAL_PATH, RealHost

_SITE_PACKAGES = re.compile(r"(.*)/lib(?:64)?/python(3[\d.t]*)/(?:site|dist)-packages")
# The prefixes, including the empty one, whose packages belong to the system's Python.
_SYSTEM_PREFIX = re.compile(r"(/usr(/local)?|(/root|/home/[^/]+)/\.local)?")
# An environment that has only these projects counts as unused.
_PREINSTALLED_PROJECTS = {"pip", "setuptools", "wheel", "uv", "packaging"}


class _Environment(NamedTuple):
    """One Python environment of an image, such as a venv or the system's Python."""

    prefix: str  # As a path in the image. It is "/usr" for the system's Python.
    version: str  # Such as "3.12". Empty if the names of its folders do not say.


def python_version(host: RealHost, python: str = "") -> str | None:
    """Return an interpreter's version, such as "3.12", from the name of the file it links to.

    Without `python`, use the interpreter that comes first on the image's PATH.
    """
    program = _find_python(host, python)
    if not program:
        return None
    name = os.path.basename(os.path.realpath(host.locate(program)))
    match = re.fullmatch(r"python(3\.\d+t?)", name)
    return match[1] if match else None


def read_install(host: RealHost, python: str | None) -> Install:
    """Return the `Install` of one Python environment in an image.

    `python` chooses among several environments. It is an interpreter in the image, an environment's
    folder, or a version.
    """
    roots: dict[_Environment, list[str]] = {}
    python_path = list(filter(None, host.variables.get("PYTHONPATH", "").split(":")))
    for site in _find_import_roots(host):
        if site not in python_path:
            roots.setdefault(_identify_environment(site, host), []).append(site)
    # Debian keeps its own packages in one folder for all releases of Python.
    if any(prefix == "/usr" and version for prefix, version in roots):
        debian_sites = roots.pop(_Environment("/usr", ""), [])
        for environment, sites in roots.items():
            if environment.prefix == "/usr":
                sites.extend(debian_sites)
    if python_path and not roots:
        roots[_Environment("/usr", "")] = []
    chosen = _choose_environment(host, roots, python)
    sites = [*python_path, *roots[chosen]]
    if interpreters.includes_system_site_packages(host.locate(chosen.prefix)):
        sites += roots.get(chosen._replace(prefix="/usr"), [])
    interpreter = _find_interpreter(host, chosen)
    # A venv needs its own interpreter. So do the system's packages, if they are for a different
    # version than that of the Python on PATH.
    needs_own_interpreter = interpreters.read_venv_home(host.locate(chosen.prefix)) or (
        chosen.prefix == "/usr" and python_version(host) != chosen.version
    )
    is_lost = needs_own_interpreter and chosen.version and not interpreter
    result = Install(
        python=interpreter,
        python_abi=chosen.version.replace(".", "") or None,
        origins=(f"the environment in {chosen.prefix}",),
        missing_python=f"{chosen.prefix}/bin/python{chosen.version}" if is_lost else None,
    )
    for site in sites:
        result += from_import_root(Path(host.locate(site)))
        result += Install(roots=tuple(pth.read_added_folders(host.locate(site), host.root)))
    return result


def _find_import_roots(host: RealHost) -> list[str]:
    """Return all import roots of an image, as paths in the image.

    A wheel that a runfiles tree links to is listed only once, by its path in that tree.
    """
    sites = list(_find_import_roots_below(host.root))
    link_targets = {real for site in sites if (real := os.path.realpath(site)) != site}
    return [site[len(host.root) :] for site in sites if site not in link_targets]


def _find_import_roots_below(top: str, *, is_link: bool = False) -> Iterator[str]:
    """Yield the import roots below a folder.

    Only the links at the top of a runfiles tree are followed. `is_link` says that `top` is such a
    link, below which no further link is followed.
    """
    for folder, subfolders, _ in os.walk(top):
        if has_distributions(folder):
            yield folder
        if folder.endswith(".runfiles") and not is_link:
            for name in subfolders:
                path = os.path.join(folder, name)
                if os.path.islink(path):
                    yield from _find_import_roots_below(path, is_link=True)
        if dist_info.find_dist_infos(folder) or _SITE_PACKAGES.fullmatch(folder):
            subfolders.clear()
            continue
        download_caches = {".cache", "pkgs"} if "conda-meta" in subfolders else {".cache"}
        subfolders[:] = sorted(set(subfolders) - download_caches)


def _identify_environment(site: str, host: RealHost) -> _Environment:
    """Return the environment to which an import root belongs."""
    if ".runfiles/" in site:
        return _Environment(site.partition(".runfiles/")[0] + ".runfiles", "")
    if not (match := _SITE_PACKAGES.fullmatch(site)):
        return _Environment(site, "")
    return _Environment(_normalize_prefix(match[1], host), match[2] if "." in match[2] else "")


def _normalize_prefix(folder: str, host: RealHost) -> str:
    """Return "/usr" for any prefix of the system's Python, and any other prefix unchanged."""
    is_system_prefix = _SYSTEM_PREFIX.fullmatch(folder) and not is_prefix(host.locate(folder))
    return "/usr" if is_system_prefix else folder


def _choose_environment(
    host: RealHost, roots: dict[_Environment, list[str]], python: str | None
) -> _Environment:
    """Return the one environment that is meant, or raise `InputError` with the choices."""

    def is_used(environment: _Environment) -> bool:
        return any(
            dist_info.name_and_version(info)[0] not in _PREINSTALLED_PROJECTS
            for site in roots[environment]
            for info in dist_info.find_dist_infos(host.locate(site))
        )

    if not roots:
        raise InputError(f"{host.name} has no Python packages; name your wheels or lock as a PATH")
    used = list(filter(is_used, roots)) or list(roots)
    if python:
        selected = [env for env in roots if _is_selected_by(host, env, python)]
        candidates = [env for env in selected if env in used] or selected
    else:
        # The system's Python is on every PATH, so finding it there does not show that it is meant.
        on_path = [env for env in used if env.prefix != "/usr" and _is_selected_by(host, env, "")]
        candidates = on_path or used
    if len(candidates) == 1:
        return candidates[0]
    names = ((_find_interpreter(host, env) or env.prefix).removeprefix(host.root) for env in roots)
    problem = "several Python environments" if candidates else f"no packages for {python}"
    raise InputError(f"{host.name} has {problem}. Choose with --python among: {', '.join(names)}")


def _is_selected_by(host: RealHost, environment: _Environment, python: str) -> bool:
    """Return whether `python`, or else the first Python on PATH, stands for this environment."""
    if python and python.rstrip("/") in (environment.prefix, environment.version):
        return True
    program = _find_python(host, python)
    if program is None:
        return False
    folder = os.path.realpath(host.locate(os.path.dirname(program)))[len(host.root) :]
    prefix = _normalize_prefix(os.path.dirname(folder).rstrip("/"), host)
    has_same_version = python_version(host, python) in (None, environment.version)
    return prefix == environment.prefix and (has_same_version or not environment.version)


def _find_python(host: RealHost, python: str) -> str | None:
    """Return the path in the image that the command `python` stands for, if there is one.

    If `python` is empty, look on PATH for `python3` or `python`.
    """
    folders = [""] if "/" in python else host.variables.get("PATH", USUAL_PATH).split(":")
    names = [python] if python else ["python3", "python"]
    for folder in folders:
        for name in names:
            path = os.path.join(folder, name)
            if os.path.isfile(host.locate(path)):
                return path
            # A venv's interpreter may be a link to one that is mounted later.
            if is_prefix(host.locate(f"{os.path.dirname(path)}/..")):
                return path
    return None


def _find_interpreter(host: RealHost, environment: _Environment) -> str | None:
    """Return the path on this machine of an environment's interpreter, if the image has it."""
    names = [f"python{environment.version or 3}"]
    if environment.prefix == "/usr":
        prefixes = ["/usr/local", "/usr"]
    else:
        prefixes = [environment.prefix]
        names.append("python")
    paths = (host.locate(f"{prefix}/bin/{name}") for prefix in prefixes for name in names)
    return next(filter(os.path.isfile, paths), None)
