"""Brings a lock's wheels into the store, each thinned and under its hash."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from torchld.errors import InputError
from torchld.sources import wheels
from torchld.sources.install import Install
from torchld.sources.locks import pylock, requirements_file
from torchld.sources.locks.pins import Pin, Wanted
from torchld.sources.locks.pip import Pip, wrong_hash
from torchld.sources.locks.secrets import Secrets
from torchld.sources.store import Store

_AT_ONCE = 4


def install(file: Path, wanted: Wanted, markers: Mapping[str, str], store: Store) -> Install:
    secrets = Secrets()
    try:
        found = _install(file, wanted, markers, store, secrets)
    except InputError as error:
        raise InputError(secrets.hidden(str(error))) from None  # Its causes have them too.
    unchecked = tuple((name, secrets.hidden(why)) for name, why in found.unchecked)
    return found._replace(unchecked=unchecked)


def _install(
    file: Path, wanted: Wanted, markers: Mapping[str, str], store: Store, secrets: Secrets
) -> Install:
    if file.suffix.lower() == ".toml":
        lock = pylock.read(file, markers, wanted)
    else:
        lock = requirements_file.read(file, markers, secrets)
    if not (pins := _one_of_each(lock.pins)):
        raise InputError(f"{file}: it pins nothing for {wanted}")
    fetcher = _Fetcher(Pip(lock.options, wanted), wanted, store)
    folders = {pin: None if pin.needs_build else fetcher.stored(pin) for pin in pins}
    absent = [pin for pin, folder in folders.items() if not (folder or pin.needs_build)]
    folders.update(fetcher.fetch_all(absent))
    parts = (
        _of_wheel(folder) if folder else _of_source(pin, wanted, store.scratch)
        for pin, folder in folders.items()
    )
    return sum(parts, Install(python_abi=wanted.abi))


def _one_of_each(pins: list[Pin]) -> list[Pin]:
    by_name: dict[str, Pin] = {}
    for pin in pins:
        first = by_name.setdefault(pin.name or pin.source, pin)
        if (first.version, first.source) != (pin.version, pin.source):
            raise InputError(f"{pin.where}: {pin} contradicts {first}, at {first.where}")
        by_name[pin.name or pin.source] = first if first.hashes else pin
    return list(by_name.values())


def _of_wheel(folder: Path) -> Install:
    return Install(tuple(map(str, folder.glob("*/site-packages"))), unpacked=(str(folder),))


def _of_source(pin: Pin, wanted: Wanted, scratch: Path) -> Install:
    """It gets metadata alone, so that what requires it does not find it lost."""
    why = "is locked as source" if pin.needs_build else f"has no wheel for {wanted}"
    unchecked = ((pin.name, f"{pin} {why}"),)
    if not pin.name:
        return Install(unchecked=unchecked)
    root, version = tempfile.mkdtemp(dir=scratch), re.sub(r"[^\w.+!]", "_", pin.version or "source")
    info = Path(root, f"{pin.name.replace('-', '_')}-{version}.dist-info")
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {pin.name}\nVersion: {version}\n", "utf-8")
    return Install((root,), unpacked=(root,), unchecked=unchecked)


@dataclass(frozen=True)
class _Fetcher:
    pip: Pip
    wanted: Wanted
    store: Store

    def stored(self, pin: Pin) -> Path | None:
        """A pin leads to the hash of the wheel that pip chose for it."""
        pointer = None if os.path.isfile(pin.source) else self.store.find(self._key(pin))
        return pointer and self.store.find(f"wheel-{(pointer / 'sha256').read_text()}")

    def fetch_all(self, pins: list[Pin]) -> dict[Pin, Path | None]:
        folders = {}
        if remote := [pin for pin in pins if not os.path.isfile(pin.source)]:
            _tell(f"Fetching {len(remote)} of the lock's wheels, for {self.wanted}.")
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            jobs = {pool.submit(self._fetch, pin): pin for pin in pins}
            try:
                for number, job in enumerate(as_completed(jobs), 1):
                    folders[jobs[job]] = job.result()
                    if remote:
                        _tell(f"[{number}/{len(pins)}] {jobs[job]}")
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                self.pip.stop()
        return folders

    def _key(self, pin: Pin) -> str:
        what = (str(pin), pin.source, sorted(pin.hashes) or self.pip.sources, self.wanted)
        return f"pin-{hashlib.sha256(repr(what).encode()).hexdigest()[:32]}"

    def _fetch(self, pin: Pin) -> Path | None:
        if os.path.isfile(pin.source):
            path = Path(pin.source)
            kinds = {each.partition(":")[0] for each in pin.hashes}
            if kinds and not any(f"{kind}:{_hash(path, kind)}" in pin.hashes for kind in kinds):
                raise InputError(f"{pin.where}: {wrong_hash(pin, _hash(path))}")
            return self._keep(path, _hash(path))
        if pin.source and "://" not in pin.source:
            raise InputError(f"{pin.where}: {pin.source}: no such file")
        with tempfile.TemporaryDirectory(dir=self.store.scratch) as folder:
            if (wheel := self.pip.download(pin, Path(folder))) is None:
                return None
            kept = self._keep(wheel, digest := _hash(wheel))
        if pin.hashes or not pin.source:  # What a URL alone leads to may change.
            self.store.entry(self._key(pin), lambda entry: (entry / "sha256").write_text(digest))
        return kept

    def _keep(self, wheel: Path, digest: str) -> Path:
        return self.store.entry(
            f"wheel-{digest}",
            lambda folder: wheels.Installer(folder, None, whole=False).wheel(wheel),
        )


def _hash(path: Path, kind: str = "sha256") -> str:
    digest = hashlib.new(kind)
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _tell(line: str) -> None:
    if sys.stderr:
        print(line, file=sys.stderr, flush=True)
