"""Modules that were built for another ABI. The cases of NumPy are among the real wheels."""

import pytest

from harness.commands import faults, imports, only_fault
from harness.tools import bare_python
from harness.wheel import Wheel


def test_function_that_this_interpreter_lacks(wheels):
    app = wheels.add("app")
    app.text("app/__init__.py", "from . import core")
    source = 'int newer(void) __asm__("PyLong_AsInt"); int use(void) { return newer(); }'
    app.extension("app.core", suffix=".so", source=source)
    assert not imports(wheels.roots)
    fault = only_fault(app.root, "--python", bare_python())
    assert (fault["code"], fault["severity"]) == ("python-abi", "error")
    assert fault["symbols"] == ["PyLong_AsInt"]


def test_stable_abi_of_a_newer_python(tmp_path):
    def built_for(python):
        app = Wheel(tmp_path / python, "app", "1.0", tag=f"{python}-abi3-linux_x86_64")
        app.extension("app.core", suffix=".abi3.so")
        return app.root, "--python", bare_python()

    assert not faults(*built_for("cp39"))
    assert "Python 3.12 or later" in only_fault(*built_for("cp312"))["message"]


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_either_kind_of_hash_table(wheels, style):
    app, dep = wheels.split(flags=("-shared", f"-Wl,--hash-style={style}"))
    app.text("app/__init__.py", "from . import core")
    assert imports(wheels.roots) and not faults(*wheels.roots)
    flags = ("-shared", f"-Wl,--hash-style={style}")
    dep.library("dep/lib/libdep.so.1", defines=["other"], calls=["answer"], flags=flags)
    assert not imports(wheels.roots)
    assert {name for each in faults(*wheels.roots) for name in each["symbols"]} == {"answer"}
