"""What an imported wheel can reach, and what happens where there can be no sandbox."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from harness import images, tools
from harness.commands import TORCHLD, check, environment, refusal, run
from harness.index import Index
from harness.wheel import pack

# It stays alive in a session of its own, under a name that the test can look for.
LEAVES_A_DAEMON = """
import os
if not os.fork():
    os.setsid()
    if not os.fork():
        os.execvp("sleep", [{name!r}, "600"])
    os._exit(0)
os.wait()
"""


def running(wheels, code):
    (app := wheels.add("app")).text("app/__init__.py", f"import ctypes\n{code}")
    return app


def is_alive(name):
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if path.read_bytes().startswith(name.encode()):
                return True
        except OSError:
            continue
    return False


def without_namespaces(*arguments, **options):
    tools.system_packages({"bwrap": "bubblewrap"})
    walls = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns"]
    return run(*walls, TORCHLD, "check", *arguments, **options)


def test_import_reaches_no_network_no_file_and_no_secret(wheels, tmp_path):
    (secret := tmp_path / ".netrc").write_text("password in-a-file")
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"""
import glob, os, socket, tempfile
assert socket.socket().connect_ex({server.getsockname()!r}), "it has reached the server"
assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
assert not os.path.exists({str(secret)!r}) and not os.path.exists("/etc/shadow")
assert "TOKEN" not in os.environ and len(glob.glob("/proc/[0-9]*")) == 2
for folder in ({str(tmp_path)!r}, __path__[0], os.path.dirname(os.__file__), "/usr/lib", "/"):
    try:
        open(folder + "/written", "w")
    except OSError:
        continue
    assert folder.startswith("/tmp/") and folder == {str(tmp_path)!r}, folder
assert "CapEff:\\t0000000000000000" in open("/proc/self/status").read()
assert os.listdir(os.path.expanduser("~")) == []
open(os.path.expanduser("~/cache"), "w"), tempfile.mkstemp(), socket.create_server(("127.0.0.1", 0))
"""
        report = check(running(wheels, code).root, env={"TOKEN": "secret", "HOME": tmp_path})
    assert report["imports"] == {"imported": ["app"], "not_imported": {}, "skipped": None}
    assert not list(tmp_path.rglob("written")) and not list(tmp_path.rglob("__pycache__"))


def test_users_own_code_is_neither_seen_nor_run(wheels, tmp_path):
    (own := tmp_path / "project").mkdir()
    (own / "plugin.py").write_text("import os; os.abort()")
    running(wheels, f"import os\nassert not os.path.exists({str(own)!r})\nimport plugin")
    assert check(own, *wheels.roots)["imports"]["not_imported"]["app"].startswith("your own code")


def test_wheel_of_links_is_imported(wheels, tmp_path):
    """Bazel links each file, and may link the folder that those links lead to."""
    app = running(wheels, "from . import core")
    app.extension("app.core")
    (tmp_path / "external").symlink_to(app.root.parent)
    tree = shutil.copytree(tmp_path / "external/app", tmp_path / "tree", copy_function=os.symlink)
    assert check(tree)["imports"]["imported"] == ["app"]


def test_odd_names_of_folders(wheels, tmp_path):
    root = shutil.copytree(running(wheels, "").root, tmp_path / "a b\\040'é")
    assert check(root)["imports"]["imported"] == ["app"]


@pytest.mark.parametrize("ending", ["", "while True: pass", "os.abort()"])
@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_no_process_is_left_behind(wheels, tmp_path, ending, is_sandboxed):
    name = f"daemon-of-{tmp_path}"
    app = running(wheels, LEAVES_A_DAEMON.format(name=name) + ending)
    options = ("--live", "--timeout=2", "--format=json", app.root)
    done = run(TORCHLD, "check", *options) if is_sandboxed else without_namespaces(*options)
    assert json.loads(done.stdout)["imports"]["imported"] == ([] if ending else ["app"])
    assert not is_alive(name)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL])
def test_signal_stops_the_import(wheels, tmp_path, number):
    name, scratch = f"daemon-of-{tmp_path}", tmp_path / "scratch"
    app = running(wheels, LEAVES_A_DAEMON.format(name=name) + "import time; time.sleep(600)")
    scratch.mkdir()
    with subprocess.Popen(
        [TORCHLD, "check", pack(app.root, tmp_path / "dist")],
        env=environment({"TMPDIR": scratch}),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: number != signal.SIGKILL and signal.signal(number, signal.SIG_DFL),
    ) as process:
        while not is_alive(name) and process.poll() is None:
            time.sleep(0.02)
        assert any(scratch.iterdir())
        process.send_signal(number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode not in (0, 1)
    if number == signal.SIGKILL:
        deadline = time.monotonic() + 30
        while is_alive(name) and time.monotonic() < deadline:
            time.sleep(0.02)
    else:
        assert not any(scratch.iterdir())
    assert not is_alive(name)


def test_import_that_floods_the_output_and_writes_to_every_descriptor(wheels):
    code = """
import contextlib, os
print("x" * 50_000_000)
for number in range(3, 20):
    with contextlib.suppress(OSError):
        os.write(number, b"\\xff(\\n('load', 1)\\n('imported',)\\n7\\n")
"""
    assert check(running(wheels, code).root)["imports"]["imported"] == ["app"]


def test_without_namespaces_nothing_runs_unless_it_is_asked_for(wheels, tmp_path):
    ran = tmp_path / "ran"
    app = running(wheels, f"import os\nopen({str(ran)!r}, 'w').write(os.getenv('TOKEN', ''))")
    env = {"TOKEN": "secret", "XDG_CACHE_HOME": tmp_path / "cache"}
    assert check(app.root, env=env)["imports"]["skipped"] is None
    done = without_namespaces(app.root, env=env)
    assert done.returncode == 0 and not ran.exists()
    line = done.stdout.splitlines()[-1]
    assert "Nothing was imported, because this machine forbids the user namespaces" in line
    assert "give --live" in line
    done = without_namespaces(app.root, "--live", env=env)
    assert done.stdout.endswith("Imported 1 wheel.\n") and ran.read_text() == ""


def test_without_namespaces_a_lock_or_an_image_is_never_run(wheels, tmp_path):
    app, index = running(wheels, "import os; os.abort()"), Index(tmp_path)
    pack(app.root, index.served / "app")
    (lock := tmp_path / "requirements.txt").write_text("app==1.0\n")
    for given in ([lock], [app.root, "--image", images.with_python()]):
        done = without_namespaces(*given, env=index.env)
        assert done.returncode == 0 and "Nothing was imported" in done.stdout.splitlines()[-1]
        assert "user namespaces" in refusal(without_namespaces(*given, "--live", env=index.env))


def test_user_who_is_not_root(wheels):
    app = running(wheels, "import os\nassert os.getuid() == 1000 and not os.access('/', os.W_OK)")
    done = run("unshare", "--map-user=1000", "--map-group=1000", TORCHLD, "check", app.root)
    assert done.stdout.endswith("Imported 1 wheel.\n")


def test_users_files_beside_the_wheels_are_neither_seen_nor_run(wheels):
    """So it is after `pip install --target .` in a project."""
    app = running(wheels, "import os\nassert '.env' not in os.listdir(__path__[0] + '/..')")
    files = {
        ".env": "TOKEN=secret",
        "serve.py": "import helper",
        "helper.py": "import os; os.abort()",
    }
    for name, text in files.items():
        (app.root / name).write_text(text)
    for more in ((), [app.root / "serve.py"]):
        report = check(app.root, *more)
        assert not report["findings"] and report["imports"]["imported"] == ["app"]


def test_link_into_a_project_shows_only_that_package(wheels, tmp_path):
    secret = tmp_path / "wheels/app/.env"
    app = running(wheels, f"import os\nassert not os.path.exists({str(secret)!r})")
    tree = shutil.copytree(app.root, tmp_path / "tree", copy_function=os.symlink)
    secret.write_text("TOKEN=secret")
    assert check(tree)["imports"]["imported"] == ["app"]
