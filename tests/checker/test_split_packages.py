"""Packages that need their wheels in one folder."""

import pytest

from harness.commands import imports
from harness.reading import faults, only_fault
from harness.wheel import merge

EXTENDS = "__path__ = __import__('pkgutil').extend_path(__path__, __name__)"


@pytest.mark.parametrize("start", ["", EXTENDS, None], ids=["regular", "extended", "namespace"])
def test_package_in_two_wheels(wheels, tmp_path, start):
    base, more = wheels.add("base", code=False), wheels.add("more", code=False)
    base.text("app/first.py" if start is None else "app/__init__.py", start or "")
    more.extension("app.core")
    assert imports(wheels.roots, "app.core") == (start != "")
    if start == "":
        fault = only_fault(*wheels.roots)
        assert (fault["code"], fault["severity"]) == ("split-package", "warning")
        assert "app.core" in fault["message"] and "Install base, more into one" in fault["fix"]
        wheels.roots = [merge(wheels.roots, tmp_path / "merged")]
    assert imports(wheels.roots, "app.core") and not faults(*wheels.roots)


def test_extension_module_with_no_abi_tag(wheels):
    wheels.add("base", code=False).text("app/__init__.py")
    more = wheels.add("more", code=False)
    more.library("app/helper.so")  # It is no module, since it has no `PyInit_helper`.
    assert not faults(*wheels.roots)
    more.extension("app.core", ".so")
    assert not imports(wheels.roots, "app.core")
    fault = only_fault(*wheels.roots)
    assert fault["code"] == "split-package" and "app.core" in fault["message"]


def test_plugins_of_a_package_whose_only_module_has_no_abi_tag(wheels):
    app = wheels.add("app", code=False)
    app.text("app/__init__.py", "from . import core")
    app.extension("app.core", ".so")
    wheels.add("plugins", code=False).library("app/qt/libplugin.so")
    assert "app/qt/libplugin.so" in only_fault(*wheels.roots)["message"]


def test_wheel_that_only_extends_another_wheels_package(wheels):
    wheels.add("app")
    wheels.add("app-filters", "app", code=False).extension("app.filters")
    assert not imports(wheels.roots, "app.filters")
    assert only_fault(*wheels.roots)["severity"] == "error"
    wheels.add("user", "app-filters")  # Then the program may never import it.
    assert only_fault(*wheels.roots)["severity"] == "warning"


def test_package_behind_a_pth_file(wheels, tmp_path):
    base, more = wheels.add("base", code=False), wheels.add("more", code=False)
    base.text("base.pth", "base/packages\n")
    base.text("base/packages/app/__init__.py")
    more.extension("base.packages.app.core")
    assert not imports(wheels.roots, "app")
    fault = only_fault(*wheels.roots)
    assert "base.pth" in fault["message"] and "add base/packages below it" in fault["fix"]
    merged = merge(wheels.roots, tmp_path / "merged")
    roots = [merged, merged / "base/packages"]
    assert imports(roots, "app.core") and not faults(*roots)


@pytest.mark.parametrize("suffix", [".abi3.so", ".so"])
def test_extension_module_behind_a_pth_file(wheels, tmp_path, suffix):
    base = wheels.add("base", code=False)
    base.text("base.pth", "base/packages\n")
    base.extension("base.packages.app", suffix)
    assert not imports(wheels.roots, "app")
    fault = only_fault(*wheels.roots)
    assert fault["code"] == "split-package" and "add base/packages below it" in fault["fix"]
    merged = merge(wheels.roots, tmp_path / "merged")
    roots = [merged, merged / "base/packages"]
    assert imports(roots, "app") and not faults(*roots)


def test_package_in_a_prefix_that_a_pth_files_module_adds(wheels, tmp_path):
    base, app = wheels.add("base", code=False), wheels.add("app", "base", code=False)
    base.text("base.pth", "import base_pth")
    add = "sys.path += glob.glob(__file__[:-11] + 'base.prefix' + '/lib/*/site-packages')"
    base.text("base_pth.py", f"import glob, os, sys; {add}")
    app.text(f"{(site := 'base.prefix/lib/python3.11/site-packages')}/app/__init__.py")
    assert not imports(wheels.roots, "app")
    fault = only_fault(*wheels.roots)
    assert fault["severity"] == "error" and f"add {site} below it" in fault["fix"]
    merged = merge(wheels.roots, tmp_path / "merged")
    assert imports([merged, merged / site], "app") and not faults(merged, merged / site)
    wheels.add("user", "app")  # Then the program may never import it.
    assert only_fault(*wheels.roots)["severity"] == "warning"


def test_plugins_in_another_wheel(wheels, tmp_path):
    app, plugins = wheels.add("app"), wheels.add("plugins", code=False)
    app.text("app/__init__.py", "import ctypes; ctypes.CDLL(__path__[0] + '/qt/libplugin.so')")
    app.extension("app.core", needs=["libqt.so.6"], runpath="$ORIGIN/qt")
    plugins.library("app/qt/libqt.so.6")
    assert not faults(*wheels.roots)
    plugins.library("app/qt/libplugin.so")
    fault = only_fault(*wheels.roots)
    assert fault["code"] == "split-package" and "app/qt/libplugin.so" in fault["message"]
    assert "Install app, plugins into one folder" in fault["fix"]
    assert not faults(merge(wheels.roots, tmp_path / "merged"))
