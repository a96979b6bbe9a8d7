"""The wheel starts the launcher through a `.pth` file, and from Python 3.15 a `.start` file."""

import shutil
import zipfile
from pathlib import Path

import pytest

from harness import pants, tools, wheel
from harness.commands import faults, launched, only_fault, output, plain, run
from harness.marks import repeat

NEW = "3.15"
PYTHONS = ["3.9", "3.11", NEW]


@pytest.fixture(scope="module")
def dist(pristine_stack, module_folder):
    """The miniature stack for any Python, and torchld as Python 3.18 will see it: no `.pth`."""
    folder = module_folder("startup")
    for root in pristine_stack.roots:
        copy = shutil.copytree(root, folder / "roots" / root.name)
        for module in copy.rglob(f"*{wheel.EXTENSION}"):
            module.rename(str(module).replace(wheel.EXTENSION, ".so"))
        repack(copy, folder / "wheels")
    with zipfile.ZipFile(pants.torchld_wheels(folder / "wheels")) as archive:
        archive.extractall(ours := folder / "torchld")
    shutil.copytree(ours, folder / "whole")
    (ours / "torchld_pex.pth").unlink()
    repack(ours, folder / "no-pth")
    (folder / "src").mkdir()
    shutil.copy(Path(__file__).with_name("repository") / "main.py", folder / "src")
    return folder


def repack(root, folder):
    (info,) = root.glob("*.dist-info")
    names = (file.relative_to(root) for file in root.rglob("*") if file.is_file())
    (info / "RECORD").write_text("".join(f"{name},,\n" for name in names))
    wheel.pack(root, folder)


def build(dist, path, *arguments):
    common = ["-f", dist / "wheels", "-D", dist / "src", "-m", "main", "-o", path]
    pants.build_pex(pants.NEWEST_PEX, *common, *arguments, "torchvision")
    return path


def venv(dist, python, folder):
    tools.run(tools.python(python), "-m", "venv", "--without-pip", folder)
    return wheel.merge([dist / "whole"], next(folder.glob("lib/*/site-packages")))


@pytest.mark.parametrize(
    "mode", ["zipapp", "venv-symlinks", repeat("packed"), repeat("loose"), repeat("venv-copies")]
)
def test_start_file_alone_starts_the_launcher(dist, pristine_stack, tmp_path, mode):
    env = {"PEX_ROOT": dist / "root", "LD_LIBRARY_PATH": pristine_stack.folder / "foreign"}
    pex = build(dist, tmp_path / "app.pex", *pants.PEX_MODES[mode], *dist.glob("no-pth/*"))
    assert "undefined symbol" in run(tools.python(), pex, env=env).stderr
    done = run(tools.python(NEW), pex, env=env)
    assert (output(done), done.stderr) == ("marks [1] [1] None", "")


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["preload", "env"])
@pytest.mark.parametrize("mode", pants.PEX_MODES)
@pytest.mark.parametrize("python", ["3.9", NEW])
def test_whole_wheel(dist, pristine_stack, tmp_path, python, mode, strategy):
    inject = [f"--inject-env=TORCHLD_STRATEGY={strategy}"] * (strategy == "env")
    pex = build(dist, tmp_path / "app.pex", *pants.PEX_MODES[mode], *inject, "torchld")
    env = {"PEX_ROOT": dist / "root", "LD_LIBRARY_PATH": pristine_stack.folder / "foreign"}
    command = tools.python(python), pex
    assert "undefined symbol" in run(*command, env={**env, "TORCHLD_DISABLE": 1}).stderr
    done = run(*command, env=env)
    assert (output(done), done.stderr) == ("marks [1] [1] None", "")


@pytest.mark.parametrize("python", ["3.11", NEW])
def test_pex_under_a_python_that_has_torchld_too(dist, tmp_path, python):
    venv(dist, python, tmp_path / "venv")
    pex = build(dist, tmp_path / "app.pex", "--layout=packed", "torchld")
    done = run(tmp_path / "venv/bin/python", pex, env={"PEX_ROOT": dist / "root"})
    assert (output(done), done.stderr) == ("marks [1] [1] None", "")


@pytest.mark.parametrize("python", PYTHONS)
def test_ordinary_venv_is_left_alone(dist, tmp_path, python):
    venv(dist, python, tmp_path)
    code = "import sys; print([name for name in sys.modules if 'torchld' in name])"
    done = run(tmp_path / "bin/python", "-Werror", "-c", code)
    assert (output(done), done.stderr) == ("['_torchld_pex']", "")


@pytest.mark.parametrize(("python", "suffix"), [("3.9", "pth"), (NEW, "start")])
def test_child_whose_pythonpath_was_overwritten(dist, tmp_path, python, suffix):
    site, roots = venv(dist, python, tmp_path), sorted((dist / "roots").iterdir())
    child = [str(tmp_path / "bin/python"), "-c", "import torch; print({*torch.marks().values()})"]
    code = f"import os; os.environ['PYTHONPATH'] = {':'.join(map(str, roots))!r}"
    code += f"; os.execv({child[0]!r}, {child})"
    for file in site.glob("torchld_pex.*"):
        if file.suffix != f".{suffix}":
            file.unlink()
    assert output(launched(roots, "-c", code)) == "{1}"
    (site / f"torchld_pex.{suffix}").unlink()
    assert launched(roots, "-c", code).returncode


@pytest.mark.parametrize("module", ["base", "base.startup"])
def test_package_behind_a_start_file(wheels, tmp_path, module):
    base, more = wheels.add("base", code=False), wheels.add("more", code=False)
    add = "import os, sys\ndef add(): sys.path.append(os.path.dirname(__file__) + os.sep + 'in')"
    base.text("base/__init__.py")
    base.text("base/__init__.py" if module == "base" else "base/startup.py", add)
    base.text("base/in/app/__init__.py")
    more.extension("base.in.app.core", suffix=".so")
    base.text("base.start", f"# {module}:add\n")
    # With only a comment in the file, the module is just a hidden part of the package `base`.
    assert only_fault(*wheels.roots)["message"].startswith("The package base is spread")
    base.text("base.start", f"{module}:add\n")
    assert plain(wheels.roots, "-c", "import app").returncode
    fault = only_fault(*wheels.roots)
    assert "base.start" in fault["message"] and "add base/in below it" in fault["fix"]

    tools.run(tools.python(NEW), "-m", "venv", "--without-pip", tmp_path / "venv")
    wheel.merge(wheels.roots, next(tmp_path.glob("venv/lib/*/site-packages")))
    output(run(tmp_path / "venv/bin/python", "-c", "import app.core"))
    output(launched([tmp_path / "venv"], "-c", "import app.core", python=NEW))
    assert not faults(tmp_path / "venv")
