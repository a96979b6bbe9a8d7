"""Holds the check and the launcher against glibc, on random graphs of libraries."""

import json
import os
import shutil
from typing import NamedTuple

import pytest

from harness import graphs, tools
from harness.commands import launched, plain
from harness.marks import repeat
from torchld import sources
from torchld.graph import build
from torchld.report import grade
from torchld.rules import run
from torchld.settings import Settings
from torchld.targets.real_hosts import RealHost

_BATCH = 50
_OUTCOMES = {"errors", "loads", "untouched", "not comparable"}
_STARTUP = tools.REPOSITORY / "py/torchld/runtime/launcher/entry/site"
# Loads each file in turn, asks glibc which file it took for each name below, and calls into each.
_LOAD = """
import ctypes, json, os, sys
from ctypes import POINTER, byref, c_char_p, c_void_p
libc = ctypes.CDLL(None)
libc.dlopen.restype = c_void_p
needs = json.loads(sys.argv[1])
for top in sys.argv[2:]:
    ctypes.CDLL(top)
    files = {}
    for name in (names := [top]):
        handle = libc.dlopen(name.encode(), os.RTLD_LAZY | os.RTLD_NOLOAD)
        link_map = POINTER(c_char_p)()
        libc.dlinfo(c_void_p(handle), 2, byref(link_map))
        files[name] = os.path.realpath(link_map[1].decode())
        names += [each for each in needs[files[name]] if each not in names]
        ctypes.CDLL("", handle=handle).run()
    mapped = set(needs).intersection(open("/proc/self/maps").read().split())
    print(json.dumps({"files": files, "mapped": sorted(mapped)}), flush=True)
"""


class Prediction(NamedTuple):
    errors: list
    files: list  # Those that the top will end up with.


def predicted(graph, strategy):
    """For the graph's own host if that has any of its libraries, and else for no host at all."""
    install = sources.Install(other_roots=tuple(map(str, graph.roots)), files=(str(graph.top),))
    settings = Settings(strategy or "preload", required=("top.so",))
    has_host = strategy and not graph.locked.issuperset(graph.needs)
    host = RealHost("this host", "", os.environ) if has_host else None
    launch = settings.for_launcher() if strategy else None
    made = build.build_graph(install, host, settings, build.SymbolCache(), launch=launch)
    graded, top = grade.grade_faults(run.run_rules(made), made), made.scopes[0]
    faults = [each.fault for each in graded if each.severity == "error"]
    # Without the launcher, a package is taken to open its own libraries by path. These do not.
    by_path = [
        n for n in top.dependencies if not strategy and n.provider and not n.link.loader_path
    ]
    files = sorted(set(map(os.path.realpath, top.members)) & set(graph.needs))
    return Prediction(faults + by_path, files)


def loaded(graph, way):
    """The result of each load that worked, and what was logged."""
    code = "import torchld; torchld.activate()" * (way == "activate") + _LOAD
    arguments = ("-c", code, json.dumps(graph.needs), graph.top, graph.second)
    env = {"LD_LIBRARY_PATH": graph.library_path, "TORCHLD_LOG": 1}
    if way == "env":
        done = launched(graph.roots, *arguments, strategy="env", env=env)
    else:
        roots = {None: [], "preload": [_STARTUP], "activate": [tools.REPOSITORY / "py"]}[way]
        done = plain([*roots, *graph.roots], *arguments, env=env)
    assert "the launcher failed" not in done.stderr and "could not start" not in done.stderr
    return list(map(json.loads, done.stdout.splitlines())), done.stderr


def verdict(strategy, prediction, loads, log):
    errors, expected = prediction
    real = sorted(set(loads[0]["files"].values())) if loads else log.strip().splitlines()[-1]
    if not errors and real == expected:
        return "loads"
    # The launcher may get past a gap that the check rightly reports, by leaving a function unbound
    # until a later load supplies it.
    if errors and (isinstance(real, str) or "binding lazily" in log):
        return "errors"
    return "\n".join([f"{strategy=}", *map(str, errors), f"predicted: {expected}", f"real: {real}"])


def harm(graph, before, after, way):
    """Whatever loads without the launcher, from the wheels alone, loads the same files with it."""
    for number, load in enumerate(before):
        if not graph.locked.issuperset(load["mapped"]):
            return "untouched" if number else "not comparable"
        # For a package that can open its other libraries, what those need may be loaded too.
        keys = ["files"] if graph.can_open else ["files", "mapped"]
        if not (after[number:] and all(after[number][key] == load[key] for key in keys)):
            return f"{way} changed load {number}\nfrom {load}\nto {after[number : number + 1]}"
    return "untouched" if before else "not comparable"


def outcomes_of(seeds, tmp_path, monkeypatch):
    outcomes, faults = set(), []
    for seed in seeds:
        graph = graphs.build(tmp_path / "g", seed)
        monkeypatch.setenv("LD_LIBRARY_PATH", graph.library_path)
        predictions = {each: predicted(graph, each) for each in (None, "preload", "env")}
        runs = {way: loaded(graph, way) for way in (*predictions, "activate")}
        found = {verdict(each, predictions[each], *runs[each]) for each in predictions}
        found |= {harm(graph, runs[None][0], runs[way][0], way) for way in runs if way}
        outcomes |= found
        for outcome in found - _OUTCOMES:
            story = "\n".join([f"seed {seed}, path {graph.library_path}", *graph.recipe, outcome])
            faults.append(story.replace(f"{tmp_path}/g/", ""))
        monkeypatch.delenv("LD_LIBRARY_PATH")
        shutil.rmtree(tmp_path / "g")
    assert not faults, "\n\n".join(faults)
    return outcomes


@pytest.mark.parametrize(
    "first",
    [0, *(repeat(n) for n in range(_BATCH, 5000, _BATCH))],
)
def test_graphs(first, tmp_path, monkeypatch):
    assert outcomes_of(range(first, first + _BATCH), tmp_path, monkeypatch) == _OUTCOMES


@pytest.mark.parametrize(
    ("seed", "outcome"),
    [
        pytest.param(2793, "loads", id="a later shared folder follows a 32-bit namesake"),
        pytest.param(3473, "errors", id="the host follows a 32-bit namesake"),
        pytest.param(4181, "untouched", id="a preload would bring a namesake into a cycle"),
        pytest.param(413, "loads", id="a file does not name the library that cannot be preloaded"),
        pytest.param(3620, "loads", id="a file does not name the library that cannot load"),
        pytest.param(3004, "loads", id="one file wants the host's copy, and one the locked"),
        pytest.param(3395, "errors", id="a namesake would stand in for a failed preload"),
        pytest.param(2427, "errors", id="the host's copy would stand in for a failed preload"),
        pytest.param(1304, "loads", id="a hidden library of the host's needs its user"),
        pytest.param(4896, "untouched", id="a hidden library has the SONAME of a linked one"),
        pytest.param(3416, "loads", id="the stub for an opened name serves a link too"),
        pytest.param(793, "loads", id="a hidden library needs another hidden one"),
    ],
)
def test_rare_graphs(seed, outcome, tmp_path, monkeypatch):
    assert outcome in outcomes_of([seed], tmp_path, monkeypatch)
