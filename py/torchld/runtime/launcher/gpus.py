"""Gives a test its own GPUs, among all the tests that run on this machine at the same time.

A device is a whole GPU, or one slice of a GPU that is partitioned with MIG. It has a lock file,
which stays empty. A test locks the whole of it, or an equal part if tests share devices. The system
frees the lock when the process ends, however that comes about.
"""

from __future__ import annotations

import os
import sys
import time

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_LOCKED_BYTES = 1 << 30
_POLL_SECONDS = 0.1

# By a GPU's number, its UUID and the UUIDs of its MIG slices.
_Gpus = dict[str, tuple[str, list[str]]]


def reserve(count: int, tests_per_gpu: int) -> None:
    """Wait until `count` devices are free, lock them, and hide all other devices from CUDA.

    Up to `tests_per_gpu` tests may share a device. If there are too few devices, or they cannot be
    locked, this ends the process.
    """
    visible = os.environ.get(_VARIABLE)
    gpus = _list_gpus()
    devices = _available_devices(visible, gpus)
    if len(devices) < count:
        source = "nvidia-smi lists" if visible is None else f"{_VARIABLE} names"
        sys.exit(
            f"torchld: this test needs {count} {'GPUs' if count > 1 else 'GPU'}, but {source}"
            f" {len(devices) or 'none'}. Leave such tests out with"
            " --test_tag_filters=-requires-gpu."
        )
    try:
        by_lock = {_lock_name(device, gpus): device for device in _usable_together(devices, count)}
        taken = [by_lock[name] for name in _take(list(by_lock), count, tests_per_gpu)]
    except OSError as error:
        sys.exit(f"torchld: cannot reserve a GPU: {error}")
    os.environ[_VARIABLE] = ",".join(taken)
    if count > 1 and any(map(_is_slice, taken)):
        print(
            "torchld: there are too few whole GPUs, so this test gets MIG slices. CUDA may show"
            f" a process only one of them, so give each process one entry of {_VARIABLE}.",
            file=sys.stderr,
            flush=True,
        )


def _available_devices(visible: str | None, gpus: _Gpus) -> list[str]:
    """Return the devices that `visible` names, or all of the machine's if it is None."""
    entries = list(gpus) if visible is None else _named_in(visible)
    if not any(slices for _, slices in gpus.values()):
        return list({_lock_name(entry, gpus): entry for entry in entries}.values())
    # CUDA numbers devices in another way once there are slices, so only UUIDs are safe.
    devices = []
    for entry in entries:
        for number, (uuid, slices) in gpus.items():
            if entry == number or uuid.startswith(entry):  # CUDA accepts the start of a UUID.
                devices += slices or [uuid]
                break
        else:
            devices.append(entry)
    return list(dict.fromkeys(devices))


def _lock_name(device: str, gpus: _Gpus) -> str:
    """Return the name of a device's lock, which is the same for a GPU's number and for its UUID."""
    for number, (uuid, _) in gpus.items():
        if uuid.startswith(device):
            return number
    return device


def _usable_together(devices: list[str], count: int) -> list[str]:
    """Return the devices from which to choose `count`, preferring whole GPUs for several.

    CUDA hides whole GPUs from a process that can see a slice.
    """
    if count > 1:
        whole = [device for device in devices if not _is_slice(device)]
        slices = [device for device in devices if _is_slice(device)]
        for candidates in (whole, slices):
            if len(candidates) >= count:
                return candidates
    return devices


def _is_slice(device: str) -> bool:
    return device.startswith("MIG-")


def _take(devices: list[str], count: int, tests_per_gpu: int) -> list[str]:
    """Wait until `count` of the devices are locked for this process, and return them."""
    # Only the test whose turn it is gathers devices, so none is starved and no two deadlock.
    turn = _open("turn")
    files = {device: _open(device) for device in devices}
    size = _LOCKED_BYTES // tests_per_gpu
    taken: list[str] = []
    rounds = 0
    has_turn = False
    while True:
        if not has_turn:
            has_turn = _try_lock(turn, 0, 1)
        if has_turn:
            for part in range(tests_per_gpu):  # An idle device goes before a shared one.
                for device in devices:
                    is_wanted = len(taken) < count and device not in taken
                    if is_wanted and _try_lock(files[device], part * size, size):
                        taken.append(device)
        if len(taken) == count:
            break
        rounds += 1
        if rounds == 10:
            print("torchld: waiting for other tests to free a GPU.", file=sys.stderr, flush=True)
        time.sleep(_POLL_SECONDS)
    for descriptor in (turn, *(files[device] for device in devices if device not in taken)):
        os.close(descriptor)
    for device in taken:
        os.set_inheritable(files[device], True)  # So the lock outlasts an `exec`.
    return sorted(taken, key=devices.index)


def _named_in(text: str) -> list[str]:
    """Return the devices in a value of CUDA_VISIBLE_DEVICES.

    As in CUDA, the list ends at its first entry that names no device, such as -1.
    """
    devices = []
    for entry in map(str.strip, text.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        devices.append(entry)
    return list(dict.fromkeys(devices))


def _list_gpus() -> _Gpus:
    """Return the machine's GPUs.

    CUDA itself cannot be asked, since it reads CUDA_VISIBLE_DEVICES only once, and would then miss
    the value that `reserve` sets. So this parses the output of `nvidia-smi -L`:

        GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d5ba0d6)
          MIG 1g.5gb      Device  0: (UUID: MIG-c6d4f1ef)
    """
    gpus: _Gpus = {}
    slices: list[str] = []
    with os.popen(f"nvidia-smi -L 2>{os.devnull}") as listing:
        for line in listing:
            uuid = line.partition("(UUID:")[2].partition(")")[0].strip()
            if line.startswith("GPU "):
                slices = []
                gpus[str(len(gpus))] = (uuid, slices)
            elif _is_slice(uuid):
                slices.append(uuid)
    return gpus


def _open(name: str) -> int:
    """Open or create the lock file `name`, and return its descriptor.

    Each of Bazel's sandboxes has its own /tmp, but all of them share /dev/shm. All users share the
    same lock files, on purpose.
    """
    shared = os.path.expandvars(r"%SYSTEMROOT%\Temp") if os.name == "nt" else "/dev/shm"
    folder = os.environ.get("TORCHLD_GPU_LOCKS") or shared
    path = os.path.join(folder, f"torchld-gpu-{name.replace('/', '-')}")
    flags = os.O_RDWR | getattr(os, "O_NOFOLLOW", 0)
    mask = os.umask(0)
    try:
        return os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:  # Linux may refuse O_CREAT on another user's file.
        return os.open(path, flags)
    finally:
        os.umask(mask)


def _try_lock(descriptor: int, start: int, size: int) -> bool:
    """Lock a range of a file without waiting. Return whether that worked."""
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
