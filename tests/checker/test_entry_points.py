"""The check runs an image's own command through any wrapper, and stops before the user's main."""

import shutil

import pytest

from harness import images, tools
from harness.commands import check
from harness.wheel import merge

PYTHON = "/app/venv/bin/python"
# It forks, and its child starts the command, as tini's does.
INIT = """
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int count, char **words) {
    int status;
    if (!fork()) {
        execvp(words[1], words + 1);
        dprintf(2, "[FATAL tini (7)] exec %s failed: %m\\n", words[1]);
        return 127;
    }
    wait(&status);
    return WEXITSTATUS(status);
}
"""


@pytest.fixture(scope="module")
def base(module_folder):
    """A small Debian with Python, as a folder, a tar and an OCI layout."""
    root = images.apply_layers(module_folder("debian") / "root", images.with_python())
    for name in (
        "usr/share",
        "usr/lib/x86_64-linux-gnu/gconv",
        "usr/lib/x86_64-linux-gnu/perl-base",
    ):
        shutil.rmtree(root / name, ignore_errors=True)
    tools.run("gcc", "-xc", "-", "-o", root / "usr/bin/init", input=INIT)
    tools.run("tar", "-cf", root.with_suffix(".tar"), "-C", root, ".")
    images.configured(root.with_suffix(".oci"), [root.with_suffix(".tar")])
    return root


@pytest.fixture
def verdicts(base, wheels, tmp_path, monkeypatch):
    """Returns whether the image's command really works, and the check's report."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "store"))
    (demo := wheels.add("demo")).text("demo/__init__.py", "from . import core")
    demo.extension("demo.core")
    demo.extension("demo.extra", needs=["libgone.so.1"])
    site = merge([demo.root], tmp_path / "site")

    def run(
        *command,
        key="entrypoint",
        options=(),
        site_at="app/venv/lib/python3.11/site-packages",
        **files,
    ):
        members = images.below(site_at, site) | {
            "app/venv/pyvenv.cfg": "home = /usr/bin\n",
            PYTHON[1:]: images.link("/usr/bin/python3.11"),
            "app/main.py": "import demo\n",
            **{f"app/{name.replace('_', '.')}": text for name, text in files.items()},
        }
        if not site_at.startswith("app/venv"):
            del members["app/venv/pyvenv.cfg"], members[PYTHON[1:]]
        (layer := tmp_path / "app.tar").write_bytes(images.layer(members))
        config = (f"--config.{key}={word}" for word in command)
        image = images.configured(
            tmp_path / "oci", [base.with_suffix(".oci"), layer], "--config.workingdir=/app", *config
        )
        tools.run("cp", "-al", base, tmp_path / "root")
        tools.run("tar", "-xf", layer, "-C", tmp_path / "root")
        real = images.run_inside(tmp_path / "root", "env", "--chdir=/app", "HOME=/root", *command)
        return real.returncode == 0, check("--image", image, *options)

    return run


def errors(report):
    return [each for each in report["findings"] if each["severity"] == "error"]


@pytest.mark.parametrize(
    "command",
    [
        (PYTHON, "main.py"),
        ("init", "env", "-i", "A=b", "/bin/sh", "-c", f"cd / && {PYTHON} -IuX utf8 app/main.py"),
        (PYTHON, "-um", "main"),
    ],
    ids=["plain", "wrapped", "module"],
)  # fmt: skip
def test_main_is_read_but_not_run(verdicts, command):
    runs, report = verdicts(*command, main_py="import demo, os\nos.abort()\nimport demo.extra")
    assert not runs and report["start"]["checked"]
    assert [each["library"] for each in errors(report)] == ["libgone.so.1"]


def test_imports_get_the_variables_that_a_wrapper_sets(verdicts, tmp_path):
    library = tmp_path / "libgone.so.1"
    tools.run("gcc", "-shared", "-xc", "/dev/null", "-o", library)
    script = f'#!/bin/sh\nexport LD_LIBRARY_PATH=/app/more\nexec {PYTHON} -c "import demo.extra"'
    runs, report = verdicts("/app/run.sh", run_sh=script, **{"more/libgone.so.1": library})
    assert runs and report["ok"] and report["imports"]["imported"] == ["demo"]


@pytest.mark.parametrize("key", ["entrypoint", "cmd"])
def test_another_python_than_the_environments(verdicts, key):
    runs, report = verdicts("python3", "main.py", key=key)
    (fault,) = (each for each in report["findings"] if each["code"] == "cannot-start")
    assert not runs and fault["severity"] == ("warning" if key == "cmd" else "error")
    assert "imports demo" in fault["message"] and "first on the image's PATH" in fault["fix"]


def test_helper_that_runs_on_another_python(verdicts):
    script = f"python3 wait.py && exec {PYTHON} main.py"
    runs, report = verdicts("/bin/sh", "-c", script, wait_py="import socket")
    assert runs and report["ok"] and report["imports"]["imported"] == ["demo"]


TRAMPOLINE = "#!/bin/sh\n'''exec' '/my build/bin/python' \"$0\" \"$@\"\n' '''\nimport demo\n"


@pytest.mark.parametrize(
    ("command", "script", "named"),
    [
        (("/bin/sh", "-c", "/app/serve"), "#!/build/bin/python\n", "needs /build/bin/python"),
        (("bash", "-c", "/app/serve; exit"), "#!/build/bin/python\n", "needs /build/bin/python"),
        (("env", "A=b", "/app/serve"), "#!/build/bin/python\n", "needs /build/bin/python"),
        (("init", "gunicorn"), "", "needs gunicorn"),
        (("/app/serve",), TRAMPOLINE, "needs /my build/bin/python"),
        ((PYTHON, "gone.py"), "", "/app/gone.py"),
        ((PYTHON, "-m", "uvicorn"), "", "imports uvicorn"),
    ],
    ids=["sh", "bash", "env", "init", "trampoline", "script", "module"],
)
def test_what_is_missing_behind_a_wrapper(verdicts, command, script, named):
    runs, report = verdicts(*command, serve=script)
    assert not runs and [named in each["message"] for each in errors(report)] == [True]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (': "${DATABASE:?}"', "sh ended with status 2 before it got to a Python's main"),
        ("nvidia-smi", "nvidia-smi"),
        ("sleep 4; exit 1", "sh started no Python in 2 seconds"),
    ],
)
def test_wrapper_that_needs_its_real_surroundings(verdicts, script, reason):
    command = ("/bin/sh", "-ec", f"{script}; {PYTHON} main.py")
    _, report = verdicts(*command, options=["--timeout=2"])
    assert report["ok"] and reason in report["start"]["reason"]
    assert report["imports"]["imported"] == ["demo"]


@pytest.mark.parametrize(
    ("site_at", "main"),
    [
        ("root/.local/lib/python3.11/site-packages", "import demo"),
        ("app", "import demo"),
        ("app/vendor", "import sys; sys.path.insert(0, '/app/vendor')\nimport demo"),
    ],
    ids=["user", "beside the main", "vendored"],
)
def test_wheels_that_are_in_no_venv(verdicts, site_at, main):
    _, report = verdicts("python3", "main.py", site_at=site_at, main_py=main)
    assert report["ok"] and report["imports"]["imported"] == ["demo"]


def test_wrapper_that_asks_for_the_version_and_writes_its_main(verdicts):
    script = f"python3 --version && cp main.py /tmp/run.py && exec {PYTHON} /tmp/run.py"
    runs, report = verdicts("/bin/sh", "-c", script)
    assert runs and report["ok"] and report["start"]["checked"]
