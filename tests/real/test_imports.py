"""Real wheels that only an import shows to be broken."""

import pytest

from harness import images, stacks, tools
from harness.commands import check, errors, imports, only_error
from harness.marks import repeat

pytestmark = pytest.mark.real
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def slim(module_folder):
    return images.apply_layers(module_folder("slim") / "root", images.with_python())


@pytest.mark.parametrize(
    ("pin", "module", "library", "package"),
    [
        ("sounddevice==0.5.6", "sounddevice", "libportaudio.so", "libportaudio2"),
        ("weasyprint==70.0", "weasyprint", "libgobject-2.0.so.0", "libglib2.0-0"),
        ("tblite==0.8.0", "tblite.interface", "libgomp.so.1", "libgomp1"),
        repeat("gmsh==4.15.0", "gmsh", "libGLU.so.1", "libglu1-mesa"),
    ],
)
def test_library_that_a_slim_image_lacks(slim, tmp_path, pin, module, library, package):
    roots = stacks.split(pin, wheels_only=True).values()
    given = stacks.wheel_files(roots, tmp_path)
    found = errors(given, "--image", slim, f"--import={module}")
    (fault,) = (each for each in found if each["library"] == library)
    assert f"apt-get install {package}`" in fault["fix"]


@pytest.mark.parametrize(
    ("pins", "modules", "named"),
    [
        (
            ("ortools==9.14.6206", "highspy==1.15.1"),
            "highspy,ortools.sat.python.cp_model",
            "libhighs.so.1",
        ),
        (("scipy==1.15.0", "highspy==1.9.0"), "highspy,scipy.optimize", "already registered"),
    ],
)
@exhaustive
def test_two_wheels_that_work_only_alone(pins, modules, named):
    roots = stacks.split(*pins, wheels_only=True).values()
    assert all(imports(roots, each) for each in modules.split(",")) and not imports(roots, modules)
    assert check(*roots)["ok"]
    fault = only_error(*roots, *(f"--import={each}" for each in modules.split(",")))
    assert fault["code"] == "import-order" and named in fault["message"]
    assert all(pin.replace("==", " ") in fault["message"] for pin in pins)


@exhaustive
def test_torch_loads_the_systems_libstdcxx_ahead_of_condas(tmp_path):
    prefix = tools.conda("python-with-icu", "80 MB", "python=3.11.17", "icu=78.3")
    roots = stacks.split("torch==2.13.0+cpu").values()
    given = (prefix, *roots, "--host")
    assert check(*given, "--import=sqlite3", "--import=torch")["ok"]
    fault = only_error(*given, "--import=torch", "--import=sqlite3")
    assert fault["library"] == "libstdc++.so.6" and fault["fix"] == "Import sqlite3 before torch."
    assert "x86_64-linux-gnu/libstdc++.so.6" in fault["message"]
    assert "(conda package libstdcxx" in fault["message"]


def test_cuda_torch_is_imported():
    report = check(*stacks.newest().values(), "--strict")
    assert report["ok"] and not report["imports"]["not_imported"]
    assert {"torch", "torchvision", "numpy"} <= set(report["imports"]["imported"])
