"""Modules that were built for another Python. The cases of NumPy are among the real wheels."""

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
