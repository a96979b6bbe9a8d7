"""`torchld diff` on locks that real tools have made, and the recipe that the manual gives."""

import json
import re
import shutil

import pytest

from harness import fat_binaries, snapshots, tools, wheel
from harness.commands import output, refusal
from harness.index import TAG
from harness.lock_tools import member, uv_lock
from harness.marks import repeat
from harness.wheel import Wheel

RECIPE = tools.REPOSITORY / "docs/how-to/gate-a-lock-upgrade.md"


@pytest.fixture
def engines(index):
    """Release 2 of `engine` drops the V100 and moves to CUDA 13. Release 3 has lost a library."""
    for release, cuda, code in ((1, 12, "sm_70 sm_90"), (2, 13, "sm_90"), (3, 13, "sm_90")):
        built = Wheel(index.folder / f"engine-{release}", "engine", f"{release}.0", tag=TAG)
        built.text("engine/__init__.py", "from . import core")
        built.library(f"engine/libcudart.so.{cuda}")
        needs = [f"libcudart.so.{cuda}", *["liblost-0123abcd.so.1"] * (release == 3)]
        source = fat_binaries.section(code)
        built.extension("engine.core", ".abi3.so", needs=needs, source=source, runpath="$ORIGIN")
        wheel.pack(built.root, index.served / "engine")
    return index


def lock(index, folder, *dependencies, more="", **extras):
    """Lock a project, and move it into a folder."""
    rows = "".join(f"{name} = {json.dumps(pins)}\n" for name, pins in extras.items())
    uv_lock(index, *dependencies, more=f"[project.optional-dependencies]\n{rows}{more}")
    (index.folder / folder).mkdir()
    for name in ("uv.lock", "pyproject.toml"):
        shutil.move(index.folder / name, index.folder / folder)
    return f"{folder}/uv.lock"


def diff(index, *arguments, status=0, **options):
    done = index.torchld("diff", "--no-live", *arguments, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def states(index, *arguments, **options):
    installs = json.loads(diff(index, "--format=json", *arguments, **options))["installs"]
    return {each["name"]: (each["state"], each["compared_with"]) for each in installs}


def test_installs_are_matched_added_and_removed(engines):
    old = lock(engines, "old", "app", gpu=["engine==1.0"], train=["engine==1.0"], gone=["dep"])
    new = lock(engines, "new", "app", gpu=["engine==2.0"], train=["engine==2.0"], docs=["dep"])
    snapshots.assert_matches("diff/extras.txt", diff(engines, old, new))
    snapshots.assert_matches("diff/extras.md", diff(engines, old, new, "--format=markdown"))
    assert states(engines, old, new, "--extra=GPU") == {"extra gpu": ("changed", "extra gpu")}
    assert "has the extra tpu" in refusal(engines.torchld("diff", old, new, "--extra=tpu"))
    both = states(engines, old, new, "--extra=gpu", "--python=3.11", "--python=3.12")
    assert list(both) == ["extra gpu, Python 3.11", "extra gpu, Python 3.12"]


def test_renamed_extra_is_compared_with_its_old_self(engines):
    old = lock(engines, "old", cpu=["app"], cu12=["engine==1.0"])
    new = lock(engines, "new", cpu=["app"], cu13=["engine==2.0"])
    snapshots.assert_matches("diff/renamed-extra.txt", diff(engines, old, new))


def test_error_is_new_to_an_install_that_worked_but_not_to_an_added_one(engines):
    old = lock(engines, "old", "app", gpu=["engine==3.0"])
    diff(engines, old, lock(engines, "more", "app", gpu=["engine==3.0"], all=["engine==3.0"]))
    diff(engines, old, lock(engines, "spread", "app", "engine==3.0", gpu=["engine"]), status=1)
    clean = lock(engines, "clean", "app")
    assert "extra gpu (added" in diff(engines, clean, old, status=1)


def test_inputs_of_different_kinds(engines):
    project = lock(engines, "project", "app", gpu=["engine==3.0"])
    exported = engines.write("app==1.0\ndep==1.0\nengine==3.0\n")
    assert states(engines, project, exported) == {
        "extra gpu": ("unchanged", "extra gpu"),
        "default install": ("removed", None),
    }
    before = engines.write("app==1.0\ndep==1.0\nengine==1.0\n", "before.txt")
    text = diff(engines, before, project, "--extra=gpu", status=1)
    assert "sm_70 (V100)" in text and "engine 1.0 -> 3.0" in text
    assert "app 1.0 (added)" in diff(engines, engines.app.parent.parent / "dep", project, status=1)
    assert "engine 1.0 -> 3.0" in diff(engines, "-", exported, input="engine==1.0", status=1)


@pytest.mark.exhaustive
def test_members_of_a_workspace(engines):
    member(engines, "api", "engine==1.0")
    workspace = '[tool.uv.workspace]\nmembers = ["api"]\n'
    old = lock(engines, "old", "app", more=workspace)
    member(engines, "api", "engine==2.0")
    new = lock(engines, "new", "app", more=workspace)
    assert states(engines, old, new) == {
        "default install": ("unchanged", "default install"),
        "package api": ("changed", "package api"),
    }
    assert list(states(engines, old, new, "--package=api")) == ["package api"]


def test_wheel_that_both_locks_have_is_fetched_once(engines):
    old = engines.write("app==1.0\ndep==1.0\nengine==1.0\n", "old.txt")
    new = engines.write("app==1.0\ndep==1.0\nengine==2.0\n", "new.txt")
    for each in (old, new):
        output(engines.torchld("check", each, "--no-live", TORCHLD_CACHE=0, UV_NO_CACHE=1))
    assert engines.fetched.count(engines.app.name) >= 2
    once = engines.fetched.count(engines.app.name) // 2
    engines.fetched.clear()
    done = engines.torchld("diff", old, new, "--live", TORCHLD_CACHE=0, UV_NO_CACHE=1)
    assert "Imported 2 wheels." in output(done)
    assert engines.fetched.count(engines.app.name) == once


def test_shared_wheel_must_still_have_the_hash_that_the_new_lock_gives(index):
    old = index.write("dep==1.0\n", "old.txt")
    new = index.write(f"dep==1.0 --hash=sha256:{'0' * 64}\n", "new.txt")
    assert "new.txt" in refusal(index.torchld("diff", old, new))


def test_first_dependency_of_a_project(index):
    old, new = index.write("", "old.txt"), index.write("dep==1.0\n", "new.txt")
    assert "dep 1.0 (added)" in diff(index, old, new)
    assert "nothing was checked" in refusal(index.torchld("diff", new, old))


@pytest.mark.parametrize(("release", "status"), [repeat("2.0", 0), ("3.0", 1)])
def test_recipe_for_a_pull_request(engines, release, status):
    """Runs the manual's commands in a shallow clone, as GitHub's checkout makes it."""
    git = "git -c user.name=test -c user.email=test@localhost"
    for branch, pin in (("main", "engine==1.0"), ("upgrade", f"engine=={release}")):
        uv_lock(engines, "app", more=f'[project.optional-dependencies]\ngpu = ["{pin}"]')
        commit = (
            f"git checkout -qb {branch} && git add uv.lock pyproject.toml && {git} commit -qm x"
        )
        output(engines.tool("sh", "-c", f"git init -q && {commit}"))
    output(engines.tool("git", "clone", "-q", "--depth=1", engines.folder.as_uri(), "clone"))
    page = RECIPE.read_text().partition("## Compare with the base branch")[2]
    script = re.search(r"(?m)^  run: \|\n((?:    .*\n)+)", page)[1]
    (engines.folder / "temp").mkdir()
    summary = engines.folder / "summary.md"
    variables = {"GITHUB_BASE_REF": "main", "GITHUB_STEP_SUMMARY": summary}
    done = engines.tool(
        "bash", "-ec", f"cd clone\n{script}", **variables, RUNNER_TEMP=engines.folder / "temp"
    )
    assert done.returncode == status, done.stderr
    snapshots.assert_matches(f"diff/recipe-{release}.md", summary.read_text(), engines.folder)
    local = re.search(r"(?s)```sh\n(.*?)```", page)[1]
    output(engines.tool("git", "clone", "-q", engines.folder.as_uri(), "work/project"))
    done = engines.tool("bash", "-c", f"cd work/project\n{local}")
    assert done.returncode == 0 and "sm_70 (V100)" in done.stdout, done.stderr
