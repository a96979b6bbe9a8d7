"""Brings a lock's wheels into the store, each thinned and under its hash."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from torchld.errors import InputError
from torchld.sources import wheels
from torchld.sources.install import Install, sites_of
from torchld.sources.locks.lock_file import LockFile
from torchld.sources.locks.pins import Lock, Pin
from torchld.sources.locks.tool import Tool, verified_digest
from torchld.sources.locks.wanted import Wanted
from torchld.sources.store import Store

_AT_ONCE = 4


def install(file: LockFile, lock: Lock, wanted: Wanted, store: Store) -> Install:
    """It updates the lock's pins with what the index tells of those that have no wheel."""
    with file.reading():
        pins, fetcher = _one_of_each(lock.pins), _Fetcher(file.tool(lock, wanted), wanted, store)
        found = {
            pin: pin if pin.needs_build or pin.obstacle else fetcher.stored(pin) for pin in pins
        }
        found.update(fetcher.fetch_all([pin for pin, each in found.items() if each is None]))
    result, lock.pins = Install(python_abi=wanted.abi), []
    for pin, each in found.items():
        lock.pins.append(each if isinstance(each, Pin) else pin)
        if isinstance(each, Path):
            result += _of_wheel(each)
        elif each:
            result += _without_wheel(each, file.secrets.hidden(str(each)), wanted, store.scratch)
    return result


def _one_of_each(pins: list[Pin]) -> list[Pin]:
    by_name: dict[str, Pin] = {}
    for pin in pins:
        first = by_name.setdefault(pin.name or pin.source, pin)
        if (first.version, first.source) != (pin.version, pin.source):
            raise InputError(f"{pin.where}: {pin} contradicts {first}, at {first.where}")
        by_name[pin.name or pin.source] = first if first.hashes else pin
    return list(by_name.values())


def _of_wheel(folder: Path) -> Install:
    roots = (*folder.glob("*/site-packages"), *sites_of(folder / "prefix"))
    return Install(tuple(map(str, roots)), unpacked=(str(folder),))


def _without_wheel(pin: Pin, label: str, wanted: Wanted, scratch: Path) -> Install:
    """It gets metadata alone, so that what requires it does not find it lost."""
    if pin.obstacle:
        why = f"{label} cannot be installed for {wanted}, since it {pin.obstacle}"
        result = Install(uninstallable=((pin.name, why),))
    else:
        result = Install(unchecked=((pin.name, f"{label} is locked only as source"),))
    if not pin.name:
        return result
    root, version = tempfile.mkdtemp(dir=scratch), re.sub(r"[^\w.+!]", "_", pin.version or "source")
    info = Path(root, f"{re.sub(r'[^a-z0-9]', '_', pin.name)}-{version}.dist-info")
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {pin.name}\nVersion: {version}\n", "utf-8")
    return result + Install((root,), unpacked=(root,))


@dataclass(frozen=True)
class _Fetcher:
    tool: Tool
    wanted: Wanted
    store: Store

    def stored(self, pin: Pin) -> Path | None:
        """A pin leads to the entry of the wheel that was chosen for it."""
        pointer = None if os.path.isfile(pin.source) else self.store.find(self._key(pin))
        return pointer and self.store.find((pointer / "key").read_text())

    def fetch_all(self, pins: Sequence[Pin]) -> dict[Pin, Path | Pin]:
        found = {}
        if remote := [pin for pin in pins if not os.path.isfile(pin.source)]:
            size = f"{sum(pin.size for pin in remote) / 1e6:,.0f} MB"
            size = size if all(pin.size for pin in remote) else "size unknown"
            tell(f"Fetching {len(remote)} of the lock's wheels ({size}), for {self.wanted}.")
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            jobs = {pool.submit(self._fetch, pin): pin for pin in pins}
            try:
                for number, job in enumerate(as_completed(jobs), 1):
                    found[jobs[job]] = job.result()
                    if remote:
                        tell(f"[{number}/{len(pins)}] {jobs[job].name} {jobs[job].version}")
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                self.tool.stop()
        return found

    def _key(self, pin: Pin) -> str:
        proof = sorted({*pin.hashes, *pin.checksums}) or (pin.index_url, self.tool.sources)
        what = (type(self.tool), str(pin), pin.source, proof, self.wanted, self.wanted.python)
        return f"pin-{hashlib.sha256(repr(what).encode()).hexdigest()[:32]}"

    def _fetch(self, pin: Pin) -> Path | Pin:
        if os.path.isfile(pin.source):
            return self._keep(pin, Path(pin.source))[1]
        if pin.source and "://" not in pin.source:
            raise InputError(f"{pin.where}: {pin.source}: no such file")
        with tempfile.TemporaryDirectory(dir=self.store.scratch) as folder:
            if isinstance(fetched := self.tool.fetch(pin, Path(folder)), Pin):
                return fetched
            key, kept = self._keep(pin, fetched)
        if pin.hashes or pin.checksums or not pin.source:  # What a URL alone leads to may change.
            self.store.entry(self._key(pin), lambda entry: (entry / "key").write_text(key))
        return kept

    def _keep(self, pin: Pin, fetched: Path) -> tuple[str, Path]:
        """Its key in the store, and its folder there."""
        if fetched.is_file():
            key = f"wheel-{verified_digest(pin, fetched)}"
            return key, self.store.entry(key, lambda to: _installer(to).wheel(fetched))
        records = b"".join(map(Path.read_bytes, fetched.glob("**/*.dist-info/RECORD")))
        key = f"prefix-{hashlib.sha256(repr((pin.checksums, records)).encode()).hexdigest()}"
        return key, self.store.entry(key, lambda to: _installer(to).prefix(fetched))


def _installer(folder: Path) -> wheels.Installer:
    return wheels.Installer(folder, None, whole=False)


def tell(line: str) -> None:
    if sys.stderr:
        print(line, file=sys.stderr, flush=True)
