"""The locked library is loaded, however the program starts."""

import os
import sys

import pytest

from harness import tools
from harness.commands import launched, output, plain, run, torchld
from harness.small import CALL
from harness.wheel import FOREIGN, LOCKED

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def give_away(folder):
    for path in (folder, *folder.rglob("*")):
        os.chown(path, 4321, 4321)


@pytest.mark.parametrize("then", ["pass", "import app, os; os.chdir('/')"])
def test_relative_entries_of_sys_path(wheels, tmp_path, then):
    wheels.split()
    code = f"import sys; sys.path[:0] = ['wheels/dep', './wheels/app']; {then}; {CALL}"
    options = {"env": wheels.host(), "cwd": tmp_path}
    assert output(plain([], "-c", code, **options)) == str(FOREIGN)
    assert output(launched([], "-c", code, **options)) == str(LOCKED)


@pytest.mark.parametrize("has_torchld", [True, False])
@pytest.mark.parametrize("way", ["script", "sh script", "env", "keeps it"])
def test_wrapper_that_sets_pythonpath(wheels, tmp_path, way, has_torchld):
    wheels.split()
    python, roots = (
        sys.executable if has_torchld else tools.bare_python(),
        ":".join(map(str, wheels.roots)),
    )
    value = f"$PYTHONPATH:{roots}" if way == "keeps it" else roots
    wrapper = script(tmp_path / "train", f'#!/bin/sh\nPYTHONPATH={value} exec {python} -c "{CALL}"')
    ways = {"sh script": ["sh", wrapper], "env": ["env", f"PYTHONPATH={roots}", python, "-c", CALL]}
    command, env = ways.get(way, [wrapper]), wheels.host()
    assert output(run(*command, env=env)) == str(FOREIGN)
    done = torchld("run", "--", *command, env=env)
    is_reached = has_torchld or way == "keeps it"
    assert output(done) == str(LOCKED if is_reached else FOREIGN)
    assert done.stderr == "" if is_reached else "replaces PYTHONPATH" in done.stderr


@pytest.mark.parametrize(
    ("start", "strategy"),
    [
        ("#!{python}", "env"),
        ("#!/usr/bin/env python", "env"),
        ("#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''", "env"),
        ("#!/bin/sh\n'''true' && exec {python} \"$0\"\n' '''", "env"),
        ("#!{python} -sE", "preload"),
    ],
)
def test_strategy_env_reads_the_wheels_of_a_scripts_own_python(wheels, tmp_path, start, strategy):
    wheels.split(soname="libother.so.1")[1].text("dep/api.py")  # Only `env` can serve this.
    tools.run(tools.python(), "-m", "venv", "--without-pip", tmp_path / "venv")
    site, python = next(tmp_path.glob("venv/lib/*/site-packages")), tmp_path / "venv/bin/python"
    (site / "wheels.pth").write_text("\n".join(map(str, wheels.roots)))
    train = script(tmp_path / "train", f"{start.format(python=python)}\n{CALL}\n")
    env = {"PATH": f"{python.parent}:{os.environ['PATH']}"}
    assert "libdep.so.1: cannot open" in run(train, env=env).stderr
    assert output(torchld("run", f"--strategy={strategy}", "--", train, env=env)) == str(LOCKED)


@as_root
@pytest.mark.parametrize(
    "code", [CALL, "import ctypes; print(ctypes.CDLL('libdep.so.1').answer())"]
)
def test_import_root_of_another_user_is_served(wheels, strategy, code):
    give_away(wheels.split()[1].root)
    done = launched(wheels.roots, "-c", code, strategy=strategy, env=wheels.host())
    assert (output(done), done.stderr) == (str(LOCKED), "")


@as_root
def test_env_command_for_an_install_that_is_all_another_users(wheels):
    library = wheels.add("cuda", code=False).library("nvidia/cuda_runtime/lib/libcudart.so.12")
    give_away(wheels.folder / "wheels")
    assert str(library.parent) in output(torchld("env", *wheels.roots))
