"""Runs one command in the sandbox, and leaves none of its processes behind.

This file is a script that needs no installed package. `sandbox.py` starts it with the path of
a plan, and sends it SIGTERM to stop the command. There are three processes:

    this script -> the first process of the new PID namespace -> the command

When the second ends, the kernel kills everything else in its namespace. If the plan has no mounts,
there are no namespaces, and this script kills the command's descendants itself.

Nothing can be imported once the root has changed. So this file also imports the modules that
`bytes.decode` and `os.execvpe` would import later.
"""

from __future__ import annotations

import contextlib
import ctypes
import encodings.unicode_escape  # noqa: F401
import fcntl
import marshal
import os
import resource
import signal
import struct
import sys
import warnings  # noqa: F401

sys.path.append(os.path.abspath(f"{__file__}/../../.."))
from torchld.live import first_python

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

assert sys.platform == "linux"

# User, mount, PID, network, IPC and host name.
_NAMESPACES = 0x10000000 | 0x20000 | 0x20000000 | 0x40000000 | 0x08000000 | 0x04000000
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REMOUNT = 1, 2, 4, 8, 32
_MS_BIND, _MS_REC, _MS_PRIVATE, _MNT_DETACH = 1 << 12, 1 << 14, 1 << 18, 2
_PR_SET_PDEATHSIG, _PR_CAPBSET_DROP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 24, 36, 38
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_SIGNALS = {signal.SIGTERM, signal.SIGCHLD}
_SCRATCH_SIZE = "2g"

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: str | int | None) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    converted = [
        ctypes.c_ulong(each) if isinstance(each, int) else each and os.fsencode(each)
        for each in arguments
    ]
    result: int = getattr(_libc, function)(*converted)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def _enter_namespaces() -> None:
    """Become the only user of new namespaces, under the same number as before."""
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _NAMESPACES)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    _call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)


def _build_root(root: str, mounts: list[tuple[str, str, str]]) -> None:
    """Make a new root file system on the empty folder `root`, and give up the old one."""
    _call("mount", "tmpfs", root, "tmpfs", _MS_NOSUID, "mode=755")
    writable = set()
    for kind, path, source in mounts:
        target = root + path
        if kind == "link":
            os.symlink(source, target)
        elif kind == "file":
            os.close(os.open(target, os.O_CREAT | os.O_WRONLY, 0o644))
        else:
            os.mkdir(target, 0o755)
        if kind == "scratch":
            _call("mount", "tmpfs", target, "tmpfs", _MS_NOSUID, f"mode=1777,size={_SCRATCH_SIZE}")
            writable.add(path)
        elif kind != "link" and source:
            _call("mount", source, target, None, _MS_BIND | _MS_REC, None)
    os.mkdir(f"{root}/proc")
    _call("mount", "proc", f"{root}/proc", "proc", _MS_NOSUID | _MS_NODEV | _MS_NOEXEC, None)
    os.chdir(root)
    _call("pivot_root", ".", ".")
    _call("umount2", ".", _MNT_DETACH)
    os.chdir("/")
    for path in _mount_points():
        if path not in writable:
            # The kernel refuses to clear a flag that the mount had outside the namespace.
            kept = os.statvfs(path).f_flag & (_MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
            _call("mount", None, path, None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept, None)


def _mount_points() -> list[str]:
    with open("/proc/self/mountinfo", "rb") as file:
        escaped = [line.split(b" ")[4] for line in file]
    return [os.fsdecode(each.decode("unicode_escape").encode("latin-1")) for each in escaped]


def _start_loopback() -> None:
    """Let the command reach itself on 127.0.0.1. Some packages open a port as they are imported."""
    socket = _call("socket", 2, 2, 0)  # AF_INET and SOCK_DGRAM.
    fcntl.ioctl(socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.close(socket)


def _drop_capabilities() -> None:
    """Keep the command from undoing the read-only mounts, even if it runs as root."""
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    with open("/proc/sys/kernel/cap_last_cap") as file:
        last = int(file.read())
    for capability in range(last + 1):
        _call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)


def _become_command(plan: dict[str, Any]) -> NoReturn:
    if not plan["command"]:  # The caller only wants to know whether the sandbox can be made.
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.chdir(plan["folder"])
    program = plan.get("executable", plan["command"][0])
    try:
        os.execvpe(program, plan["command"], plan["variables"])
    except OSError as error:
        os.write(2, os.fsencode(f"{program}: {error.strerror}\n"))
        os._exit(127)


def _in_place_of_first_python(plan: dict[str, Any]) -> dict[str, Any]:
    """Run the plan's command up to its first Python. Return a plan to run that with our script."""
    python = first_python.run(_call, lambda: _become_command(plan), plan["bootstrap"])
    if isinstance(python, int):
        os._exit(_shell_status(python))
    is_absent = not os.path.exists(os.path.join(python.folder, python.main))
    kind = "absent" if python.kind == "script" and is_absent else python.kind
    report = ("python", python.options[0], python.folder, kind, python.main)
    os.write(plan["reports"], ascii(report).encode() + b"\n")
    return {
        "executable": python.executable,
        "command": [*python.options, *plan["script"]],
        "variables": python.variables | {"_TORCHLD_REPORT": str(plan["reports"])},
        "folder": python.folder,
    }


def _be_first_process(plan: dict[str, Any]) -> NoReturn:
    """Set the sandbox up from inside, run the command, and end when it ends."""
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    _build_root(plan["root"], plan["mounts"])
    _start_loopback()
    _drop_capabilities()
    if plan["script"]:
        plan = _in_place_of_first_python(plan)
    if (command := os.fork()) == 0:
        _become_command(plan)
    while (ended := os.wait())[0] != command:
        pass
    os._exit(_shell_status(ended[1]))


def _shell_status(status: int) -> int:
    """Return an exit status as a shell reports it: 128 plus the number of a fatal signal."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _supervise(child: int) -> int:
    """Wait until the child ends or SIGTERM arrives, and then kill whatever is left."""
    status = None
    while status is None and signal.sigwait(_SIGNALS) == signal.SIGCHLD:
        process, raw = os.waitpid(child, os.WNOHANG)
        status = _shell_status(raw) if process else None
    while children := _children():
        for each in children:
            os.kill(each, signal.SIGKILL)
            os.waitpid(each, 0)
    return 128 + signal.SIGKILL if status is None else status


def _children() -> list[int]:
    """Return this process's children. They include each orphan among its descendants."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _main() -> NoReturn:
    with open(sys.argv[1], "rb") as file:
        plan = marshal.load(file)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        if plan["mounts"] is not None:
            _enter_namespaces()
        _call("prctl", _PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
        _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if child := os.fork():
            os._exit(_supervise(child))
        if plan["mounts"] is None:
            _become_command(plan)
        _be_first_process(plan)
    except OSError as error:
        subject = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        os.write(2, os.fsencode(f"{subject}{error.strerror}\n"))
        os._exit(125)


if __name__ == "__main__":
    _main()
