"""Renders one install of the fixed lock as a requirements file, for `--output`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from packaging.utils import canonicalize_name

from torchld.checking.lock_checks import LockChecker
from torchld.fix.checked_locks import CheckedLock, pin_changes
from torchld.sources.locks import secrets
from torchld.sources.locks.lock_file import LockFile
from torchld.sources.locks.pins import PinSet
from torchld.sources.locks.poetry_lock import PoetryLock
from torchld.sources.locks.requirements_file import RequirementsFile

# uv's own words, which `sources/overrides.py` recognises when the output is checked.
_EXCLUDED_HEADING = "# The following packages were excluded from the output:"


def render(
    file: LockFile, checker: LockChecker, original: CheckedLock, fixed: CheckedLock, install: int
) -> str:
    """Return a requirements file with one install's fixed pins.

    If the lock is a requirements file itself, its other lines are kept. No secret is written: an
    environment variable in a URL stays a variable, and a literal password is removed.

    A comment at the end lists the projects that the user has left out on purpose. Without it, a
    check of the output would take them for lost wheels.
    """
    text = _render_pins(file, checker, original, fixed, install)
    if excluded := _excluded_projects(file, fixed, install):
        text += f"\n{_EXCLUDED_HEADING}\n" + "".join(f"# {name}\n" for name in sorted(excluded))
    return text


def _excluded_projects(file: LockFile, fixed: CheckedLock, install: int) -> set[str]:
    """Return the projects that the lock's overrides name, and that the fixed install lacks.

    An override of all of a wheel's requirements stands for each project that the wheel requires.
    """
    requirements = fixed.installs[install].requirements
    projects: set[str] = set()
    for override in file.overrides:
        if override.project == "*":
            required = requirements.get(override.required_by, ())
            projects.update(canonicalize_name(requirement.name) for requirement in required)
        else:
            projects.add(override.project)
    return projects - {"", *(pin.name for pin in fixed.locks[install].pins)}


def _render_pins(
    file: LockFile, checker: LockChecker, original: CheckedLock, fixed: CheckedLock, install: int
) -> str:
    """Return the lines with the options and the requirements."""
    new = fixed.locks[install]
    if not isinstance(file, RequirementsFile):
        generated = _generate_lines(new, has_default_index=isinstance(file, PoetryLock))
        with_variables = (secrets.restore_variables(line, file.text) for line in generated)
        return "".join(f"{secrets.strip_credentials(line)}\n" for line in with_variables)
    fetcher = checker.readers[install].fetcher
    assert fetcher
    has_hashes = "--hash" in file.text_with_includes()
    # A project that keeps the empty string is removed.
    replacements = {change.project: "" for change in pin_changes([original.locks[install]], [new])}
    for pin in new.pins:
        if pin.name in replacements:
            hashes = fetcher.index_client.list_hashes(pin) if has_hashes else ()
            replacements[pin.name] = f"=={pin.version}{_hash_options(hashes)}"
    lines = file.rewrite(replacements, fetcher.environment)
    return "".join(f"{secrets.strip_credentials(line).strip()}\n" for line in lines)


def _generate_lines(lock: PinSet, *, has_default_index: bool) -> Iterator[str]:
    """Yield the lines of a requirements file for a lock that has another format.

    A requirements file cannot tie a project to an index. So it names the index that most pins come
    from, and gives the other pins by URL. `has_default_index` says whether a pin that names no
    index comes from the user's usual one.
    """
    counts = Counter(pin.index_url for pin in lock.pins if not pin.is_direct)
    main_index = counts.most_common(1)[0][0] if counts else ""
    if "://" in main_index:
        yield f"--index-url {main_index}"
    else:
        main_index = ""
    has_index = bool(main_index) or has_default_index
    for pin in sorted(lock.pins, key=lambda pin: pin.name):
        digests = pin.file_hashes or pin.allowed_hashes
        hashes = _hash_options(digest for digest in digests if digest.startswith("sha"))
        is_on_main_index = has_index and not pin.is_direct and pin.index_url == main_index
        if pin.is_direct and pin.needs_build:
            yield f"# {pin.name} is installed from its own source."
        elif is_on_main_index or not pin.source:
            yield f"{pin}{hashes}"
        elif "://" in pin.source:
            yield f"{pin.name} @ {pin.source}{hashes}"
        else:
            yield f"{pin.source}{hashes}"


def _hash_options(hashes: Iterable[str]) -> str:
    return "".join(f" --hash={digest}" for digest in hashes)
