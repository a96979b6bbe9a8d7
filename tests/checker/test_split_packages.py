"""Packages that need their wheels in one folder."""

import pytest

from harness.commands import faults, imports, only_fault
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
