"""The hook, as real pre-commit installs and runs it."""

import json

import torchld
from harness import tools, wheel
from harness.commands import run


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
    whole, lossy = done.stdout.split("serve/requirements_lock.txt:")
    assert ": 0 errors" in whole and "error[missing-library]: libdep.so.1" in lossy
    (folder / "serve/requirements_lock.txt").write_text(f"{app}\n{dep}\n")
    done = commit()
    assert done.returncode == 0 and "Passed" in done.stdout, done.stdout + done.stderr
