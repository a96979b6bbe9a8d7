"""Machines made of namespaces. They reach nothing but themselves and each other."""

import contextlib
import subprocess

from harness import tools
from harness.commands import environment, output, run

_HOSTS = "127.0.0.1 localhost\n10.0.0.1 node0\n10.0.0.2 node1\n"
# The kernel ends all of a node's processes together with its first.
_NODE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_BOOT = """
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
mount -t tmpfs none /dev/shm
ip link set lo up
"""


class Node:
    def __init__(self, pid):
        self._enter = [
            *_as_owner_of(pid),
            *("--net", "--uts", "--mount", f"--pid=/proc/{pid}/ns/pid_for_children"),
        ]

    def run(self, *command, **options):
        return run(*self._enter, *command, **options)

    def start(self, *command, log, env=None):
        """Start a server, which lasts as long as the node."""
        with log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            words = list(map(str, (*self._enter, *command)))
            return subprocess.Popen(words, env=environment(env), **streams)


@contextlib.contextmanager
def one(folder):
    """A node that has only loopback."""
    with _held(["unshare", "--map-root-user", *_NODE[1:]], _BOOT, "localhost", _etc(folder)) as pid:
        yield Node(pid)


@contextlib.contextmanager
def two(folder):
    """`node0` and `node1`, joined by a veth pair."""
    etc = _etc(folder)
    with (
        _held(["unshare", "--map-root-user", "--net"], "") as outer,
        _held([*_as_owner_of(outer), *_NODE], _BOOT, "node0", etc) as first,
        _held([*_as_owner_of(outer), *_NODE], _BOOT, "node1", etc) as second,
    ):
        cable = f"name eth0 netns {first} type veth peer name eth0 netns {second}"
        output(run(*_as_owner_of(outer), "--net", "ip", "link", "add", *cable.split()))
        pair = Node(first), Node(second)
        for number, node in enumerate(pair, 1):
            output(node.run("ip", "address", "add", f"10.0.0.{number}/24", "dev", "eth0"))
            output(node.run("ip", "link", "set", "eth0", "up"))
        yield pair


def _as_owner_of(pid):
    return ["nsenter", f"--target={pid}", "--user", "--preserve-credentials"]


def _etc(folder):
    """With these files, no name is looked up in DNS."""
    tools.system_packages({"ip": "iproute2"})
    (folder / "hosts").write_text(_HOSTS)
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    return folder


@contextlib.contextmanager
def _held(unshare, script, *arguments):
    """The id of a process that keeps new namespaces until its input closes."""
    command = [*unshare, "sh", "-ec", f"{script}\necho ready\nexec cat", "sh", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if process.stdout.readline() != b"ready\n":
            raise tools.SetupError(f"{' '.join(unshare)} could not set up a node")
        yield process.pid
