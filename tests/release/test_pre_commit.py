"""The hook, as real pre-commit installs and runs it, and the exit status of several checks."""

import json
import sys

import pytest

import torchld
from harness import tools, wheel
from harness.commands import run
from harness.lock_tools import program


def test_each_changed_lock_is_checked_on_its_own(repository, wheels, tmp_path):
    wheels.split()[0].text("app/__init__.py", "from . import core")
    app, dep = (wheel.pack(root, tmp_path / "files") for root in wheels.roots)
    folder = tmp_path / "user"
    (folder / "serve").mkdir(parents=True)
    (folder / "requirements.txt").write_text(f"{app}\n{dep}\n")
    (folder / "serve/requirements_lock.txt").write_text(f"{app}\n")
    (folder / "notes.txt").write_text("This is no lock.\n")
    (folder / "packaging.py").write_text("raise SystemExit('the wrong module')\n")
    hook = {"id": "torchld-check", "args": ["--python", "3.11"]}
    source = {"repo": str(repository), "rev": f"v{torchld.__version__}", "hooks": [hook]}
    (folder / ".pre-commit-config.yaml").write_text(json.dumps({"repos": [source]}))
    tools.run("git", "init", cwd=folder)
    python = tools.venv("pre-commit", "pre-commit==4.7.0")

    def commit():
        tools.run("git", "add", "-A", cwd=folder)
        env = {"PRE_COMMIT_HOME": tmp_path / "home", "VIRTUALENV_NO_PERIODIC_UPDATE": 1}
        return run(python, "-m", "pre_commit", "run", cwd=folder, env=env)

    done = commit()
    assert done.returncode == 1, done.stdout + done.stderr
    complete, lossy = done.stdout.split("serve/requirements_lock.txt:")
    assert ": 0 errors" in complete and "error[missing-library]: libdep.so.1" in lossy
    (folder / "serve/requirements_lock.txt").write_text(f"{app}\n{dep}\n")
    done = commit()
    assert done.returncode == 0 and "Passed" in done.stdout, done.stdout + done.stderr


def test_failure_outranks_a_lock_that_cannot_be_checked(wheels, tmp_path):
    wheels.split()[0].text("app/__init__.py", "from . import core")
    app = wheel.pack(wheels.roots[0], tmp_path / "files")
    (tmp_path / "requirements.txt").write_text(f"{app}\n")
    (tmp_path / "requirements-loose.txt").write_text("app>=1\n")
    hook = [sys.executable, "-m", "torchld.front_ends.pre_commit", "--python=3.11", "--no-live"]
    done = run(*hook, "requirements-loose.txt", "requirements.txt", cwd=tmp_path)
    assert "is not pinned" in done.stderr and "error[missing-library]" in done.stdout
    assert done.returncode == 1


@pytest.fixture
def undecided_and_failing(wheels):
    """Two wheels. Reading leaves the check of the first undecided, and fails the second."""
    guarded = "try:\n    from . import core\nexcept ImportError:\n    pass"
    for name, code in (("first", guarded), ("second", "from . import core")):
        (built := wheels.add(name, code=False)).text(f"{name}/__init__.py", code)
        built.extension(f"{name}.core", needs=["libgone.so.1"])
    return wheels.roots


def test_failure_outranks_an_undecided_binary_of_pants(undecided_and_failing, tmp_path):
    (sandbox := tmp_path / "sandbox").mkdir()
    options = ("--no-index", f"--pex-root={tmp_path}/pex-root", f"--python={sys.executable}")
    for number, root in enumerate(undecided_and_failing):
        file, binary = wheel.pack(root, tmp_path / "files"), sandbox / f"{number}.pex"
        tools.run(program("pex3").with_name("pex"), *options, file, "-o", binary)
    done = run(sys.executable, "-m", "torchld.front_ends.pants", "--no-live", cwd=sandbox)
    assert "UNDECIDED" in done.stdout and "error[missing-library]" in done.stdout, done.stderr
    assert done.returncode == 1


def test_failure_outranks_an_undecided_target_of_bazel(undecided_and_failing, tmp_path):
    options = {"settings": "", "launch": "", "image": "", "declared": {}, "live": False}
    lines = ["workspace .", f"options {json.dumps(options)}"]
    for root in undecided_and_failing:
        lines += [f"target //:{root.name}", f"import {root.relative_to(tmp_path)}"]
        lines += (f"file {x.relative_to(tmp_path)}" for x in root.rglob("*") if x.is_file())
    (tmp_path / "listing").write_text("".join(f"{line}\n" for line in lines))
    code = "from torchld.front_ends.bazel.check_test import run_from_script\n"
    code += "raise SystemExit(run_from_script('.', 'listing'))"
    done = run(sys.executable, "-c", code, cwd=tmp_path)
    assert "UNDECIDED" in done.stdout and "error[missing-library]" in done.stdout, done.stderr
    assert done.returncode == 1
