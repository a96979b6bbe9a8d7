"""Programs as rules_python 2 lays them out with `venvs_site_packages=yes`.

The oracle is an import from the venv alone, since that is all that such a program has.
"""

import os
import shutil

import pytest

from harness import tools
from harness.commands import check, errors, only_error, plain

SITE = "_main/_job.venv/lib/python3.11/site-packages"


@pytest.fixture
def tree(wheels, tmp_path):
    """`app` needs a library of `dep`. The venv has a link to each file of theirs."""
    wheels.split()[0].text("app/__init__.py", "from . import core")
    tree = tmp_path / "top/job.runfiles"
    (tree / SITE).mkdir(parents=True)
    (tree / SITE / "_bazel_site_init.py").write_text('_IMPORTS_STR = "_main"\n')
    (tree / SITE).parents[2].joinpath("pyvenv.cfg").touch()
    (tree / "_main/job.torchld.py").touch()
    tree.with_suffix("").write_text('#!/bin/sh\nSTAGE2_BOOTSTRAP="_main/_job_stage2.py"\n')
    for root in wheels.roots:
        theirs = shutil.copytree(root, tree / f"pypi_{root.name}/site-packages")
        files = [x for x in theirs.glob(f"{root.name}/**/*") if x.is_file()]
        for path in (*files, *theirs.glob("*.dist-info")):
            (link := tree / SITE / path.relative_to(theirs)).parent.mkdir(
                exist_ok=True, parents=True
            )
            link.symlink_to(os.path.relpath(path, link.parent))
    return tree


@pytest.fixture(params=["tree", "program", "tar"])
def shipped(request, tree):
    def given():
        if request.param != "tar":
            return tree if request.param == "tree" else tree.with_suffix("")
        tools.run("tar", "-cf", file := tree.parents[1] / "job.tar", "-C", tree.parent, ".")
        return file

    return given


def runs(tree):
    return plain([tree / SITE], "-B", "-c", "import app").returncode == 0


def test_whole_venv(tree, shipped):
    report = check(shipped(), "--strict")
    assert runs(tree) and report["ok"] and report["distributions"] == 2


@pytest.mark.parametrize("lost", ["libdep.so.1", "core*.so"])
def test_venv_that_has_lost_a_link(tree, shipped, lost):
    (link,) = (tree / SITE).rglob(lost)
    link.unlink()
    assert not runs(tree) and not errors(*tree.glob("pypi_*/site-packages"))
    error = only_error(shipped())
    assert error["code"] == "badly-packed" and link.name in error["message"]


def test_wheel_that_was_not_packed(tree, shipped):
    shutil.rmtree(tree / "pypi_dep")
    assert not runs(tree)
    assert any("dep-1.0.dist-info" in each["message"] for each in errors(shipped()))


def test_wheel_that_is_only_in_the_runfiles_does_not_count(tree, shipped):
    """As are the wheels of another program, which this one has among its `data`."""
    shutil.rmtree(tree / SITE / "dep")
    (tree / SITE / "dep-1.0.dist-info").unlink()
    assert not runs(tree) and only_error(shipped())["library"] == "libdep.so.1"
