"""The commands that `torchld fix` prints are pasted into a shell, and must give a green lock."""

import io
import re
import signal
import subprocess
import tarfile
import time

import pytest

from harness import commands
from harness.commands import output
from harness.index import sha256
from harness.lock_tools import (
    locked,
    member,
    paste_fix,
    pex_lock,
    poetry_lock,
    put_on_path,
    uv_lock,
)

EXTRAS = """
[project.optional-dependencies]
cpu = ["{requirement}"]
gpu = ["{requirement}"]
[tool.uv]
conflicts = [[{{ extra = "cpu" }}, {{ extra = "gpu" }}]]
sources.fw = [{{ index = "cpu", extra = "cpu" }}, {{ index = "gpu", extra = "gpu" }}]
[[tool.uv.index]]
name = "cpu"
url = "{cpu}"
explicit = true
[[tool.uv.index]]
name = "gpu"
url = "{gpu}"
explicit = true
"""


@pytest.fixture(autouse=True)
def newest_dep_breaks_app(index):
    index.add("dep", "2.0")


def obstacle(index, lock):
    done = index.torchld("fix", lock)
    assert done.returncode == 1, done.stdout + done.stderr
    return " ".join(done.stdout.split())


def add_sdist_that_tells_of_a_build(index, name):
    """Its metadata is known only to its backend, which leaves the file `built` behind."""
    backend = f"""
import os
open("{index.folder}/built", "w")
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    os.mkdir(info := os.path.join(folder, "{name}-1.0.dist-info"))
    with open(info + "/METADATA", "w") as file:
        file.write("Metadata-Version: 2.1\\nName: {name}\\nVersion: 1.0\\n")
    return "{name}-1.0.dist-info"
"""
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    (index.served / name).mkdir()
    with tarfile.open(index.served / name / f"{name}-1.0.tar.gz", "w:gz") as tar:
        for file, text in (("backend.py", backend), ("pyproject.toml", system)):
            (entry := tarfile.TarInfo(f"{name}-1.0/{file}")).size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    return backend, system


def test_other_old_pins_stay(index):
    index.add("viewer")
    lock = uv_lock(index, "app", "viewer")
    index.add("viewer", "2.0")
    assert paste_fix(index, lock, UV_NO_CACHE=1) == ["uv lock -P dep==1.0"]
    assert locked(index) == {"app==1.0", "dep==1.0", "viewer==1.0", "project==0"}


def test_users_own_pin_is_replaced_only_if_nothing_else_helps(index):
    more = "[dependency-groups]\ntest = [\"dep==2.0; os_name == 'posix'\"]"
    lock = uv_lock(index, "app", more=more)
    first = paste_fix(index, lock)[0]
    assert first == "uv add --frozen --group=test 'dep==1.0; os_name == \"posix\"'"
    (index.folder / lock).unlink()
    uv_lock(index, "app", more=more)
    index.add("app", "1.1", ["libdep.so.2"], ["dep"])
    assert paste_fix(index, lock, UV_NO_CACHE=1) == ["uv lock -P app==1.1"]


def test_pin_in_a_member_and_a_command_from_another_folder(index):
    member(index, "a", "app", "dep>=2")
    uv_lock(index, more='[tool.uv.workspace]\nmembers = ["a"]')
    text = output(commands.torchld("fix", "../uv.lock", cwd=index.folder / "a", env=index.env))
    assert "  uv add --project=.. --frozen --package=a dep==1.0\n" in text
    paste_fix(index, "uv.lock")


@pytest.mark.parametrize("is_cpu_broken", [True, False])
@pytest.mark.parametrize("requirement", ["fw", "fw==1.0"])
def test_cpu_and_cuda_extras(index, second, requirement, is_cpu_broken):
    for served, build in ((index, "cpu"), (second, "cu128")):
        is_broken = is_cpu_broken or build != "cpu"
        served.add("fw", f"1.0+{build}", ["libgone.so.1"] if is_broken else [])
    more = EXTRAS.format(requirement=requirement, cpu=index.url, gpu=second.url)
    lock = uv_lock(index, more=more.replace(f'url = "{index.url}"', f'url = "{index.url[:-1]}"'))
    index.add("fw", "1.1+cpu")
    second.add("fw", "1.1+cu128")
    paste_fix(index, lock, "--extra=gpu", UV_NO_CACHE=1)
    assert locked(index) >= {"fw==1.1+cu128", "fw==1.1+cpu" if is_cpu_broken else "fw==1.0+cpu"}


def test_cuda_index_for_linux_only(index, second):
    index.add("fw", "1.0", tag="py3-none-any")
    second.add("fw", "1.0+cu128", ["libgone.so.1"])
    more = f"""
[tool.uv.sources]
fw = {{ index = "gpu", marker = "sys_platform == 'linux'" }}
[[tool.uv.index]]
name = "gpu"
url = "{second.url}"
explicit = true
"""
    lock = uv_lock(index, "fw", more=more)
    index.add("fw", "1.1", tag="py3-none-any")
    second.add("fw", "1.1+cu128")
    assert paste_fix(index, lock, UV_NO_CACHE=1) == ["uv lock -P fw==1.1"]


def test_fork_for_another_python_keeps_its_release(index):
    index.add("dep", "0.5", tag="cp312-cp312-manylinux_2_17_x86_64")
    lock = uv_lock(
        index, "app", "dep<1; python_version > '3.11'", "dep>=1; python_version < '3.12'"
    )
    paste_fix(index, lock)
    assert locked(index) >= {"dep==0.5", "dep==1.0"}


@pytest.mark.parametrize("kind", ["override", "constraint"])
def test_users_rule_that_stands_in_the_way_is_named(index, kind):
    lock = uv_lock(index, "app", more=f'[tool.uv]\n{kind}-dependencies = ["dep==2.0"]')
    assert f"Your {kind} `dep==2.0` rules out dep==1.0." in obstacle(index, lock)


def test_bounds_of_a_folder_and_of_another_platform_are_named(index):
    member(index, "lib", "dep>=2")
    lock = uv_lock(index, "app", "lib", more='[tool.uv.sources]\nlib = { path = "lib" }')
    assert "lib==0 depends on dep>=2" in obstacle(index, lock)
    index.add("new", requires=["dep>=2"], tag="py3-none-any")
    lock = uv_lock(index, "app", "new; sys_platform == 'win32'")
    assert re.search(r"new\S* .*depends? on dep>=2", obstacle(index, lock))


def test_uv_builds_neither_the_project_nor_an_sdist(index):
    backend, system = add_sdist_that_tells_of_a_build(index, "raw")
    lock = uv_lock(index, "app", "raw")
    text = (index.folder / "pyproject.toml").read_text()
    index.write(text.replace('version = "0"', 'dynamic = ["version"]') + system, "pyproject.toml")
    index.write(backend, "backend.py")
    (index.folder / "built").unlink()
    printed = output(index.torchld("fix", lock, UV_NO_CACHE=1))
    assert "\nRun:\n  uv lock -P dep==1.0\n" in printed and not (index.folder / "built").exists()


def test_lock_of_uv_that_pants_has_written(index):
    text = (index.folder / uv_lock(index, "app")).read_text()
    index.write("{}", "default.lock.metadata")
    printed = output(index.torchld("fix", index.write(text, "default.lock")))
    assert "pants generate-lockfiles`:\n  dep==1.0" in printed


def test_lock_without_its_project_says_that_nothing_was_run(index):
    lock = uv_lock(index, "app")
    (index.folder / "pyproject.toml").unlink()
    printed = output(index.torchld("fix", lock))
    assert "were not run, since" in printed and "uv lock -P dep==1.0" in printed


def test_interrupted_fix_leaves_nothing_behind(index):
    lock = uv_lock(index, "app")
    (temporary := index.folder / "temporary").mkdir()
    env = commands.environment(index.env | {"TMPDIR": temporary})
    command = [commands.TORCHLD, "fix", lock]
    with subprocess.Popen(command, cwd=index.folder, env=env, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not any(index.folder.glob("cache/uv/.tmp-torchld-*/*")):
            time.sleep(0.005)
        process.send_signal(signal.SIGTERM)
        assert (
            process.wait(60) == 128 + signal.SIGTERM and b"Traceback" not in process.stderr.read()
        )
    left = [*temporary.glob("torchld-*"), *index.folder.glob("cache/uv/.tmp-torchld-*")]
    assert not left


def test_poetry_keeps_the_source_and_the_group(index, second):
    second.add("dep", "1.0")
    second.add("dep", "2.0")
    more = f"""
[tool.poetry.group.serve.dependencies]
app = "*"
dep = {{ version = "^2", source = "own" }}
[[tool.poetry.source]]
name = "own"
url = "{second.url}"
priority = "explicit"
"""
    put_on_path(index, "poetry")
    printed = paste_fix(index, poetry_lock(index, more=more))
    assert printed == ["poetry add --lock --group=serve --source=own dep==1.0"]


def test_poetry_keeps_the_extra(index):
    put_on_path(index, "poetry")
    lock = poetry_lock(index, more='[project.optional-dependencies]\nserve = ["app"]')
    assert paste_fix(index, lock) == ["poetry add --lock --optional=serve dep==1.0"]


def test_poetry_builds_nothing(index):
    add_sdist_that_tells_of_a_build(index, "raw")
    put_on_path(index, "poetry")
    lock = poetry_lock(index, "app", "raw")
    (index.folder / "built").unlink()
    printed = output(index.torchld("fix", lock, POETRY_CACHE_DIR=index.folder / "empty"))
    assert "were not run, since Poetry cannot lock" in printed and "dep==1.0" in printed
    assert not (index.folder / "built").exists()


def test_pex_is_run_with_the_index_of_pip(index):
    put_on_path(index, "pex3")
    (command,) = paste_fix(index, pex_lock(index, "app"))
    assert command.startswith("pex3 lock update") and command.endswith("-p dep==1.0 app.lock")


def test_output_keeps_hashes_markers_and_other_platforms(index):
    windows = index.add("dep", tag="cp311-cp311-win_amd64")
    newest = next(index.served.glob("dep/dep-2.0*"))
    text = f"""--index-url {index.url}
app==1.0 --hash=sha256:{sha256(index.app)}
colour==1.0; sys_platform == 'win32' --hash=sha256:{"0" * 64}
dep==2.0; python_version >= '3' \\
    --hash=sha256:{sha256(newest)}
"""
    output(index.torchld("fix", index.write(text), "--output=new.txt"))
    new = (index.folder / "new.txt").read_text()
    assert new.splitlines()[:3] == text.splitlines()[:3] and sha256(windows) in new
    assert "dep==1.0 ; python_version >= '3' --hash" in new
    output(index.tool("uv", "pip", "install", "--require-hashes", "--target=site", "-r", "new.txt"))


def test_output_does_not_open_an_explicit_index_to_other_projects(index, second):
    own = second.add("viewer")
    second.add("dep", "1.0", ["libgone.so.1"])
    more = f"""
[tool.uv.sources]
viewer = {{ index = "own" }}
[[tool.uv.index]]
name = "own"
url = "{second.url}"
explicit = true
"""
    output(index.torchld("fix", uv_lock(index, "app", "viewer", more=more), "--output=new.txt"))
    assert f"viewer @ {second.url}viewer/{own.name}" in (index.folder / "new.txt").read_text()
    output(index.tool("uv", "pip", "install", "--require-hashes", "--target=site", "-r", "new.txt"))
    assert (index.folder / "site/dep/lib/libdep.so.1").exists()


def test_two_forks_that_are_both_broken(index):
    """Each Python has a release of its own, and each needs another."""
    for minor, major in (("311", 2), ("312", 3)):
        tag = f"cp{minor}-cp{minor}-manylinux_2_17_x86_64"
        index.add("fw", f"{major}.0", ["libgone.so.1"], tag=tag)
    lock = uv_lock(index, "fw<3; python_version < '3.12'", "fw>=3; python_version > '3.11'")
    index.add("fw", "2.1")
    index.add("fw", "3.1", tag="cp312-cp312-manylinux_2_17_x86_64")
    paste_fix(index, lock, "--python=3.11", "--python=3.12", UV_NO_CACHE=1)
    assert locked(index) >= {"fw==2.1", "fw==3.1"}


def test_output_of_a_pex_lock_keeps_its_urls_and_their_variables(index):
    (index.served / "s3cr3t").symlink_to(".")
    text = (index.folder / pex_lock(index, "app", "dep==1.0")).read_text()
    lock = index.write(text.replace(index.url, f"{index.url}${{TOKEN}}/"), "app.lock")
    output(index.torchld("fix", lock, "--output=new.txt", TOKEN="s3cr3t"))
    new = (index.folder / "new.txt").read_text()
    assert f"dep @ {index.url}${{TOKEN}}/dep/" in new and "s3cr3t" not in new
