"""Asks the indexes which releases and files a project has, without downloading any wheel.

Each question is one run of `uv pip compile --no-deps`. So uv takes care of logins, certificates
and caching, and the answer is either the `pylock.toml` that uv prints or the text of its error.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchld.errors import InputError
from torchld.formats.text_files import parse_toml
from torchld.sources.locks import processes, pylock, uv
from torchld.sources.locks.pins import Pin
from torchld.sources.locks.processes import ToolError
from torchld.sources.locks.target_environment import LockedFile, TargetEnvironment

_OLDEST_PYTHON = "3.6"  # The oldest that uv can be asked about.
_PARALLEL_QUERIES = 8


class Release(NamedTuple):
    """The release of a project that uv has chosen, with the files that uv lists for it."""

    version: str
    files: list[LockedFile]


class IndexClient:
    """Looks up releases and wheels for one target environment."""

    def __init__(self, runner: uv.Uv, environment: TargetEnvironment) -> None:
        self._uv = runner
        self._environment = environment

    def locate_wheels(self, pins: Sequence[Pin]) -> dict[Pin, Pin]:
        """Map each pin to a copy that has its wheel's URL, or the reason why it has no wheel.

        The pins must be of distinct projects. One query for each index locates all the pins that
        have an ordinary wheel. Each remaining pin then gets queries of its own.
        """
        located: dict[Pin, Pin] = {}
        ordinary = [pin for pin in pins if not pin.may_omit_wheels]
        with processes.thread_pool(_PARALLEL_QUERIES) as pool:
            # When uv searches several indexes, it silently skips one that refuses the login. So
            # each index is also asked on its own, about any one project.
            login_checks = []
            sample_pin = next((pin for pin in ordinary if not pin.index_url), None)
            if sample_pin and len(self._uv.indexes.urls) > 1:
                for url in self._remote_index_urls:
                    login_checks.append(pool.submit(self._require_login, sample_pin, url))
            for url in dict.fromkeys(pin.index_url for pin in ordinary):
                located |= self._locate_together([pin for pin in ordinary if pin.index_url == url])
            remaining = [pin for pin in pins if pin not in located]
            located |= zip(remaining, pool.map(self._locate_alone, remaining))
            for login_check in login_checks:
                login_check.result()
        return located

    def find_version(self, pin: Pin, specifier: str, *, lowest: bool = False) -> Version | None:
        """Return the highest release of a pin's project that meets a specifier, or the lowest.

        Only releases with a wheel for the target count. Return None if there is no such release.
        """
        options = self.target_options
        if lowest:
            options.append("--resolution=lowest")
        try:
            releases = self._query([pin.name + specifier], pin.index_url, options)
        except ToolError as error:
            if error.is_conflict:
                return None
            raise InputError(f"cannot list the releases of {pin.name}: {error.reason}") from error
        return Version(releases[pin.name].version)

    def list_hashes(self, pin: Pin) -> list[str]:
        """Return one hash for each file of a pin's release, whichever platform the file is for."""
        files, _ = self._list_all_files(pin, _exact_requirement(pin))
        hashes = {file.hashes[0] for file in files if file.hashes}
        return sorted(hashes.union(pin.file_hashes[:1]))

    def index_lists_wheel(self, index_url: str, pin: Pin) -> bool:
        """Tell whether an index lists the exact URL of a pin's wheel.

        A page in uv's cache is good enough, so the network is used only if there is none.
        """
        for network_options in (["--offline"], []):
            options = [*self.target_options, *network_options]
            try:
                releases = self._query([_exact_requirement(pin)], index_url, options)
            except ToolError:
                continue
            return any(file.source == pin.source for file in releases[pin.name].files)
        return False

    @cached_property
    def searched_index_urls(self) -> list[str]:
        """The URLs of the indexes that uv searches, with uv's default unless that is replaced."""
        indexes = self._uv.indexes
        urls = [index["url"] for index in indexes.searched if index.get("format") != "flat"]
        has_default = any(index.get("default") for index in indexes.searched)
        if indexes.settings.get("no-index") or has_default:
            return urls
        options = ("--emit-index-url", "--no-header", *self._python_options)
        output = self._uv.run("pip", "compile", "in.txt", *options, files={"in.txt": ""})
        return [*urls, *re.findall(r"(?m)^--index-url (\S+)", output)]

    @property
    def target_options(self) -> list[str]:
        """A new list of the options that make uv take only wheels that fit the target.

        If uv's options cannot express the target, uv takes the wheels of every platform.
        """
        environment = self._environment
        if uv.can_target(environment):
            platform_option = uv.platform_option(environment, environment.glibc[1])
        else:
            platform_option = "--universal"
        return [*self._python_options, "--no-build", platform_option]

    @property
    def _python_options(self) -> tuple[str, ...]:
        return uv.python_options(self._environment.python_version)

    @property
    def _remote_index_urls(self) -> list[str]:
        urls = (index["url"] for index in self._uv.indexes.searched)
        return [url for url in urls if url.lower().startswith("http")]

    def _locate_together(self, pins: Sequence[Pin]) -> dict[Pin, Pin]:
        """Locate pins of one index in one query. Leave out those with no acceptable wheel."""
        options = self.target_options
        # An index may gain a better file for a pin with no hash, so its page must be current.
        if any(not pin.allowed_hashes for pin in pins):
            options.append("--refresh")
        try:
            releases = self._query([str(pin) for pin in pins], pins[0].index_url, options)
        except ToolError as error:
            if not error.is_conflict:
                raise _unreachable_error(pins[0], error.reason) from error
            # uv stops at the first pin that it cannot meet, and names it. Try again without it.
            others = [
                pin
                for pin in pins
                if not re.search(rf"require {re.escape(pin.name)}=", error.reason)
            ]
            return self._locate_together(others) if 0 < len(others) < len(pins) else {}
        located = {pin: self._choose_wheel(pin, releases[pin.name].files) for pin in pins}
        return {pin: result for pin, result in located.items() if _has_allowed_wheel(result)}

    def _locate_alone(self, pin: Pin) -> Pin:
        """Locate one pin among the files that its release has for every platform and Python."""
        files, requires_python = self._list_all_files(pin, str(pin))
        if pin.may_omit_wheels:
            # The installer takes only the files that the lock lists, so no wheel is added. The
            # index only tells a release that has no wheels from one whose wheels do not fit.
            from_index = self._environment.choose_wheel(pin._replace(needs_build=False), files)
            return from_index if files and from_index.uninstallable_reason else pin
        if not (files or requires_python):
            self._require_real_answer(pin)
        first_choice = self._choose_wheel(pin, files, requires_python)
        if _has_allowed_wheel(first_choice):
            return first_choice
        # uv lists the files of one index, while pip takes those of all. And `==1.0` may have led
        # to `1.0+cpu`, whose hash the lock does not list. So ask each index for the exact version.
        index_urls = [pin.index_url]
        if not pin.index_url:
            index_urls += self.searched_index_urls
        for url in index_urls:
            pin_on_index = pin._replace(index_url=url)
            files, requires_python = self._list_all_files(pin_on_index, _exact_requirement(pin))
            choice = self._choose_wheel(pin, files, requires_python)
            if _has_allowed_wheel(choice):
                return choice
        if first_choice.has_wheel:
            raise hash_mismatch_error(pin, first_choice.file_hashes[0])
        return first_choice

    def _list_all_files(self, pin: Pin, requirement: str) -> tuple[list[LockedFile], str]:
        """Return all of a release's files, and its lower bound on Python if the index gives one.

        uv leaves out the wheels for Pythons older than the one that it is asked about, and it
        refuses a Python that the release does not allow. So this starts with a very old Python,
        and tries again with the bound that uv's error names.
        """
        python = _OLDEST_PYTHON
        requires_python = ""
        while True:
            options = [*uv.python_options(python), "--universal"]
            if not pin.may_omit_wheels:
                options.append("--refresh")
            try:
                releases = self._query([requirement], pin.index_url, options, [pin.name])
                return releases[pin.name].files, requires_python
            except ToolError as error:
                if not error.is_conflict:
                    raise _unreachable_error(pin, error.reason) from error
                bound = re.search(r"depends on Python(>=?([\d.]*\d))", error.reason)
            if not bound or bound[1] == requires_python:
                return [], requires_python
            requires_python, python = bound.groups()
            if python not in SpecifierSet(requires_python):  # The bound is like `>3.8`.
                version = Version(python)
                python = f"{version.major}.{version.minor}.{version.micro + 1}"

    def _choose_wheel(
        self, pin: Pin, files: Sequence[LockedFile], requires_python: str = ""
    ) -> Pin:
        """Choose a pin's wheel. As pip does, prefer the files whose hashes the lock lists."""
        allowed_files = [file for file in files if _may_match(file.hashes, pin.allowed_hashes)]
        choice = self._environment.choose_wheel(pin, allowed_files, requires_python)
        if choice.has_wheel:
            return choice
        return self._environment.choose_wheel(pin, files, requires_python)

    def _require_login(self, pin: Pin, index_url: str) -> None:
        """Raise `InputError` if an index answers 401 when it is asked for a pin's project."""
        reason = self._explain_absence(pin, index_url)
        if "(401 " in reason:
            raise _unreachable_error(pin, reason)

    def _require_real_answer(self, pin: Pin) -> None:
        """Raise `InputError` if a release may only seem absent because an index denies access.

        Some indexes answer 403, or with an empty page, for a project that they do not have. Such
        an answer is believed only if another index has the project.
        """
        urls = [pin.index_url] if pin.index_url else self.searched_index_urls
        reasons = {url: self._explain_absence(pin, url) for url in urls}
        if not all(reasons.values()):
            return
        for url, reason in reasons.items():
            if re.search(r"\b40[13] ", reason):
                raise _unreachable_error(pin, reason)
            if "there are no versions of" in reason:
                raise _unreachable_error(pin, f"{url} lists no file at all. Is it a login page?")

    def _explain_absence(self, pin: Pin, index_url: str) -> str:
        """Return why one index offers no release of a pin's project, or "" if it offers one."""
        options = [*self._python_options, "--no-build", "--prerelease=allow"]
        try:
            self._query([pin.name], index_url, options)
        except ToolError as error:
            if not error.is_conflict:
                raise _unreachable_error(pin, error.reason) from error
            if re.search("was not found in|there are no versions of", error.reason):
                return error.reason.rpartition("hint: ")[2]
        return ""

    def _query(
        self,
        requirements: Sequence[str],
        index_url: str,
        options: Sequence[str],
        sdist_projects: Sequence[str] = (),
    ) -> dict[str, Release]:
        """Return the release that uv chooses for each requirement, by project.

        An empty `index_url` means all the searched indexes. `sdist_projects` are the projects for
        which uv may choose a release that has only an sdist.
        """
        indexes = self._uv.indexes.restricted_to(index_url) if index_url else self._uv.indexes
        # uv never builds a project whose metadata it has been given.
        metadata = [{"name": project} for project in sdist_projects]
        runner = replace(self._uv, indexes=indexes.with_settings({"dependency-metadata": metadata}))
        arguments = ("pip", "compile", "in.txt", "--no-deps", "--format=pylock.toml", *options)
        return _parse_releases(runner.run(*arguments, files={"in.txt": "\n".join(requirements)}))


def _parse_releases(pylock_text: str) -> dict[str, Release]:
    releases = {}
    for package in parse_toml(pylock_text).get("packages", ()):
        entries = (*package.get("wheels", ()), package.get("sdist"))
        files = [pylock.parse_file_entry(entry, Path()) for entry in entries if entry]
        releases[package["name"]] = Release(package["version"], files)
    return releases


def _exact_requirement(pin: Pin) -> str:
    """Return a requirement like `torch===2.5.1`. Unlike `==`, it does not match `2.5.1+cpu`."""
    version = pin.file_name.split("-")[1] if pin.file_name else pin.version
    return f"{pin.name}==={Version(version)}"


def _has_allowed_wheel(pin: Pin) -> bool:
    return pin.has_wheel and _may_match(pin.file_hashes, pin.allowed_hashes)


def _may_match(file_hashes: Sequence[str], allowed_hashes: Sequence[str]) -> bool:
    """Tell whether a file may be one that the lock allows.

    If the index and the lock have no hash algorithm in common, only the download can tell.
    """
    algorithms = {digest.partition(":")[0] for digest in allowed_hashes}
    comparable = [digest for digest in file_hashes if digest.partition(":")[0] in algorithms]
    return not comparable or not set(comparable).isdisjoint(allowed_hashes)


def _unreachable_error(pin: Pin, reason: str) -> InputError:
    return InputError(f"{pin.location}: the index cannot be reached: {reason}")


def hash_mismatch_error(pin: Pin, actual_hash: str) -> InputError:
    """Return the error for a wheel whose hash is not in the lock."""
    return InputError(
        f"{pin.location}: the wheel of {pin} has the hash {actual_hash}, which the lock does not"
        " list. Either the file has changed, or the lock is for another platform or Python"
    )
