"""The program that fetches a lock's wheels. So the index, credentials and proxy are the user's."""

from __future__ import annotations

import hashlib
import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchld.errors import InputError
from torchld.sources.locks.pins import Pin


class Tool(ABC):
    folder: Path | None = None  # Where it runs.

    def __init__(self) -> None:
        self._running: set[subprocess.Popen[str]] = set()
        self._is_stopped = False

    @property
    @abstractmethod
    def sources(self) -> object:
        """Changes with where it looks for a pin that has no hash."""

    @abstractmethod
    def fetch(self, pin: Pin, scratch: Path) -> Path | Pin:
        """The wheel's file, or a prefix with it installed. If it has none, the pin says why."""

    @abstractmethod
    def for_uv(self) -> tuple[list[str], dict[str, str]]:
        """The options and variables that lead uv to the same indexes."""

    def stop(self) -> None:
        self._is_stopped = True
        for process in list(self._running):
            process.terminate()

    def _run(
        self, command: Sequence[str], variables: Mapping[str, str]
    ) -> subprocess.CompletedProcess[str]:
        with subprocess.Popen(
            command,
            cwd=self.folder,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        ) as process:
            self._running.add(process)
            if self._is_stopped:
                process.terminate()
            try:
                output, errors = process.communicate()
            finally:
                process.terminate()
                self._running.remove(process)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)


def verified_digest(pin: Pin, wheel: Path) -> str:
    """The SHA-256 of a wheel that has the pin's hashes."""
    kinds = {each.partition(":")[0] for each in (*pin.hashes, *pin.checksums, "sha256")}
    for kind in (x for x in kinds if x not in hashlib.algorithms_available or "shake" in x):
        raise InputError(f"{pin.where}: {pin} has a hash of the unknown kind {kind}")
    digests = {kind: hashlib.new(kind) for kind in kinds}
    with wheel.open("rb") as file:
        while block := file.read(1 << 20):
            for each in digests.values():
                each.update(block)
    found = {f"{kind}:{each.hexdigest()}" for kind, each in digests.items()}
    if not found.issuperset(pin.checksums) or (pin.hashes and found.isdisjoint(pin.hashes)):
        raise InputError(f"{pin.where}: {wrong_hash(pin, digests['sha256'].hexdigest())}")
    return digests["sha256"].hexdigest()


def wrong_hash(pin: Pin, found: str) -> str:
    return (
        f"the wheel of {pin} has the hash {found}, which the lock does not list. Either the file"
        " has changed, or the lock is for another platform or Python"
    )
