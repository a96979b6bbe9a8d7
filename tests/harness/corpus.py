"""The projects of the corpus, and what its other modules share.

| Module | Job |
|---|---|
| `corpus_wheels` | installs one real wheel, and reads what it holds |
| `corpus_cases` | makes a project's installs, whole and broken |
| `corpus_oracle` | imports from one of those with plain Python |
| `corpus_verdicts` | compares the check with that import |
| `corpus_fixes` | compares `torchld fix` with that import |
| `corpus_run` | runs many projects, and can go on where it stopped |
"""

import functools
import os
import re
import zlib
from pathlib import Path

from harness import tools
from harness.commands import TORCHLD

LISTS = {
    name: re.sub(r"#.*", "", (tools.REPOSITORY / f"tests/corpus/{name}.txt").read_text()).split()
    for name in ("wheels", "more_wheels", "wrappers_and_others")
}
WHEELS = [wheel for wheels in LISTS.values() for wheel in wheels]
# With these variables, torchld finds the wheels that the tests have put into uv's cache.
FOR_FIX = {
    "XDG_CACHE_HOME": tools.CACHE / "wheels",
    "PATH": f"{TORCHLD.parent}:{os.environ['PATH']}",
}


def project(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def shuffled(names):
    """Return the names in an order that looks random, and is the same in every run."""
    return sorted(names, key=lambda name: zlib.crc32(name.encode()))


@functools.cache
def host_cuda():
    """Return the folders of this host's own CUDA, each before those that contain it."""
    cached = re.findall(r"libcudart\S* .*=> (.*)/", tools.run("/sbin/ldconfig", "-p"))
    toolkits = {*map(os.path.realpath, (*cached, *Path("/usr/local").glob("cuda*")))}
    return sorted(toolkits, reverse=True)


def isolated():
    """Starts a command with no network, and with this host's own CUDA covered up."""
    script = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1"; shift; done; shift; exec "$@"'
    return ["unshare", "-rmn", "sh", "-c", script, "sh", *host_cuda(), "--"]
