"""Holds the check's prediction against glibc, on random graphs, with and without the launcher."""

import json
import os
import shutil

import pytest

from harness import graphs, tools
from harness.commands import plain
from torchld import inputs
from torchld.checker import rules as diagnosis
from torchld.checker import scopes
from torchld.checker.inventory import Inventory
from torchld.loader.glibc.host import split_library_path
from torchld.loader.glibc.search import GlibcSearch
from torchld.loader.search import Host
from torchld.settings import Settings

_BATCH = 50
_STARTUP = tools.REPOSITORY / "py/torchld/launcher/entry/site"
# Loads the top, asks glibc which file it took for each name below, and calls into each.
_LOAD = """
import ctypes, json, os, sys
from ctypes import POINTER, byref, c_char_p, c_void_p
libc = ctypes.CDLL(None)
libc.dlopen.restype = c_void_p
ctypes.CDLL(sys.argv[1])
needs, files = json.loads(sys.argv[2]), {}
for name in (names := [sys.argv[1]]):
    handle = libc.dlopen(name.encode(), os.RTLD_LAZY | os.RTLD_NOLOAD)
    link_map = POINTER(c_char_p)()
    libc.dlinfo(c_void_p(handle), 2, byref(link_map))
    files[name] = os.path.realpath(link_map[1].decode())
    names += [each for each in needs[files[name]] if each not in names]
    ctypes.CDLL("", handle=handle).run()
print(json.dumps(sorted(set(files.values()))))
"""


def predicted(graph, launcher, host=None):
    """The errors, and the files that the top will end up with."""
    install = inputs.Install(other_roots=tuple(map(str, graph.roots)), files=(str(graph.top),))
    inventory = Inventory(install, Settings(required=("top.so",)), launcher=launcher)
    if host:
        inventory.search = GlibcSearch(inventory.roots, inventory.policy, host)
    loads = scopes.of(inventory)
    errors = [each for each in diagnosis.findings(inventory, loads) if each.severity == "error"]
    return errors, sorted(set(map(os.path.realpath, loads[0].members)) & set(graph.needs))


def loaded(graph, launcher):
    """The files that it did end up with, or the loader's error; and the launcher's log."""
    arguments = ("-c", _LOAD, graph.top, json.dumps(graph.needs))
    roots = [_STARTUP] * launcher + graph.roots
    done = plain(roots, *arguments, env={"LD_LIBRARY_PATH": graph.library_path, "TORCHLD_LOG": 1})
    real = done.stderr.strip().splitlines()[-1] if done.returncode else json.loads(done.stdout)
    return real, done.stderr


def verdict(graph, launcher):
    (errors, expected), (real, log) = predicted(graph, launcher), loaded(graph, launcher)
    if launcher and bool(errors) == (real == expected):
        # One thing depends on the host: the fate of a file that cannot be preloaded.
        here = predicted(graph, launcher, Host(split_library_path(graph.library_path)))
        if any(each.code == "cannot-preload" for each in (*errors, *here[0])):
            errors, expected = here
    if not errors and real == expected:
        return "loads"
    # The launcher may get past a gap that the check rightly reports: with a file of the host's, or
    # by leaving a function unbound until a later load supplies it.
    gets_past = launcher and (real != expected or "binding lazily" in log)
    if errors and (isinstance(real, str) or gets_past):
        return "errors"
    story = [f"{launcher=} {graph.library_path}", *graph.recipe, *(each.message for each in errors)]
    return "\n".join([*story, f"predicted: {expected}", f"real: {real}"])


@pytest.mark.parametrize(
    "first",
    [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(_BATCH, 5000, _BATCH))],
)
def test_graphs(first, tmp_path, monkeypatch):
    outcomes, faults = set(), []
    for seed in range(first, first + _BATCH):
        graph = graphs.build(tmp_path / "g", seed)
        monkeypatch.setenv("LD_LIBRARY_PATH", graph.library_path)
        for launcher in (False, True):
            outcomes.add(outcome := verdict(graph, launcher))
            if outcome not in ("errors", "loads"):
                faults.append(f"seed {seed}, {outcome}".replace(f"{tmp_path}/g/", ""))
        monkeypatch.delenv("LD_LIBRARY_PATH")
        shutil.rmtree(tmp_path / "g")
    assert not faults, "\n\n".join(faults)
    assert outcomes == {"errors", "loads"}
