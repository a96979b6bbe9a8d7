"""The check looks at the environment, its interpreter and its launcher, and assumes none."""

import os
import sys
import tarfile

import pytest

import torchld as api
from harness import images, pants, tools
from harness.commands import check, faults, launched, only_fault, output, refusal, run, torchld
from harness.wheel import compile_elf, merge, pack, set_machine

SITE = "lib/python3.11/site-packages"


@pytest.fixture
def broken(wheels):
    (app := wheels.add("app")).text("app/__init__.py", "from . import core")
    app.extension("app.core", calls=["gone"])
    return app


@pytest.fixture
def healthy(wheels):
    (app := wheels.add("app", root="healthy")).text("app/__init__.py", "from . import core")
    app.extension("app.core")
    return app


def venv(folder, *roots, options=()):
    tools.run(tools.python(), "-m", "venv", "--without-pip", *options, folder)
    merge(roots, folder / SITE)
    return folder


def imports(folder, **env):
    return run("env", folder / "bin/python", "-c", "import app", env=env).returncode == 0


def test_with_no_path_the_shell_decides(broken, tmp_path):
    folder = venv(tmp_path / "venv", broken.root)
    env = {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
    assert run("python", "-c", "import app", env=env).returncode
    done = torchld("check", env=env)
    assert done.returncode == 1 and f"{folder}/bin/python" in done.stdout.splitlines()[0]
    assert "no python on PATH" in refusal(torchld("check", env={"PATH": tmp_path}))
    assert sys.executable in output(run(sys.executable, "-m", "torchld", "check", env=env))
    assert sys.executable in api.check().checked


def test_python_path_counts(broken, tmp_path):
    python = venv(tmp_path / "venv") / "bin/python"
    assert only_fault("--python", python, env={"PYTHONPATH": broken.root})["symbols"] == ["gone"]


def test_project_folder_stands_for_its_venv(broken, tmp_path):
    venv(tmp_path / "project/.venv", broken.root)
    (tmp_path / "project/train.py").write_text("import app")
    done = torchld("check", ".", cwd=tmp_path / "project")
    assert done.returncode == 1 and "./.venv" in done.stdout.splitlines()[0]


def test_launch_takes_a_project_folder_as_it_is(wheels, tmp_path):
    venv(tmp_path / "project/.venv", wheels.add("other").root)
    (tmp_path / "project/train.py").write_text("print('trained')")
    assert output(launched([tmp_path / "project"], "-c", "import train")) == "trained"


def test_nothing_checked_is_not_green(wheels, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/app.py").touch()
    for path in (tmp_path / "code", venv(tmp_path / "venv")):
        assert "nothing was checked" in refusal(torchld("check", path))
    assert check(wheels.add("pure").root)["ok"]


def test_no_code_of_the_environment_runs(healthy, tmp_path):
    folder, ran = venv(tmp_path / "venv", healthy.root), tmp_path / "ran"
    code = f"import os; open({str(ran)!r}, 'w')\n"
    for name in ("hook.pth", "sitecustomize.py"):
        (folder / SITE / name).write_text(code)
    (wrapper := tmp_path / "wrapper").write_text(f'#!/bin/sh\nexec {folder}/bin/python "$@"')
    wrapper.chmod(0o755)
    for given in ([folder], ["--python", folder / "bin/python"], ["--python", wrapper]):
        assert check(*given, env={"PYTHONPATH": tmp_path})["files"] and not ran.exists()
    assert imports(folder) and ran.exists()


def test_system_site_packages_count(broken, wheels, tmp_path):
    merge([broken.root], tmp_path / "user" / SITE)
    env, pure = {"PYTHONUSERBASE": tmp_path / "user"}, wheels.add("pure").root
    apart = venv(tmp_path / "apart", pure)
    assert check(apart, env=env)["ok"]
    # A base interpreter of its own, so that this machine's packages play no part.
    config = (apart / "pyvenv.cfg").read_text().replace("packages = false", "packages = true")
    (apart / "pyvenv.cfg").write_text(f"home = {tmp_path}/base/bin\n{config}")
    assert only_fault(apart, env=env)["symbols"] == ["gone"]
    assert check(apart)["ok"]
    merge([broken.root], tmp_path / "base" / SITE)
    assert only_fault(apart)["symbols"] == ["gone"]


def replace_interpreter(folder, target):
    for link in folder.glob("bin/python*"):
        link.unlink()
        link.symlink_to(target)


@pytest.mark.parametrize("change", ["gone", "another release", "musl"])
def test_interpreter_that_does_not_fit(healthy, tmp_path, change):
    healthy.text(healthy.info / "WHEEL", "Tag: py3-none-manylinux_2_17_x86_64\n")
    folder = venv(tmp_path / "venv", healthy.root)
    assert imports(folder) and not faults(folder)
    other = tools.python("3.9") if change == "another release" else tmp_path / "python3.11"
    if change == "musl":
        compile_elf(other, needs=["libc.musl-x86_64.so.1"])
    replace_interpreter(folder, other)
    assert not imports(folder)
    fault = only_fault(folder)
    assert (fault["code"], fault["severity"]) == ("wrong-interpreter", "error")


def test_wheels_for_another_machine_than_the_interpreter(healthy, tmp_path):
    set_machine(next(healthy.root.rglob("*.so")), 183)
    assert check(healthy.root)["ok"]
    folder = venv(tmp_path / "venv", healthy.root)
    assert not imports(folder)
    assert "aarch64" in only_fault(folder)["message"]


def test_image_whose_venv_has_lost_its_interpreter(healthy, tmp_path):
    files = images.below(f"app/.venv/{SITE}", healthy.root)
    files["app/.venv/pyvenv.cfg"] = "home = /usr/local/bin"
    files["app/.venv/bin/python"] = images.link("/usr/local/bin/python3.11")
    image = images.layout(tmp_path / "without", images.glibc(), files)
    assert only_fault("--image", image)["code"] == "wrong-interpreter"
    files["usr/local/bin/python3.11"] = compile_elf(tmp_path / "python")
    assert not faults("--image", images.layout(tmp_path / "with", images.glibc(), files))


def test_report_says_when_green_takes_the_launcher(wheels, tmp_path):
    app, _ = wheels.split()
    assert not check(venv(tmp_path / "flat", *wheels.roots))["needs_launcher"]
    app.text("app/__init__.py", "from . import core")
    app.extension("app.core", needs=["libdep.so.1"])
    folder = venv(tmp_path / "no-rpath", *wheels.roots)
    assert not imports(folder)
    assert "`torchld run`" in output(torchld("check", folder)).splitlines()[-1]


PRELOADS = """
import ctypes, dep.lib
ctypes.CDLL(dep.lib.__path__[0] + "/libdep.so.1")
"""


@pytest.mark.parametrize("way", ["plain", "venv", "preloads", "torchld"])
def test_pex_is_judged_with_the_launcher_only_if_it_has_it(wheels, tmp_path, way):
    wheels.split()[0].text("app/__init__.py", PRELOADS * (way == "preloads") + "import app.core")
    for root in wheels.roots:
        pack(root, tmp_path / "dist")
    options = {"venv": ["--venv", "--venv-site-packages-copies"], "torchld": ["torchld"]}
    if way == "torchld":
        pants.torchld_wheels(tmp_path / "dist")
    env, file = {"PEX_ROOT": tmp_path / "root"}, tmp_path / "app.pex"
    sources = ["-f", tmp_path / "dist", "-o", file, "app"]
    pants.build_pex(pants.NEWEST_PEX, *sources, *options.get(way, ()))
    runs = run(tools.python(), file, "-c", "import app", env=env).returncode == 0
    assert runs == (way != "plain")
    with tarfile.open(tmp_path / "app.tar", "w") as archive:
        archive.add(file, "opt/app.pex")
    for given in (file, tmp_path / "app.tar"):
        assert [each["library"] for each in faults(given)] == ["libdep.so.1"] * (not runs)


def test_runfiles_are_judged_with_the_launcher_only_if_they_have_it(wheels, tmp_path):
    wheels.split()[0].text("app/__init__.py", "from . import core")
    tree = tmp_path / "train.runfiles"
    for root in wheels.roots:
        merge([root], tree / f"pypi_{root.name}/site-packages")
    (tree / "_main").mkdir()
    (tree / "_main/train").touch()
    (tree / "_main/helper.torchld.py").touch()
    assert "py_torch_binary" in only_fault(tree)["fix"]
    (tree / "_main/train.torchld.py").touch()
    assert not faults(tree) and not check(tree)["needs_launcher"]
