"""A wheel's data is judged like its other files, wherever a tool has put it."""

import re
import shutil

import pytest

from harness import pants, tools
from harness.commands import imports, run
from harness.reading import check, faults, only_fault
from harness.wheel import pack

SITE = "lib/python3.11/site-packages"
OPENS = "import ctypes\nctypes.CDLL('libapp.so.1')"


def venv_of(file, folder):
    tools.run(tools.python(), "-m", "venv", "--without-pip", folder)
    options = ("--no-config", "--no-index", "--no-deps", f"--python={folder}")
    tools.run(tools.development_python().with_name("uv"), "pip", "install", *options, file)
    return folder


def lock_of(file, folder):
    (folder / "requirements.txt").write_text(f"{file}\n")
    return folder / "requirements.txt"


def pex_of(file, folder, *options):
    pants.build_pex(pants.NEWEST_PEX, *options, "--intransitive", file, "-o", folder / "app.pex")
    return folder / "app.pex"


def repository_of(wheel, folder, record):
    """Lay a wheel out as rules_python does.

    It leaves RECORD out before 2.1, keeps the wheel's own up to 2.3.2, and then writes a venv's.
    """
    site = shutil.copytree(wheel.root, folder / "app.runfiles/pypi_app/site-packages")
    places = {"data": "data", "scripts": "bin", "purelib": "site-packages"}
    for part in (site / "app-1.0.data").iterdir():
        shutil.copytree(part, site.parent / places[part.name], dirs_exist_ok=True)
    shutil.rmtree(site / "app-1.0.data")
    file = site / wheel.info.name / "RECORD"
    if record == "venv":
        starts = {"data": "../../../", "scripts": "../../../bin/", "purelib": ""}
        file.write_text(re.sub(r"app-1.0.data/(\w+)/", lambda m: starts[m[1]], file.read_text()))
    elif record == "none":
        file.unlink()
    return site


INSTALLS = {
    "wheel": lambda wheel, file, folder: file,
    "venv": lambda wheel, file, folder: venv_of(file, folder / "venv"),
    "lock": lambda wheel, file, folder: lock_of(file, folder),
    "pex": lambda wheel, file, folder: pex_of(file, folder),
    "loose pex": lambda wheel, file, folder: pex_of(file, folder, "--layout=loose"),
    "bazel, no RECORD": lambda wheel, file, folder: repository_of(wheel, folder, "none"),
    "bazel, wheel's RECORD": lambda wheel, file, folder: repository_of(wheel, folder, "wheel"),
    "bazel, venv's RECORD": lambda wheel, file, folder: repository_of(wheel, folder, "venv"),
}


def installed(wheel, form, folder):
    folder.mkdir()
    return INSTALLS[form](wheel, pack(wheel.root, folder / "dist"), folder)


@pytest.mark.parametrize("form", INSTALLS)
def test_library_among_a_wheels_data(wheels, tmp_path, form):
    (app := wheels.add("app")).text("app/__init__.py", OPENS)
    app.library("app-1.0.data/data/lib/libapp.so.1")
    app.library("app-1.0.data/scripts/libtool.so")
    app.extension("app.core")
    (app.root / "app-1.0.data/purelib").mkdir()
    app.record(shutil.move(app.root / "app", app.root / "app-1.0.data/purelib/app"))
    report = check(installed(app, form, tmp_path / "whole"))
    assert report["files"] >= 2 and not report["findings"]

    app.library("app-1.0.data/data/lib/libapp.so.1", needs=["libgone.so.1"])
    fault = only_fault(installed(app, form, tmp_path / "broken"))
    assert (fault["severity"], fault["library"]) == ("error", "libgone.so.1")
    assert (fault["needed_by"], fault["distribution"]) == ("lib/libapp.so.1", "app")


@pytest.mark.parametrize(
    "form", ["venv", "loose pex", "bazel, wheel's RECORD", "bazel, venv's RECORD"]
)
def test_deleted_data(wheels, tmp_path, form):
    (app := wheels.add("app")).library("app-1.0.data/data/lib/libapp.so.1")
    path = installed(app, form, tmp_path / "install")
    assert not check(path)["findings"]
    for each in list((tmp_path / "install").rglob("libapp.so.1")):
        each.unlink()
    fault = only_fault(path)
    assert (fault["severity"], fault["library"]) == ("error", "libapp.so.1")


@pytest.mark.parametrize("form", ["wheel", "venv", "lock", "bazel, wheel's RECORD"])
def test_rpath_into_a_subfolder_of_the_data(wheels, tmp_path, form):
    (app := wheels.add("app")).text("app/__init__.py", "from . import core")
    app.library("app-1.0.data/data/lib/app/libapp.so.1")
    app.extension("app.core", needs=["libapp.so.1"], runpath="$ORIGIN/../../../app")
    path = installed(app, form, tmp_path / "install")
    assert not faults(path)
    assert not form.startswith("bazel") or imports([path])


@pytest.mark.parametrize("form", ["wheel", "venv", "lock"])
def test_package_among_a_wheels_data(wheels, tmp_path, form):
    app = wheels.add("app", code=False)
    app.text(f"app-1.0.data/data/{SITE}/app/__init__.py", "from . import core")
    core = app.extension("core", needs=["libgone.so.1"])
    app.record(core.rename(app.root / f"app-1.0.data/data/{SITE}/app/{core.name}"))
    path = installed(app, form, tmp_path / "install")
    if form == "venv":
        assert "libgone.so.1" in run(path / "bin/python", "-c", "import app").stderr
    fault = only_fault(path)
    assert (fault["severity"], fault["needed_by"]) == ("error", f"app/{core.name}")


def test_package_among_the_data_of_a_split_wheel(wheels, tmp_path):
    app = wheels.add("app", code=False)
    app.text(f"app-1.0.data/data/{SITE}/app/__init__.py")
    site = repository_of(app, tmp_path, "wheel")
    assert not imports([site])
    fault = only_fault(site)
    assert (fault["code"], fault["severity"]) == ("split-package", "error")
    roots = [site, site.parent / "data" / SITE]
    assert imports(roots) and not faults(*roots)


@pytest.mark.parametrize("form", ["pex", "loose pex"])
def test_package_among_the_data_of_a_pex(wheels, tmp_path, form):
    (app := wheels.add("app", code=False)).text(f"app-1.0.data/data/{SITE}/app/__init__.py")
    path = installed(app, form, tmp_path / "install")
    done = run(tools.python(), path, "-c", "import app", env={"PEX_ROOT": tmp_path / "root"})
    assert "No module named 'app'" in done.stderr
    assert only_fault(path)["code"] == "split-package"
