"""Locks and breaks the projects of `old_locks`, and judges what `torchld fix` makes of each.

No verdict relies on torchld. They come from the lock's own tool, the wheels' metadata and imports.
"""

import contextlib
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import time
from collections import defaultdict
from importlib.metadata import distributions

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness import commands, old_locks, tools
from harness.index import Index, sha256
from harness.old_locks import NEWEST_NUMPY, NO_WHEEL, OWN, VARIANTS

HOME = tools.CACHE / "old-locks"
FIXED, NOT_FIXED, MISSED = "fixed", "not fixed", "check missed it"
GREEN_BUT_FAILS, NEEDLESS = "called green but fails", "moved without need"
_REVISION = 1  # Raise it when you change how projects are written or locked.
_FEWEST_PROJECTS = 10
# The top of these packages loads none of their native code, or does without it silently.
_NATIVE_PARTS = {
    "PIL": ["PIL.Image"],
    "PyQt6": ["PyQt6.QtCore", "PyQt6.QtGui"],
    "cryptography": ["cryptography.hazmat.bindings._rust"],
    "google": ["google.protobuf.descriptor"],
    "lxml": ["lxml.etree"],
    "markupsafe": ["markupsafe._speedups"],
    "matplotlib": ["matplotlib.ft2font"],
    "msgpack": ["msgpack._cmsgpack"],
    "scipy": ["scipy.linalg"],
    "yaml": ["yaml._yaml"],
}
# Each module gets a process of its own, so that none is helped by a library that another loaded.
_IMPORT = """
import importlib, os, sys, traceback
for name in sys.argv[1:]:
    if not os.fork():
        try:
            importlib.import_module(name)
        except BaseException:
            traceback.print_exc(limit=-2)
            os._exit(1)
        os._exit(0)
    if os.wait()[1]:
        print(name, flush=True)
"""


def _hashes_of_own_wheels():
    return [sha256(each) for each in sorted(old_locks.own_indexes().rglob("*.whl"))]


def _poetry_cache():
    """Poetry remembers hashes by the name of a source, so its cache goes with the wheels."""
    key = str(_hashes_of_own_wheels())
    return tools.cached("old-locks/downloads/poetry", os.makedirs, key=key)


class Project:
    """A case's files in a folder, with its loopback indexes running and a log of each command."""

    def __init__(self, case, folder, stack):
        self.case, self.folder, self.log = case, folder / "project", folder / "log.txt"
        self.folder.mkdir(parents=True)
        self.venv, self.served, self.urls = self.folder / ".venv", folder / "served", {}
        stack.callback(tools.remove, self.venv)
        for name in case.indexes:
            shutil.copytree(old_locks.own_indexes() / name, self.served / name)
            self.urls[name] = stack.enter_context(Index(self.served, name)).url
        uv = tools.development_python().parent
        poetry = tools.venv("poetry", "poetry==2.2.1").parent
        self.env = {
            "PATH": f"{uv}:{poetry}:{os.environ['PATH']}",
            "VIRTUAL_ENV": self.venv,
            "XDG_CACHE_HOME": HOME / "downloads",
            "UV_CACHE_DIR": HOME / "downloads/uv",
            "POETRY_CACHE_DIR": _poetry_cache(),
            "POETRY_KEYRING_ENABLED": "false",
            "OPENBLAS_NUM_THREADS": 1,
            "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}",
        }
        self.must("uv", "venv", "--no-project", "--python", tools.python(), self.venv)

    def run(self, *command, env=None, **options):
        start, env = time.monotonic(), self.env | (env or {})
        done = commands.run(*command, env=env, cwd=self.folder, **options)
        shown = shlex.join("IMPORT" if each == _IMPORT else str(each) for each in command)
        with self.log.open("a") as log:
            log.write(f"$ {shown}\n{done.stdout}{done.stderr[-6000:]}")
            log.write(f"[status {done.returncode} after {time.monotonic() - start:.1f} s]\n\n")
        return done

    def must(self, *command, **options):
        done = self.run(*command, **options)
        if done.returncode:
            raise tools.SetupError(f"{self.case.name}: {done.args}:\n{done.stdout}{done.stderr}")
        return done.stdout

    @property
    def installs(self):
        """Each is named by the extra that it leaves out. Together they hold all of the lock."""
        return VARIANTS if self.case.layout == "variants" else (None,)

    def sync(self, left_out):
        """Install with the lock's own tool, which refuses a stale lock. Gives the error, if any."""
        everything = ("--all-extras", "--all-groups")
        if self.case.tool == "uv":
            options = ["--locked", "--no-build", "--all-packages", "--no-install-workspace"]
            options += [f"--no-extra={left_out}"] * bool(left_out)
            done = self.run("uv", "sync", *everything, *options)
        else:
            only_wheels = {"POETRY_INSTALLER_ONLY_BINARY": ":all:"}
            done = self.run("poetry", "sync", *everything, "--no-root", env=only_wheels)
        return f"The sync failed: {(done.stdout + done.stderr)[-1500:]}" if done.returncode else ""

    def installed(self):
        found = distributions(path=[str(self.venv / "lib/python3.11/site-packages")])
        return {canonicalize_name(each.name): each for each in found}

    def releases(self):
        return {name: each.version for name, each in self.installed().items()}

    def import_error(self):
        """Import each installed package that has native code. Gives the errors, if any."""
        files = (
            line.partition(",")[0]
            for each in self.installed().values()
            for line in each.read_text("RECORD").splitlines()
        )
        pattern = re.compile(r"(\w+)(/.*)?\.(abi3|cpython-[\w-]+)\.so")
        tops = {match[1] for match in map(pattern.fullmatch, files) if match}
        tops = sorted(top for top in tops if not top.endswith("__mypyc"))
        modules = [module for top in tops for module in _NATIVE_PARTS.get(top, [top])]
        done = self.run(self.venv / "bin/python", "-I", "-c", _IMPORT, *modules)
        if done.returncode or done.stdout:
            return f"Importing {', '.join(done.stdout.split())} failed: {done.stderr[-1500:]}"
        return ""

    def locked(self):
        """For each project in the lock, its releases with the index of each."""
        found = defaultdict(dict)
        for each in tomllib.loads((self.folder / self.case.lock).read_text())["package"]:
            source = each.get("source", {})
            found[each["name"]][each["version"]] = source.get("registry") or source.get("url")
        return dict(found)

    def declarations(self):
        """Where each requirement is declared, with all that it says but for its releases."""

        def walk(value, place):
            if isinstance(value, dict):
                for key, each in value.items():
                    yield from walk(each, (*place, key))
            elif isinstance(value, list):
                for each in value:
                    yield from walk(each, place)
            elif place[-2:-1] == ("dependencies",):
                yield place  # This is Poetry's short form, in which the value is the specifier.
            elif place[-1] == "version":
                yield place[:-1]
            elif any("dependenc" in key for key in place[-2:]):
                requirement = Requirement(value)
                yield (*place, requirement.name, *["marker"] * bool(requirement.marker))
            else:
                yield (*place, True if place[-1] == "markers" else value)

        found = set()
        for path in (self.folder / "pyproject.toml", *self.folder.glob("packages/*/*.toml")):
            found.update(walk(tomllib.loads(path.read_text()), (path.parent.name,)))
        # A requirement that keeps its marker is also still declared.
        return found | {each[:-1] for each in found if each[-1] == "marker"}

    def put(self, releases):
        """Force these releases into the venv. None takes a project out."""
        if gone := [name for name, release in releases.items() if not release]:
            self.must("uv", "pip", "uninstall", *gone)
        for name, release in releases.items():
            own = [f"--find-links={each}" for each in self.served.glob(f"*/{name}")]
            options = ("--no-deps", "--no-build", *own, *["--no-index"] * bool(own))
            options += ("--directory=..",)  # There, the project's own settings do not apply.
            if release:
                self.must("uv", "pip", "install", *options, f"{name}==={release}")


@contextlib.contextmanager
def _opened(case, folder):
    tools.remove(folder)
    with contextlib.ExitStack() as stack:
        yield Project(case, folder, stack)


def _old_pins(project):
    """The releases that the project would have locked on its date."""
    case = project.case
    bounds = {x.name: "" if x.bound in ("floor", "pin") else x.bound for x in case.declared}
    bounds |= {name: f"=={release}" for name, release in case.held.items()}
    lines = [f"{name}{bound}" for name, bound in bounds.items()]
    options = ("--universal", "--fork-strategy=fewest", f"--exclude-newer={case.date}")
    options += ("--no-header", "--no-annotate", "--only-binary=:all:")
    # What is held may be newer than the date.
    options += tuple(f"--exclude-newer-package={name}=false" for name in case.held)
    real = "\n".join(line for line in lines if not line.startswith(OWN))
    text = project.must("uv", "pip", "compile", *options, "-", input=real)
    own = [line for line in lines if line.startswith(OWN)]
    return [Requirement(line) for line in (*text.splitlines(), *own)]


def _lock_and_break(project):
    """Show that the old lock works and that the broken one does not."""
    case, fault, pins = project.case, project.case.fault, _old_pins(project)
    releases = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}

    def lock(*arguments, **options):
        old_locks.write_project(case, project.folder, releases, project.urls, **options)
        project.must(case.tool, "lock", *arguments)

    lock(pins=pins)
    for install in project.installs:
        if error := project.sync(install) or project.import_error():
            raise tools.SetupError(f"{case.name} fails before it is broken. {error}")
    healthy, move = project.locked(), f"{fault.moved}=={fault.bad}"
    if case.tool == "uv":
        lock("-P", "numpy" if move == f"numpy=={NEWEST_NUMPY}" else move, is_broken=True)
        project.must("uv", "lock", "--check")
    else:
        lock(is_broken=True, pins=[Requirement(move)])
        lock(is_broken=True)
        project.must("poetry", "check", "--lock")
    broken = project.locked()
    # For newer Pythons uv may add further releases, but no other project may lose its own.
    moved = {x for x in healthy.keys() & broken.keys() if healthy[x].keys() - broken[x].keys()}
    if moved != {fault.moved} or len(broken) <= _FEWEST_PROJECTS:
        raise tools.SetupError(f"{case.name} moved {moved}, and has {len(broken)} projects")

    errors, installed = [], []
    for install in project.installs:
        refusal = project.sync(install)
        if refusal and not (fault.kind == NO_WHEEL and fault.moved in refusal):
            raise tools.SetupError(f"{case.name} does not install. {refusal}")
        errors.append(refusal or project.import_error())
        installed.append(None if refusal else project.releases())
    if not any(errors):
        raise tools.SetupError(f"{case.name} still works after it is broken")
    return {"urls": project.urls, "errors": errors, "installed": installed}


def broken_project(case):
    """The cached folder with the case's broken project, and `facts.json` on how it fails."""

    def build(folder):
        with _opened(case, folder) as project:
            (folder / "facts.json").write_text(json.dumps(_lock_and_break(project), indent=2))

    hashes = _hashes_of_own_wheels() if case.indexes else []
    key = hashlib.sha256(f"{_REVISION} {case} {hashes}".encode()).hexdigest()
    return tools.cached(f"old-locks/broken/{case.name}", build, key=key)


def _restore(project, saved, old_urls):
    """Copy the broken project, and point it to the ports that its indexes have now."""
    shutil.copytree(saved / "project", project.folder, dirs_exist_ok=True)
    new = {url.rstrip("/"): project.urls[name].rstrip("/") for name, url in old_urls.items()}
    for path in (project.folder / "pyproject.toml", project.folder / project.case.lock):
        path.write_text(re.sub(r"http://127\.0\.0\.1:\d+", lambda x: new[x[0]], path.read_text()))
    if new and project.case.tool == "poetry":
        project.must("poetry", "lock")  # Its hash of the project covers the addresses.
    shutil.copytree(project.folder, project.folder.with_name("before"), ignore=_NO_VENV)


_NO_VENV = shutil.ignore_patterns(".venv")


def _requirements(project):
    """Each requirement of the installed wheels: who has it, on whom, and whether it is met."""
    installed = project.installed()
    pending = [(name, "") for name in installed]
    for name, extra in pending:
        for each in map(Requirement, installed[name].requires or ()):
            if each.marker and not each.marker.evaluate({"extra": extra}):
                continue
            other = installed.get(wanted := canonicalize_name(each.name))
            yield name, wanted, other and each.specifier.contains(other.version, prereleases=True)
            if other:
                pending += {(wanted, more) for more in each.extras}.difference(pending)


def _can_go_back(project, name, old, new):
    """Whether the install still works with this project at its old release.

    Projects that pin each other can only go back together, so those that it needs go with it.
    So does a project that only the new release brought in, which a sync would take out again.
    """
    fault, back, more = project.case.fault, set(), {name}
    added = new.keys() - old.keys() - {word for each in project.declarations() for word in each}
    try:
        while more:
            if fault.kind == NO_WHEEL and fault.moved in more and not _has_wheel(project, old):
                return False
            back |= more
            project.put({each: old.get(each) for each in more})
            requirements = list(_requirements(project))
            unmet = {each for *pair, is_met in requirements if not is_met for each in pair}
            unwanted = added - {wanted for _, wanted, _ in requirements}
            more = {each for each in (unmet | unwanted) - back if old.get(each) != new.get(each)}
        return not unmet and not project.import_error()
    finally:
        project.put({each: new.get(each) for each in back})


def _has_wheel(project, old):
    """Of the releases that lack a wheel, only the framework's CPU build has one after all."""
    return old[project.case.fault.moved].endswith("+cpu")


def _old_releases(known, before, new):
    """What the broken lock installs. If it did not install, each project has one build to match."""
    if known:
        return known
    variants = {release.partition("+")[2] for release in new.values()} | {""}
    return {
        name: release
        for name, releases in before.items()
        for release in releases
        if release.partition("+")[2] in variants
    }


def _judge(project, facts, fix):
    """The outcome, and the evidence for it."""
    case, before, declared = project.case, project.locked(), project.declarations()
    try:
        # The imports are judged on this machine. With no platform, a new glibc is only a warning.
        here = f"--platform=manylinux_{platform.libc_ver()[1].replace('.', '_')}_x86_64"
        done = project.run(fix, "fix", case.lock, "--python=3.11", here, "--format=json")
    except subprocess.TimeoutExpired:
        return NOT_FIXED, "fix did not end."
    if done.returncode:
        return NOT_FIXED, f"fix ended with {done.returncode}: {(done.stdout + done.stderr)[-1500:]}"
    installs = json.loads(done.stdout)["installs"]
    steps = next((each["steps"] for each in installs if each["steps"]), [])
    if not steps and not any(each["changes"] for each in installs):
        return MISSED, " ".join(facts["errors"])
    if steps[:1] != ["Run:"]:
        return NOT_FIXED, f"The user must edit by hand: {steps}"
    for step in steps[1:]:
        if (done := project.run("sh", "-c", step)).returncode:
            return NOT_FIXED, f"`{step}` failed: {(done.stdout + done.stderr)[-1500:]}"

    after, seen, verdicts = project.locked(), set(), defaultdict(list)
    for install, known in zip(project.installs, facts["installed"]):
        if error := project.sync(install) or project.import_error():
            return GREEN_BUT_FAILS, error
        new = project.releases()
        old = _old_releases(known, before, new)
        seen |= new.keys()
        for name in (name for name in new if old.get(name) != new[name]):
            move = f"{name} {old.get(name)} -> {new[name]}"
            verdicts[move].append(_can_go_back(project, name, old, new))

    if lost := declared - project.declarations():
        return NOT_FIXED, f"The project no longer declares {sorted(lost, key=str)}."
    both = sorted(before.keys() & after.keys())
    if strays := [x for x in both if set(before[x].values()) != set(after[x].values())]:
        return NOT_FIXED, f"These now come from another index: {strays}."
    # A pin that several installs share is needed if one of them needs it.
    needless = [move for move, can_go_back in verdicts.items() if all(can_go_back)]
    needless += [x for x in both if x not in seen and before[x].keys().isdisjoint(after[x])]
    return (NEEDLESS, ", ".join(needless)) if needless else (FIXED, ", ".join(verdicts))


def trial(case, fix=commands.TORCHLD):
    """Try `fix` on one case, and give the outcome with its evidence.

    The folder `runs/NAME` keeps the project before and after, the log and the outcome.
    """
    saved, folder = broken_project(case), HOME / "runs" / case.name
    facts = json.loads((saved / "facts.json").read_text())
    with _opened(case, folder) as project:
        _restore(project, saved, facts["urls"])
        outcome, evidence = _judge(project, facts, fix)
    (folder / "outcome.txt").write_text(f"{outcome}\n{evidence}\n")
    return outcome, evidence
