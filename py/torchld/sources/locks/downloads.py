"""Has uv download wheels, all in one call, and gives each wheel a prefix of its own."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from torchld.errors import InputError
from torchld.sources import wheels
from torchld.sources.hashing import hash_file
from torchld.sources.locks import indexes, prefixes, secrets, uv
from torchld.sources.locks.files import to_toml
from torchld.sources.locks.index_client import IndexClient, hash_mismatch_error
from torchld.sources.locks.pins import Pin
from torchld.sources.locks.processes import ToolError
from torchld.sources.locks.progress import DownloadProgress
from torchld.sources.locks.target_environment import TargetEnvironment, extract_file_name

# The hash algorithms that uv can verify, in order of preference.
_UV_HASH_ALGORITHMS = ("sha256", "sha512", "sha384", "blake2b", "md5")


class Downloader:
    """Downloads wheels whose URLs or paths are known, verifies their hashes, and unpacks them."""

    def __init__(
        self,
        runner: uv.Uv,
        index_client: IndexClient,
        environment: TargetEnvironment,
        scratch: Path,
        fetched: dict[Hashable, Path],
    ) -> None:
        """Prepare to unpack wheels below `scratch`.

        `scratch` must be on the same file system as uv's cache, so that uv can hard-link the files.
        `fetched` has the prefixes of the wheels that are on disk already, perhaps for another
        lock. Each new wheel is added to it.
        """
        self._uv = runner
        self._index_client = index_client
        self._environment = environment
        self._scratch = scratch
        self._fetched = fetched
        self._folder_numbers = itertools.count()
        self._confirmed_indexes: dict[tuple[str, str], str] = {}  # See `_confirm_index`.

    def fetch(self, pins: Sequence[Pin]) -> dict[Pin, Path]:
        """Return the prefix that holds each pin's wheel. The pins must be of distinct projects."""
        prepared = {pin: _prepare_hashes(pin) for pin in pins}
        missing = [pin for pin in prepared.values() if self._wheel_key(pin) not in self._fetched]
        if missing:
            prefix_by_project = self._fetch_missing(missing)
            for pin in missing:
                self._fetched[self._wheel_key(pin)] = prefix_by_project[pin.name]
        return {pin: self._fetched[self._wheel_key(prepared[pin])] for pin in prepared}

    def _wheel_key(self, pin: Pin) -> Hashable:
        """Return what identifies an unpacked wheel. For a local file, its folder does not count."""
        url = pin.source if "://" in pin.source else ""
        environment = self._environment
        return pin.name, pin.file_name, url, pin.file_hashes, environment.abi, environment.machine

    def _fetch_missing(self, pins: Sequence[Pin]) -> dict[str, Path]:
        """Fetch the wheels of pins that `_prepare_hashes` has made, and return each one's prefix.

        The result is keyed by project. All wheels are installed into one prefix, which is then
        split. A wheel is installed again on its own if another wheel may have overwritten its
        files, or if its cached copy is damaged.
        """
        shared_prefix = self._install(pins, self._uv)
        files_by_project = prefixes.read_records(shared_prefix)
        clashing = prefixes.find_clashing_projects(files_by_project)
        prefix_by_project = {
            project: self._make_folder()
            for project, files in files_by_project.items()
            if project not in clashing and not prefixes.is_damaged(shared_prefix, files)
        }
        all_files = [file for files in files_by_project.values() for file in files]
        prefixes.split(shared_prefix, all_files, prefix_by_project)
        for pin in pins:
            if pin.name in prefix_by_project:
                continue
            if len(pins) > 1 and pin.name in clashing:
                prefix_by_project[pin.name] = self._fetch_missing([pin])[pin.name]
            else:
                with_empty_cache = replace(self._uv, cache_folder=str(self._make_folder()))
                prefix_by_project[pin.name] = self._install([pin], with_empty_cache)
        for pin in pins:
            # This makes the prefix look like a venv, so that its `lib` counts as wheel data.
            (prefix_by_project[pin.name] / "pyvenv.cfg").touch()
            # uv accepts a file if any one hash matches, so each further hash takes another run.
            for digest in pin.file_hashes[1:]:
                self._install([pin._replace(file_hashes=(digest,))], self._uv)
        return prefix_by_project

    def _make_folder(self) -> Path:
        folder = self._scratch / str(next(self._folder_numbers))
        folder.mkdir()
        return folder

    def _install(self, pins: Sequence[Pin], runner: uv.Uv, stale: Sequence[str] = ()) -> Path:
        """Install the pins' wheels into a new prefix, and return that prefix.

        `stale` names the projects whose copy in uv's cache must not be used.
        """
        prefix = self._make_folder()
        packages = [self._make_pylock_entry(pin) for pin in pins]
        pylock = to_toml({"lock-version": "1.0", "created-by": "torchld", "packages": packages})
        arguments = ["pip", "install", "--requirements=pylock.toml", "--no-build"]
        arguments += [f"--prefix={prefix}", "--link-mode=hardlink"]
        arguments += uv.python_options(self._environment.python_version)
        # The wheels are chosen already, so uv gets the newest glibc and refuses none of them.
        arguments.append(uv.platform_option(self._environment, uv.GLIBC_MINORS[-1]))
        # The file at a URL may change, so the cache is trusted only for a wheel that has a hash.
        unhashed = [pin.name for pin in pins if not pin.file_hashes]
        arguments += (f"--refresh-package={project}" for project in (*stale, *unhashed))
        try:
            with DownloadProgress(pins, self._environment) as progress:
                runner.run(*arguments, files={"pylock.toml": pylock}, on_line=progress.update)
        except ToolError as error:
            return self._retry_or_raise(pins, runner, stale, error)
        return prefix

    def _retry_or_raise(
        self, pins: Sequence[Pin], runner: uv.Uv, stale: Sequence[str], error: ToolError
    ) -> Path:
        """Install again if that can help. Otherwise raise an error that names the pin at fault."""
        culprit = _find_pin_in_error(pins, error)
        if culprit is None:
            raise InputError(f"{pins[0].location}: uv failed: {error.reason}") from error
        mismatch = re.search(r"Hash mismatch.*Computed: (\w+:\w+)", error.reason)
        if not mismatch:
            message = f"{culprit.location}: uv could not fetch {culprit}: {error.reason}"
            raise InputError(message) from error
        actual_hash = mismatch[1]
        if actual_hash in culprit.allowed_hashes and actual_hash not in culprit.file_hashes:
            # The lock allows this file. uv was only given another of the lock's hashes.
            corrected = culprit._replace(file_hashes=(actual_hash,))
            pins = [corrected if pin is culprit else pin for pin in pins]
            return self._install(pins, runner, stale)
        if culprit.name not in stale:  # The cache may hold an earlier file of the same name.
            return self._install(pins, runner, [*stale, culprit.name])
        raise hash_mismatch_error(culprit, actual_hash) from error

    def _make_pylock_entry(self, pin: Pin) -> dict[str, Any]:
        """Return the pin as a package of a `pylock.toml` that lists only the chosen wheel."""
        source_key = "url" if "://" in pin.source else "path"
        hashes = dict(digest.split(":", 1) for digest in pin.file_hashes[:1])
        wheel = {"name": pin.file_name, source_key: pin.source, "hashes": hashes}
        version = pin.file_name.split("-")[1]
        entry: dict[str, Any] = {"name": pin.name, "version": version, "wheels": [wheel]}
        glibc_minors = map(int, re.findall(r"manylinux_2_(\d+)", pin.file_name))
        is_too_new_for_uv = min(glibc_minors, default=0) > uv.GLIBC_MINORS[-1]
        if is_too_new_for_uv or not uv.can_target(self._environment):
            # uv would refuse the wheel because of its tags, so the wheel gets a neutral name. It
            # also gets an index that does not exist, so that no other run of uv finds it in the
            # cache under that name.
            wheel["name"] = f"{pin.name.replace('-', '_')}-{version}-py3-none-any.whl"
            url_digest = hashlib.sha256(secrets.strip_login(pin.source).encode()).hexdigest()
            entry["index"] = f"file:///torchld/{url_digest}"
        elif index_url := self._confirm_index(pin):
            entry["index"] = secrets.strip_login(index_url)
        return entry

    def _confirm_index(self, pin: Pin) -> str:
        """Return the index that a pin's wheel really comes from, or "" if that is not certain.

        uv caches a wheel under its index, which lets the check share wheels with `uv sync`. The
        index that the lock names cannot simply be trusted. A lock could claim a public index for a
        file from elsewhere, and the user's next install from that index would then get that file
        out of the cache.
        """
        is_from_index = not pin.is_direct and extract_file_name(pin.source) == pin.file_name
        if not (is_from_index and pin.source.lower().startswith("http")):
            return ""
        url = secrets.strip_login(pin.source)
        # The files of one index share a base URL, so one answer serves for all of them.
        base_url = url.partition("/packages/")[0] if "/packages/" in url else url.rsplit("/", 2)[0]
        key = (pin.index_url, base_url)
        if key not in self._confirmed_indexes:
            self._confirmed_indexes[key] = self._find_serving_index(pin)
        return self._confirmed_indexes[key]

    def _find_serving_index(self, pin: Pin) -> str:
        """Return the remote index that a wheel's URL lies below, or else one that lists the URL."""
        candidates = [pin.index_url] if pin.index_url else self._index_client.searched_index_urls
        index_urls = [url for url in candidates if url.lower().startswith("http")]
        wheel_url = secrets.strip_login(pin.source)
        for index_url in index_urls:
            if wheel_url.startswith(secrets.strip_login(index_url).rstrip("/") + "/"):
                return index_url
        for index_url in index_urls:
            if self._index_client.index_lists_wheel(index_url, pin):
                return index_url
        return ""


def _find_pin_in_error(pins: Sequence[Pin], error: ToolError) -> Pin | None:
    """Return the first pin that uv's error mentions, as in `torch==2.5.1` or `torch @ URL`."""
    for pin in pins:
        if re.search(rf"(?<![\w.-]){re.escape(pin.name)} ?[=@]", error.reason):
            return pin
    return None


def _prepare_hashes(pin: Pin) -> Pin:
    """Return the pin with `file_hashes` set to the hashes that uv is to verify, the best first.

    A local file is verified right here, and gets its SHA-256.
    """
    if pin.source.startswith("file:") and (pin.is_direct or not pin.file_hashes):
        pin = pin._replace(source=url2pathname(urlsplit(pin.source).path))
    if "://" not in pin.source:
        return pin._replace(file_hashes=(_verify_local_wheel(pin),))
    indexes.validate_url(pin.source, f"{pin.location}: the URL of {pin}")
    hashes = pin.file_hashes
    if pin.allowed_hashes and set(hashes).isdisjoint(pin.allowed_hashes):
        # Guess the first allowed hash. If the file has another of them, uv's error says which.
        hashes = pin.allowed_hashes[:1]
    verifiable = [
        digest
        for algorithm in _UV_HASH_ALGORITHMS
        for digest in hashes
        if digest.startswith(f"{algorithm}:")
    ]
    if hashes and not verifiable:
        raise _unknown_algorithm_error(pin, hashes[0].partition(":")[0])
    return pin._replace(file_hashes=tuple(verifiable))


def _verify_local_wheel(pin: Pin) -> str:
    """Check a local wheel against the pin's hashes and the size limits, and return its SHA-256."""
    if not os.path.isfile(pin.source):
        raise InputError(f"{pin.location}: {pin.source}: no such file")
    algorithms = {digest.partition(":")[0] for digest in (*pin.allowed_hashes, *pin.file_hashes)}
    algorithms.add("sha256")
    for algorithm in algorithms:
        # A SHAKE digest has no fixed length.
        if algorithm not in hashlib.algorithms_available or "shake" in algorithm:
            raise _unknown_algorithm_error(pin, algorithm)
    with wheels.open_zip(Path(pin.source), "wheel"):  # Opening it enforces the limits.
        digests = hash_file(pin.source, algorithms)
    actual_hashes = {f"{algorithm}:{digest.hex()}" for algorithm, digest in digests.items()}
    sha256 = f"sha256:{digests['sha256'].hex()}"
    is_allowed = not pin.allowed_hashes or not actual_hashes.isdisjoint(pin.allowed_hashes)
    if not (is_allowed and actual_hashes.issuperset(pin.file_hashes)):
        raise hash_mismatch_error(pin, sha256)
    return sha256


def _unknown_algorithm_error(pin: Pin, algorithm: str) -> InputError:
    return InputError(f"{pin.location}: {pin} has a hash of the unknown kind {algorithm}")
