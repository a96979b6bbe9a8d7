"""Real Windows wheels: checked from Linux, and launched under Wine."""

import pytest

from harness import stacks, wine
from harness.commands import check, faults, only_fault, output, torchld
from harness.marks import repeat
from harness.tools import REPOSITORY

_DECODE = REPOSITORY / "examples/windows/decode.py"


def split(torch, torchvision=None, *others):
    pins = [f"torch=={torch}", *([f"torchvision=={torchvision}"] if torchvision else []), *others]
    return stacks.split(*pins, platform=stacks.WINDOWS)


@pytest.mark.parametrize(
    "releases",
    [
        ("2.16.0", "0.29.2"),
        repeat(("2.0.1", "0.15.2", "numpy<2")),
        repeat(("2.3.1", "0.18.1", "numpy<2")),
        repeat(("2.4.1", "0.19.1")),
        repeat(("2.9.1", "0.24.1")),
    ],
    ids=" ".join,
)
def test_healthy_release(releases):
    report = check("--strict", *split(*releases).values())
    assert report["ok"] and report["platform"] == "win_amd64", report["findings"]
    assert report["minimum_host"]["vc_runtime"].startswith("14.")


@pytest.mark.exhaustive
def test_openmp_that_only_visual_studio_has():
    roots = split("2.4.0").values()
    fault = only_fault(*roots)
    assert fault["severity"] == "error" and "Visual Studio" in fault["message"]
    assert (fault["needed_by"], fault["library"]) == (
        "torch/lib/fbgemm.dll",
        "libomp140.x86_64.dll",
    )
    assert "torch/lib/fbgemm.dll" in output(torchld("why", "libomp140", *roots))


def test_torchvision_without_its_jpeg(tmp_path):
    roots = split("2.16.0", "0.29.2")
    roots["torchvision"] = stacks.merge([roots["torchvision"]], tmp_path / "torchvision")
    (roots["torchvision"] / "torchvision/jpeg8.dll").unlink()
    fault = only_fault(*roots.values())
    assert (fault["needed_by"], fault["library"]) == ("torchvision/image_stable.pyd", "jpeg8.dll")
    assert fault["severity"] == "error" and "should have shipped it" in fault["message"]


def test_torchvision_for_another_torch():
    roots = split("2.16.0", "0.29.2") | stacks.split("requests", platform=stacks.WINDOWS)
    roots["torchvision"] = stacks.root("torchvision==0.15.2", platform=stacks.WINDOWS)
    (fault,) = (each for each in faults(*roots.values()) if each["severity"] == "error")
    assert fault["code"] == "torch-mismatch" and "built for torch 2.0.1" in fault["message"]
    assert "torchvision/image.pyd" in (fault["needed_by"], *fault["also_needed_by"])


def test_decode_a_png():
    printed = output(wine.launched(split("2.16.0", "0.29.2").values(), _DECODE))
    assert printed.startswith("Decoded a PNG") and "libpng16.dll: torchvision" in printed


@pytest.mark.exhaustive
def test_torch_that_takes_mkl_from_another_wheel():
    roots = [*split("2.3.1", "0.18.1", "numpy<2").values()]
    assert "WinError 126" in wine.plain(roots, "-c", "import torch").stderr
    assert any("mkl_" in fault["library"] for fault in faults("--no-launcher", *roots))
    assert output(wine.launched(roots, _DECODE)).startswith("Decoded a PNG")


@pytest.mark.exhaustive
def test_qt_with_an_older_cxx_runtime():
    qt = stacks.split("pyqt5==5.15.11", "pyqt5-qt5==5.15.2", platform=stacks.WINDOWS)
    found = faults(*split("2.9.1").values(), *qt.values())
    (fault,) = (each for each in found if each["code"] == "import-order")
    assert (fault["severity"], fault["library"]) == ("warning", "msvcp140.dll")
    assert "is version 14.26" in fault["message"] and "needs 14.42" in fault["message"]
    assert fault["fix"] == "Import torch before PyQt5."
