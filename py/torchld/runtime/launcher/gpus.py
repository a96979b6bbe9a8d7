"""Gives a test its own GPUs, among all the tests that run on this machine at the same time.

A device has a lock file, which stays empty. A test locks the whole of it, or an equal part if tests
share devices. The system frees the lock when the process ends, however that comes about.
"""

from __future__ import annotations

import os
import sys
import time

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_LOCKED_BYTES = 1 << 30
_POLL_SECONDS = 0.1


def reserve(count: int, tests_per_gpu: int) -> None:
    """Wait for `count` devices and hide the others, or end the process."""
    visible = os.environ.get(_VARIABLE)
    devices = _of_machine() if visible is None else _named_in(visible)
    if len(devices) < count:
        source = "nvidia-smi lists" if visible is None else f"{_VARIABLE} names"
        sys.exit(
            f"torchld: this test needs {count} GPU{'s' * (count > 1)}, but {source}"
            f" {len(devices) or 'none'}. Leave such tests out with"
            " --test_tag_filters=-requires-gpu."
        )
    try:
        os.environ[_VARIABLE] = ",".join(_take(devices, count, tests_per_gpu))
    except OSError as error:
        sys.exit(f"torchld: cannot reserve a GPU: {error}")


def _take(devices: list[str], count: int, tests_per_gpu: int) -> list[str]:
    # Only the test whose turn it is gathers devices, so none is starved and no two deadlock.
    turn, files = _open("turn"), {device: _open(device) for device in devices}
    size = _LOCKED_BYTES // tests_per_gpu
    taken: list[str] = []
    rounds, has_turn = 0, False
    while True:
        if has_turn := has_turn or _try_lock(turn, 0, 1):
            for part in range(tests_per_gpu):  # An idle device goes before a shared one.
                for device in (each for each in devices if each not in taken):
                    if len(taken) < count and _try_lock(files[device], part * size, size):
                        taken.append(device)
        if len(taken) == count:
            break
        if (rounds := rounds + 1) == 10:
            print("torchld: waiting for other tests to free a GPU.", file=sys.stderr, flush=True)
        time.sleep(_POLL_SECONDS)
    for descriptor in (turn, *(files[each] for each in devices if each not in taken)):
        os.close(descriptor)
    for device in taken:
        os.set_inheritable(files[device], True)  # So the lock outlasts an `exec`.
    return sorted(taken, key=devices.index)


def _named_in(text: str) -> list[str]:
    """As for CUDA, the list ends at its first entry that names no device, such as -1."""
    devices = []
    for entry in map(str.strip, text.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        devices.append(entry)
    return list(dict.fromkeys(devices))


def _of_machine() -> list[str]:
    """CUDA itself cannot be asked, since it reads the variable only once."""
    with os.popen(f"nvidia-smi -L 2>{os.devnull}") as listing:
        return [str(n) for n, _ in enumerate(x for x in listing if x.startswith("GPU "))]


def _open(name: str) -> int:
    """Each sandbox has its own /tmp, but they share /dev/shm. So do all users, on purpose."""
    shared = os.path.expandvars(r"%SYSTEMROOT%\Temp") if os.name == "nt" else "/dev/shm"
    folder = os.environ.get("TORCHLD_GPU_LOCKS") or shared
    path = os.path.join(folder, f"torchld-gpu-{name.replace('/', '-')}")
    flags, mask = os.O_RDWR | getattr(os, "O_NOFOLLOW", 0), os.umask(0)
    try:
        return os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:  # Linux may refuse O_CREAT on another user's file.
        return os.open(path, flags)
    finally:
        os.umask(mask)


def _try_lock(descriptor: int, start: int, size: int) -> bool:
    os.lseek(descriptor, start, os.SEEK_SET)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, size)
        else:
            os.lockf(descriptor, os.F_TLOCK, size)
    except (BlockingIOError, PermissionError):
        return False
    return True
