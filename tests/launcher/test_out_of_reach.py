"""Where `torchld run` cannot get the launcher into the program it says so, and nowhere else."""

import shutil
import sys

import pytest

from harness import images, tools
from harness.commands import output, refusal, run, torchld
from harness.small import Wheels
from harness.wheel import merge

# It prints whether the launcher has started.
PROBE = "import sys; print('torchld.runtime.launcher.hook' in sys.modules)"


def new_venv(folder):
    tools.run(tools.python(), "-m", "venv", "--without-pip", folder)
    return folder / "bin/python", next(folder.glob("lib/*/site-packages"))


@pytest.fixture(scope="module")
def folder(module_folder):
    """It has a venv with no torchld, the probe, and scripts that start the probe."""
    top = module_folder("scripts")
    python, site = new_venv(top / "venv")
    (wheels := Wheels(top)).add("app")
    merge(wheels.roots, site)
    scripts = {
        "probe.py": PROBE,
        "plain": f"#!{python}\n{PROBE}",
        "isolated": f"#!{python} -I\n{PROBE}",
        "cleared": f"#!/usr/bin/env -S -i {python}\n{PROBE}",
        "isolated.sh": '#!/bin/sh\nif true; then\n  A="b c" exec python -u \\\n -E probe.py\nfi',
        "nested.sh": "#!/bin/sh\n./isolated.sh",
        "variable.sh": '#!/bin/sh\nPYTHON=python\n"$PYTHON" -S probe.py',
        "healthy.sh": (
            "#!/bin/sh\n# Don't use python -I here.\necho python -I >/dev/null\n"
            "HOME=$(python -I -c 'print(1)')\nsudo true 2>/dev/null\npython probe.py -I"
        ),
        "wrapper.sh": '#!/bin/sh\nexport MODE=live\nexec "$@"',
        "bin/poetry": f"#!{python}\nimport os, sys; os.execvp(sys.argv[2], sys.argv[2:])",
        "bin/sudo": '#!/bin/sh\nunset _TORCHLD_HOOK "PYTHON"PATH\nexec "$@"',
    }
    return images.root_folder(top, scripts)


def launch(folder, *command):
    path = f"{folder}/venv/bin:{folder}/bin:/usr/bin:/bin"
    return torchld("run", "--", *command, cwd=folder, env={"PATH": path})


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["python", "-I", "probe.py"], "started with -I"),
        (["python", "--check-hash-based-pycs", "never", "-S", "probe.py"], "started with -S"),
        (["./isolated"], "started with -I"),
        (["env", "MODE=live", "python", "-I", "probe.py"], "started with -I"),
        (["timeout", "50", "nice", "python", "-sE", "probe.py"], "started with -E"),
        (["timeout", "50", "./isolated"], "started with -I"),
        (["sh", "-ec", "cd . && timeout 50 python -I probe.py | cat"], "started with -I"),
        (["timeout", "50", "sh", "isolated.sh"], "started with -E"),
        (["./wrapper.sh", "python", "-I", "probe.py"], "started with -I"),
        (["sh", "wrapper.sh", "python", "-I", "probe.py"], "started with -I"),
        (["poetry", "run", "python", "-I", "probe.py"], "started with -I"),
        (["./nested.sh"], "started with -E"),
        (["./variable.sh"], "started with -S"),
        (["env", "-i", "venv/bin/python", "probe.py"], "clears the environment"),
        (["env", "-", "venv/bin/python", "probe.py"], "clears the environment"),
        (["./cleared"], "clears the environment"),
        (["bash", "-c", "exec -c venv/bin/python probe.py"], "clears the environment"),
        (["sudo", "python", "probe.py"], "sudo does not pass"),
        (["env", "--unset=PYTHONPATH", "./plain"], "replaces PYTHONPATH"),
        (["timeout", "50", "sh", "-c", "PYTHONPATH=. python probe.py"], "replaces PYTHONPATH"),
    ],
)
def test_command_that_keeps_the_launcher_out(folder, command, cause):
    done = launch(folder, *command)
    assert output(done) == "False"
    assert done.stderr.startswith("torchld: ") and done.stderr.count("\n") == 1
    assert cause in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["python", "-sB", "probe.py", "-I"],
        ["env", "MODE=live", "python", "probe.py", "-E"],
        ["timeout", "50", "./plain", "python", "-I"],
        ["sh", "-c", "python -W ignore probe.py | grep -E ."],
        ["./healthy.sh"],
    ],
)
def test_healthy_launch_is_silent(folder, command):
    done = launch(folder, *command)
    assert (output(done), done.stderr) == ("True", "")


def test_python_whose_import_path_is_fixed_by_a_file(tmp_path):
    python, _ = new_venv(tmp_path / "venv")
    standard = output(run(python, "-c", "import sys; print(*sys.path[1:], sep='\\n')"))
    python.with_name("python._pth").write_text(standard)
    done = torchld("run", "--", python, "-c", PROBE)
    assert output(done) == "False" and "python._pth" in done.stderr


def test_python_that_is_too_old(tmp_path):
    """A `.pth` file makes it claim an old release, which saves the download of a real one."""
    python, site = new_venv(tmp_path / "venv")
    (site / "old.pth").write_text("import sys; sys.version_info = (3, 8, 18)")
    done = torchld("run", "--", "env", python, "-c", PROBE)
    assert output(done) == "False" and "needs Python 3.9" in done.stderr
    # A program that has the launcher may start an old Python's tools.
    code = f"import subprocess; subprocess.run([{str(python)!r}, '-c', {PROBE!r}])"
    done = torchld("run", "--", tools.bare_python(), "-c", code)
    assert (output(done), done.stderr) == ("False", "")


def torchld_in(place):
    """Return the command that runs the copy of torchld in a folder or a zip."""
    code = f"import sys; sys.path.insert(0, {str(place)!r}); import torchld.__main__"
    return [tools.bare_python(), "-c", code]


def test_torchld_in_a_folder_with_a_colon_in_its_name(tmp_path):
    shutil.copytree(tools.REPOSITORY / "py/torchld", tmp_path / "a:b/torchld")
    command = [*torchld_in(tmp_path / "a:b"), "run", "--"]
    done = run(*command, tools.bare_python(), "-c", f"{PROBE}; print(sys.path)")
    assert output(done).startswith("False") and str(tmp_path) not in done.stdout
    assert "cannot hold a name with ':'" in done.stderr
    done = run(*command, sys.executable, "-c", PROBE)  # It has torchld installed.
    assert (output(done), done.stderr) == ("True", "")


def test_torchld_in_a_zip(tmp_path):
    archive = shutil.make_archive(tmp_path / "own", "zip", tools.REPOSITORY / "py", "torchld")
    done = run(*torchld_in(archive), "run", "--", tools.bare_python(), "-c", PROBE)
    assert "Unpack" in refusal(done)
