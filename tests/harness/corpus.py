"""Real wheels, whole and broken, and what a real `import` makes of each."""

import csv
import functools
import os
import re
import tempfile
import zlib
from importlib.metadata import Distribution
from pathlib import Path
from subprocess import TimeoutExpired

from harness import stacks, tools
from harness.commands import launch_command, run

_LINES = (tools.REPOSITORY / "tests/corpus/wheels.txt").read_text().splitlines()
WHEELS = [word for line in _LINES if not line.startswith("#") for word in line.split()]
AS_RESOLVED = "as resolved"
_NOT_FOR_IMPORT = {"benchmarks", "bin", "doc", "docs", "example", "examples", "test", "tests"}


def half(wheel):
    return ("first", "second")[zlib.crc32(wheel.encode()) % 2]


def project(wheel):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", wheel)[0]).lower()


@functools.cache
def _files(root):
    (record,) = root.glob("*.dist-info/RECORD")
    return [row[0] for row in csv.reader(record.read_text().splitlines())]


def _is_native(root):
    return any(re.search(r"\.so(\.\d|$)", name) for name in _files(root))


def _required(root):
    (info,) = root.glob("*.dist-info")
    return set(map(project, Distribution.at(info).requires or ()))


def installs(wheel):
    """By name: the wheel as resolved, less each native requirement, and with the other NumPy.

    What it needs only through another wheel of the corpus is dropped in that wheel's turn.
    """
    roots, listed = stacks.split(wheel, wheels_only=True), set(map(project, WHEELS))
    yield AS_RESOLVED, roots
    names = [project(wheel)]
    for name in names:
        if name == names[0] or name not in listed:
            names += sorted(_required(roots[name]).intersection(roots).difference(names))
    for name in (each for each in names[1:] if _is_native(roots[each])):
        yield f"without {name}", {other: root for other, root in roots.items() if other != name}
    if "numpy" in roots and names[0] != "numpy":
        other = "numpy==2.4.6" if roots["numpy"].name.startswith("numpy==1") else "numpy==1.26.4"
        yield f"with {other}", {**roots, "numpy": stacks.root(other)}


def top_level_modules(root):
    """The outermost packages and modules of a wheel, the public ones if it has any."""
    found = set()
    for path in map(Path, _files(root)):
        name = path.name.partition(".")[0]
        if path.suffix in (".py", ".so") and all(map(str.isidentifier, (*path.parts[:-1], name))):
            is_module = path.suffix == ".py" or not re.fullmatch(r"lib[^.]*\.so", path.name)
            if is_module and (name == "__init__" or len(path.parts) == 1):
                found.add(".".join(path.parts[:-1]) or name)
    outermost = {a for a in found if not any(a.startswith(f"{b}.") for b in found)}
    wanted = {each for each in outermost if _NOT_FOR_IMPORT.isdisjoint(each.split("."))}
    return sorted({each for each in wanted if "._" not in f".{each}"} or wanted)


@functools.cache
def isolated():
    """Starts a command with no network, and with this host's own CUDA covered up."""
    cached = re.findall(r"libcudart\S* .*=> (.*)/", tools.run("/sbin/ldconfig", "-p"))
    toolkits = {*map(os.path.realpath, (*cached, *Path("/usr/local").glob("cuda*")))}
    script = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1"; shift; done; shift; exec "$@"'
    return ["unshare", "-rmn", "sh", "-c", script, "sh", *sorted(toolkits, reverse=True), "--"]


def import_failure(name, roots):
    """What a launched Python says if it cannot import that project. Otherwise ""."""
    code = "".join(f"import {module}\n" for module in top_level_modules(roots[name]))
    with tempfile.TemporaryDirectory() as home:
        variables = {"HOME": home, "PYTHONPYCACHEPREFIX": tools.CACHE / "wheels" / "bytecode"}
        command = launch_command(roots.values(), "-c", f"{code}import os; os._exit(0)")
        try:
            done = run(*isolated(), *command, env=variables, cwd=home, timeout=300)
        except TimeoutExpired:
            return "The import did not end."
    return (done.stderr[-2000:].strip() or f"Status {done.returncode}.") if done.returncode else ""


# What the lock has no say in. The test host has no driver, and lacks some desktop libraries.
_HOSTS_FAULT = re.compile(r"cannot open shared object|driver|executable stack|PortAudio", re.I)
_NATIVE_FAULT = re.compile(r"undefined symbol|version `|_ARRAY_API|multiarray|size changed|NumPy 1")


def outcome(case, failure, first_failure, errors, roots):
    """How a check's errors compare with the import. `first_failure` is that as resolved."""
    if case != AS_RESOLVED and first_failure:
        return "not comparable"
    if not failure:
        # A plugin, or a build of torch, that has lost a part of CUDA imports, but fails on a GPU.
        errors = [each for each in errors if not _is_lost_cuda(each)]
        # Another wheel of the install may be the broken one.
        blamed = {each["distribution"] for each in errors}
        return "imports" if all(_breaks_an_import(x, roots) for x in blamed) else "false alarm"
    if errors:
        return "caught"
    is_native = _NATIVE_FAULT.search(failure) and not _HOSTS_FAULT.search(failure)
    return "missed" if case.startswith("without") or is_native else "fails for another cause"


def _breaks_an_import(name, roots):
    """Its own, or that of a wheel that requires it."""
    users = [each for each, root in roots.items() if each == name or name in _required(root)]
    return any(import_failure(each, roots) for each in users)


def _is_lost_cuda(error):
    is_plugin = re.search(r"-(gpu|cuda\d*x?|cu\d+)\b|^torch$|^nvidia-", error["distribution"] or "")
    return is_plugin and re.match(r"lib(cu|nv|nccl)", error["library"] or "")
