"""Wheels that work together in one order of import only."""

import pytest

from harness.commands import faults, imports, launched, only_fault, output
from harness.wheel import FOREIGN, LOCKED

WAYS_TO_GLOBAL = [
    "import ctypes, os\nctypes.CDLL(__path__[0] + '/core.so', mode=os.RTLD_GLOBAL)",
    "import os, sys\nold = sys.getdlopenflags()\nif hasattr(os, 'RTLD_GLOBAL'):\n"
    "    sys.setdlopenflags(old | os.RTLD_GLOBAL)\nelse:\n    sys.setdlopenflags(old)\n"
    "from . import core\nsys.setdlopenflags(old)",
]
USES_ITS_OWN = "int engine(void); int ask(void) { return engine(); }"


def two_engines(wheels, code, **options):
    first, second = wheels.add("first"), wheels.add("second")
    first.text("first/__init__.py", code)
    first.extension("first.core", suffix=".so", defines=["engine"], mark=FOREIGN)
    second.text("second/__init__.py", "from . import core")
    second.extension("second.core", defines=["engine"], source=USES_ITS_OWN, **options)


def engine_of_second(wheels, order):
    code = f"import ctypes, {order}; print(ctypes.CDLL(second.core.__file__).ask())"
    return int(output(launched(wheels.roots, "-c", code)))


@pytest.mark.parametrize("code", WAYS_TO_GLOBAL, ids=["ctypes", "setdlopenflags"])
def test_symbols_that_one_wheel_makes_global(wheels, code):
    two_engines(wheels, code)
    assert engine_of_second(wheels, "first, second") == FOREIGN
    assert engine_of_second(wheels, "second, first") == LOCKED
    fault = only_fault(*wheels.roots)
    assert (fault["code"], fault["severity"]) == ("import-order", "warning")
    assert (fault["symbols"], fault["fix"]) == (["engine"], "Import second before first.")


@pytest.mark.parametrize(
    ("code", "flags"), [("from . import core", ()), (WAYS_TO_GLOBAL[0], ("-Wl,-Bsymbolic",))]
)
def test_symbols_that_stay_apart(wheels, code, flags):
    two_engines(wheels, code, flags=("-shared", *flags))
    assert engine_of_second(wheels, "first, second") == LOCKED
    assert not faults(*wheels.roots)


@pytest.mark.parametrize("is_older", [True, False])
def test_two_releases_under_one_name(wheels, is_older):
    for name, functions in (("first", ["old"] + ["new"] * (not is_older)), ("second", ["new"])):
        wheel = wheels.add(name)
        wheel.text(f"{name}/__init__.py", "from . import core")
        wheel.library(f"{name}.libs/libomp.so.5", defines=sorted({"old", *functions}))
        links = {"needs": ["libomp.so.5"], "runpath": f"$ORIGIN/../{name}.libs"}
        wheel.extension(f"{name}.core", calls=functions, **links)
    assert imports(wheels.roots, "second, first")
    assert imports(wheels.roots, "first, second") != is_older
    fixes = [each["fix"] for each in faults(*wheels.roots)]
    assert fixes == ["Import second before first."] * is_older
