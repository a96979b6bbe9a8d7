"""A failed load names its true cause, and strict mode knows all of NVIDIA's libraries."""

import ctypes.util

import pytest

from harness.commands import faults, launched, output


@pytest.mark.parametrize("through", ["the module", "a locked library", "a preload"])
@pytest.mark.parametrize(
    ("library", "cause"),
    [
        ("libcuda.so.1", "comes with the NVIDIA driver"),
        ("libpython3.99.so.1.0", "must come from the host"),
        ("libsite.so.1", "must come from the host"),
    ],
)
def test_library_that_the_host_lacks_is_not_blamed_on_the_lock(
    wheels, tmp_path, through, library, cause
):
    if library == "libcuda.so.1" and ctypes.util.find_library("cuda"):
        pytest.skip("this host has a driver")
    app, dep = wheels.split(needs=[library] * (through != "the module"))
    if through == "the module":
        app.extension("app.core", needs=[library])
    if through == "a preload":
        dep.text("dep/api.py")
    (tmp_path / "torchld.toml").write_text('host-libraries = ["libsite.so.*"]')
    assert not faults(*wheels.roots, cwd=tmp_path)
    last = launched(wheels.roots, "-c", "import app.core", cwd=tmp_path).stderr.splitlines()[-1]
    assert last.startswith(f"torchld: {library}, needed by ") and cause in last
    assert "locked wheels" not in last and "torchld check" not in last


@pytest.mark.parametrize("name", ["libnvvm.so.4", "libnextyear.so.2"])
def test_strict_mode_covers_whatever_nvidias_wheels_ship(wheels, name):
    wheels.add("nvidia_next", code=False).library("nvidia/next/lib/libnextyear.so.1")
    code = f"import ctypes; ctypes.CDLL('{wheels.host(name)['LD_LIBRARY_PATH']}/{name}')"
    output(launched(wheels.roots, "-c", code))
    assert "refuses" in launched(wheels.roots, "-c", code, env={"TORCHLD_STRICT": 1}).stderr
