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
from harness.commands import TORCHLD, check, launch_command, run

LISTS = {
    name: re.sub(r"#.*", "", (tools.REPOSITORY / f"tests/corpus/{name}.txt").read_text()).split()
    for name in ("wheels", "more_wheels")
}
WHEELS = [wheel for wheels in LISTS.values() for wheel in wheels]
# The wheels that `fix` has seen are kept in uv's cache for the next test.
FOR_FIX = {
    "XDG_CACHE_HOME": tools.CACHE / "wheels",
    "PATH": f"{TORCHLD.parent}:{os.environ['PATH']}",
}
AS_RESOLVED = "as resolved"
_NOT_FOR_IMPORT = {"benchmarks", "bin", "doc", "docs", "example", "examples", "test", "tests"}
_MOST_SUBMODULES = 6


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


def installs(wheel, scratch):
    """By name: the wheel as it resolves, and broken in each way that applies to it.

    What it needs only through another wheel of the corpus is dropped in that wheel's turn.
    """
    roots, listed = stacks.split(wheel, wheels_only=True), set(map(project, WHEELS))
    yield AS_RESOLVED, roots
    names = [own := project(wheel)]
    for name in names:
        if name == own or name not in listed:
            names += sorted(_required(roots[name]).intersection(roots).difference(names))
    natives = [each for each in names[1:] if _is_native(roots[each])]
    three = [*natives, *(each for each in names[1:] if each not in natives)][:3]
    for lost in (*([each] for each in natives), *[three] * (len(three) == 3)):
        yield f"without {', '.join(lost)}", {x: root for x, root in roots.items() if x not in lost}
    if "numpy" in roots and own != "numpy":
        other = "numpy==2.4.6" if roots["numpy"].name.startswith("numpy==1") else "numpy==1.26.4"
        yield f"with {other}", {**roots, "numpy": stacks.root(other)}
    for name in [each for each in natives if each != "numpy"][:1]:
        if older := _older_major(name, roots[name]):
            yield f"with an older {name}", {**roots, name: older}
    vendored = [x for x in _files(roots[own]) if re.search(r"(^|/)lib[^/.]*(\.so\.|-[^/]*\.so)", x)]
    if vendored := [each for each in vendored if (roots[own] / each).exists()]:
        copy, gone = stacks.merge([roots[own]], scratch / own), min(vendored, key=_shuffled)
        (copy / gone).unlink()
        yield f"with {Path(gone).name} deleted", {**roots, own: copy}


def _shuffled(text):
    return zlib.crc32(text.encode())


def _older_major(name, root):
    major, minor = (*map(int, re.findall(r"\d+", root.name.rpartition("=")[2])), 0)[:2]
    try:
        pins = stacks.pins(f"{name}<{major}" if major else f"{name}<0.{minor}", wheels_only=True)
    except tools.SetupError:
        return None
    return stacks.root(next(pin for pin in pins if project(pin) == name))


def _modules(root):
    """The name of each, with its file. A wheel may hold a whole prefix, which a `.pth` adds."""
    for path in (Path(each.rpartition("site-packages/")[2]) for each in _files(root)):
        parts = (*path.parts[:-1], path.name.partition(".")[0])
        is_module = path.suffix == ".py" or re.fullmatch(r"(?!lib[^.]*\.so).*\.so", path.name)
        if is_module and all(map(str.isidentifier, parts)) and _NOT_FOR_IMPORT.isdisjoint(parts):
            yield ".".join(parts).removesuffix(".__init__"), path


def top_level_modules(root):
    """The outermost packages and modules of a wheel, the public ones if it has any."""
    found = {x for x, path in _modules(root) if path.stem == "__init__" or len(path.parts) == 1}
    outermost = {a for a in found if not any(a.startswith(f"{b}.") for b in found)}
    return sorted({each for each in outermost if "._" not in f".{each}"} or outermost)


def submodules(root):
    """A sample of what users import below the top: native modules, or the Python around them."""
    natives = [name for name, path in _modules(root) if path.suffix == ".so"]
    public = {".".join(name.partition("._")[0].split(".")[:2]) for name in natives}
    wrappers = {name.replace("._", ".") for name in natives if name.count(".") == 1}
    public = public - set(top_level_modules(root)) or wrappers & dict(_modules(root)).keys()
    names = [x for x in public if "." in x and x[0] != "_"]
    return sorted(names, key=_shuffled)[:_MOST_SUBMODULES]


@functools.cache
def isolated():
    """Starts a command with no network, and with this host's own CUDA covered up."""
    cached = re.findall(r"libcudart\S* .*=> (.*)/", tools.run("/sbin/ldconfig", "-p"))
    toolkits = {*map(os.path.realpath, (*cached, *Path("/usr/local").glob("cuda*")))}
    script = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1"; shift; done; shift; exec "$@"'
    return ["unshare", "-rmn", "sh", "-c", script, "sh", *sorted(toolkits, reverse=True), "--"]


# It prints the name and the error of each module that fails. After a crash, the last name has none.
_IMPORT = """
import importlib, os, sys, traceback
results = open(sys.argv[1], "w", buffering=1)
for name in sys.argv[2:]:
    results.write(f"{name}\\0")
    try:
        importlib.import_module(name)
        results.write("\\0\\n")
    except BaseException:
        results.write(f"{traceback.format_exc()[-3000:]}\\0\\n")
os._exit(0)
"""


def _launched(roots, code, *arguments, home):
    variables = {"HOME": home, "PYTHONPYCACHEPREFIX": tools.CACHE / "wheels" / "bytecode"}
    command = launch_command(roots.values(), "-c", code, *arguments)
    return run(*isolated(), *command, env=variables, cwd=home, timeout=300, input="")


def import_failures(modules, roots):
    """What a launched Python says of each module that it cannot import."""
    with tempfile.TemporaryDirectory() as home:
        try:
            done = _launched(roots, _IMPORT, results := Path(home, "results"), *modules, home=home)
        except TimeoutExpired:
            return {modules[0]: "The import did not end."}
        rows = [row.partition("\0")[::2] for row in results.read_text().split("\0\n")]
    failures = {name: error for name, error in rows if error}
    crash = f"The process ended with status {done.returncode}. {done.stderr[-2000:]}"
    return failures | ({rows[-1][0]: crash} if done.returncode and rows[-1][0] else {})


_LACKS = re.compile(r"([\w.+-]+): cannot open shared object")
_NATIVE_FAULT = re.compile(
    r"undefined symbol|version `|_ARRAY_API|multiarray failed|size changed|NumPy 1|status -"
    r"|cannot open shared object|torchld: "
)


def outcomes(wheel, scratch):
    """For each install: its name, how the check compares with the import, and the evidence."""
    name, baseline = project(wheel), None
    for case, roots in installs(wheel, scratch):
        if baseline is None:
            tops, below = top_level_modules(roots[name]), submodules(roots[name])
        failures = import_failures([*tops, *below], roots)
        if baseline is None:
            baseline = failures
        elif baseline.keys() & tops:
            yield case, "not comparable", ""
            continue
        else:
            failures = {module: x for module, x in failures.items() if module not in baseline}
        report = check(*roots.values())
        yield case, *_outcome(case, failures, tops, report, roots)


def _outcome(case, failures, tops, report, roots):
    if errors := [each for each in report["findings"] if each["severity"] == "error"]:
        if failures:
            return "caught", ""
        # A plugin, or a build of torch, that has lost a part of CUDA imports, but fails on a GPU.
        wrong = [x for x in errors if not (_is_lost_cuda(x) or _really_fails(x, case, roots))]
        return ("false alarm", wrong[0]["message"]) if wrong else ("caught", "")
    if not report["ok"]:
        if case == AS_RESOLVED:
            return "false alarm", report["findings"][0]["message"]
        return f"undecided, and {'fails' if failures else 'imports'}", ""
    result = "imports" if not failures else "fails for another cause"
    for module, text in failures.items():
        if (lacking := _LACKS.findall(text)) and lacking[-1] in report["assumed_libraries"]:
            result = "needs a host library that the last line names"
        elif _NATIVE_FAULT.search(text) or (module in tops and not case.startswith(_MAY_FAIL)):
            return "missed", f"{module}: {text[-400:]}"
    return result, ""


# For these, only the words of the failure show that its cause is native.
_MAY_FAIL = (AS_RESOLVED, "with numpy", "with an older")


def _really_fails(error, case, roots):
    """Another wheel of the install may be the broken one. In a broken lock, so may one file."""
    name = error["distribution"]
    users = [each for each, root in roots.items() if each == name or name in _required(root)]
    if any(import_failures(top_level_modules(roots[each]), roots) for each in users):
        return True
    if case == AS_RESOLVED or name not in roots:
        return False
    if case == f"with {error['library']} deleted" and error["needed_by"]:
        return True  # The file that links it may be a program.
    modules = [x for x, path in _modules(roots[name]) if str(path) == error["needed_by"]]
    if modules and import_failures(modules, roots):
        return True
    is_linked = error["needed_by"] and "opened by name" not in error["message"]
    file = roots[name] / error["needed_by"] if is_linked else error["library"]
    with tempfile.TemporaryDirectory() as home:
        code = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
        return ".so" in str(file) and _launched(roots, code, file, home=home).returncode != 0


def _is_lost_cuda(error):
    is_plugin = re.search(r"-(gpu|cuda\d*x?|cu\d+)\b|^torch$|^nvidia-", error["distribution"] or "")
    return is_plugin and re.match(r"lib(cu|nv|nccl)", error["library"] or "")


def fixes(wheel, scratch):
    """For each broken lock that pins can mend and that does not pass: what `fix` makes of it."""
    name, lock, new = project(wheel), scratch / "requirements.txt", scratch / "new.txt"
    for case, roots in installs(wheel, scratch):
        if case == AS_RESOLVED:
            if import_failures(top_level_modules(roots[name]), roots):
                return
        elif not (case.endswith("deleted") or check(*roots.values())["ok"]):
            lock.write_text("".join(f"{root.name}\n" for root in roots.values()))
            options = ("--python=3.11", f"--output={new}")
            done = run(TORCHLD, "fix", lock, *options, env=FOR_FIX, timeout=3600)
            if done.returncode:
                yield case, "not mended", done.stdout + done.stderr[-500:]
                continue
            after = {project(pin): stacks.root(pin) for pin in new.read_text().split()}
            failures = import_failures(top_level_modules(after[name]), after)
            yield case, "called green, and fails" if failures else "mended", (done.stdout, failures)
