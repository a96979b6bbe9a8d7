"""The program's own code, `--import` and the setting `imports` say what is required."""

import pytest

import torchld as api
from harness import tools
from harness.commands import check, faults, imports, only_error, only_fault, refusal, torchld
from harness.wheel import Wheel, merge

both_ways = pytest.mark.parametrize("mode", [(), ("--no-live",)], ids=["default", "no-live"])


@pytest.fixture
def gui(wheels):
    """Its package can be imported, but not its module `widgets`."""
    (wheel := wheels.add("gui")).text("gui/__init__.py", "from . import base")
    wheel.extension("gui.base")
    wheel.extension("gui.widgets", needs=["libgone.so.1"])
    wheel.text("gui/window.py", "from .widgets import *")
    assert imports(wheels.roots, "gui") and not imports(wheels.roots, "gui.widgets")
    return wheel.root


def project(folder, **files):
    for name, text in files.items():
        (path := folder / "project" / f"{name.replace('_in_', '/')}.py").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(text)
    return folder / "project"


@both_ways
def test_declared_imports(gui, tmp_path, mode):
    assert check(gui, *mode)["ok"]
    assert only_error(gui, "--import=gui.window", *mode)["library"] == "libgone.so.1"
    (tmp_path / "torchld.toml").write_text('imports = ["gui.widgets"]')
    assert only_error(gui, "--import=gui", *mode, cwd=tmp_path)["library"] == "libgone.so.1"
    assert not api.check(gui, imports="gui.widgets", live=not mode)
    assert "is not the name of a module" in refusal(torchld("check", gui, "--import=a;b"))


@both_ways
@pytest.mark.parametrize(
    "files",
    [
        {"main": "import gui.widgets"},
        {"main": "\ufefffrom gui import (\r\n    api,\r\n    widgets as w,\r\n)\r\n"},
        {"main": "import helper", "helper": "from gui.window import Window"},
        {"main": "from own import view", "own_in___init__": "", "own_in_view": "from . import x",
         "own_in_x": "type Newer = int\nimport gui.window"},
    ],
    ids=["direct", "from", "sibling", "package"],
)  # fmt: skip
def test_submodule_that_the_program_imports(gui, tmp_path, files, mode):
    folder = project(tmp_path, **files)
    for given in (folder, folder / "main.py"):
        assert only_error(given, gui, *mode)["library"] == "libgone.so.1"


@both_ways
def test_module_that_no_dependency_has(gui, tmp_path, mode):
    folder = project(
        tmp_path, main="import json, gui\nimport uvicorn.config\nimport os; os.abort()"
    )
    fault = only_error(folder, gui, *mode)
    assert (fault["code"], fault["severity"]) == ("missing-module", "error")
    assert fault["message"].startswith("main.py imports uvicorn.config, but none of its")
    assert only_error(gui, "--import=uvicorn", *mode)["code"] == "missing-module"


@both_ways
def test_imports_that_may_not_happen_are_not_required(gui, tmp_path, mode):
    main = """
from __future__ import annotations
import sys, typing
try:
    import absent, gui.widgets
except ImportError:
    pass
if typing.TYPE_CHECKING:
    import absent
def later():
    import absent
'''
import absent
'''
sys.path.insert(0, "elsewhere")
import found_elsewhere
"""
    others = dict.fromkeys(("setup", "conftest", "test_main", "tests_in_a"), "import pytest")
    assert check(project(tmp_path, main=main, **others), gui, *mode)["ok"]


def test_module_that_no_main_leads_to_is_only_a_warning(wheels, tmp_path):
    folder = project(tmp_path, own_in___init__="", own_in_plots="import matplotlib")
    assert only_fault(folder, wheels.add("app").root)["severity"] == "warning"
    assert only_fault(folder, *wheels.roots, "--import=own.plots")["severity"] == "error"


def test_pure_wheel_that_the_program_imports_is_imported(wheels):
    wheels.add("app").text("app/__init__.py", "__import__('undecl' + 'ared')")
    assert not faults(*wheels.roots)
    fault = only_error(*wheels.roots, "--import=app")
    assert "app/__init__.py (app 1.0) imports undeclared" in fault["message"]


def test_module_that_a_package_makes_up_is_found_by_importing(wheels):
    wheels.add("app").text("app/__init__.py", "import sys; sys.modules['app.moves'] = sys")
    assert not faults(*wheels.roots, "--import=app.moves")
    assert not faults(*wheels.roots, "--import=app.moves", "--no-live")
    assert only_error(*wheels.roots, "--import=app.gone")["code"] == "missing-module"


def test_editable_project_says_what_its_venv_needs(gui, tmp_path):
    folder = project(tmp_path, own_in___init__="import gui", own_in_cli="import gui.widgets")
    own = Wheel(tmp_path / "own", "own", "1.0", tag="py3-none-any")
    own.text(own.info / "direct_url.json", '{"dir_info": {"editable": true}}')
    own.text("own.pth", str(folder))
    tools.run(tools.python(), "-m", "venv", "--without-pip", tmp_path / "venv")
    site = merge([gui, own.root], tmp_path / "venv/lib/python3.11/site-packages")
    assert check(tmp_path / "venv")["ok"]
    (site / own.info.name / "entry_points.txt").write_text("[console_scripts]\nown = own.cli:main")
    assert only_error(tmp_path / "venv")["library"] == "libgone.so.1"


def test_own_submodule_that_is_named_like_a_missing_dependency(wheels, tmp_path):
    files = {"own_in___init__": "", "own_in_celery": "from celery import Celery"}
    folder = project(tmp_path, main="import own.celery", **files)
    assert "imports celery" in only_error(folder, wheels.add("app").root)["message"]


def test_main_that_is_a_link_finds_the_modules_beside_its_file(wheels, tmp_path):
    folder = project(tmp_path, src_in_serve="import helper", src_in_helper="import app")
    (folder / "serve.py").symlink_to("src/serve.py")
    assert not faults(folder / "serve.py", wheels.add("app").root)
