"""`torchld fix` on real locks. What it calls green is installed and imported."""

import json

import pytest

from harness import corpus, images, stacks
from harness.commands import imports, torchld

exhaustive = pytest.mark.exhaustive
PANDAS = ("pandas==2.0.3", "numpy==2.4.6")


def fix(folder, pins, *arguments):
    """The exit status, the result, and the mended pins."""
    (folder / "requirements.txt").write_text("\n".join(pins))
    options = ("--python=3.11", "--format=json", "--output=new.txt", *arguments)
    done = torchld(
        "fix", "requirements.txt", *options, cwd=folder, env=corpus.FOR_FIX, timeout=3600
    )
    assert done.returncode in (0, 1), done.stderr
    (result,) = json.loads(done.stdout)["installs"]
    assert result["tries"] <= 6
    lines = (folder / "new.txt").read_text().split() if result["ok"] else []
    return {each["project"]: each["new"] for each in result["changes"]}, result, lines


def forced(*requirements, pins=()):
    """What the requirements resolve to, with other releases or projects put in."""
    return {corpus.project(pin): pin for pin in (*stacks.pins(*requirements), *pins)}.values()


@pytest.mark.parametrize(
    ("pins", "module", "moved"),
    [
        pytest.param(PANDAS, "pandas", "numpy", marks=exhaustive),
        (("opencv-python-headless==4.9.0.80", "numpy==2.4.6"), "cv2", "numpy"),
        pytest.param((*PANDAS, "pyarrow==27.0.0"), "pandas, pyarrow", "pandas", marks=exhaustive),
    ],
)
def test_numpy_2(tmp_path, pins, module, moved):
    pins = stacks.pins(*pins)
    assert not imports(map(stacks.root, pins), module)
    changes, _, lines = fix(tmp_path, pins)
    assert list(changes) == [moved] and imports(map(stacks.root, lines), module)


@exhaustive
def test_lost_wheel(tmp_path):
    pins = [each for each in stacks.pins("rmm-cu12==26.10.0") if "rapids-logger" not in each]
    changes, _, lines = fix(tmp_path, pins)
    assert list(changes) == ["rapids-logger"] and imports(map(stacks.root, lines), "rmm")


@exhaustive
def test_torchvision_of_another_torch(tmp_path):
    pins = forced("torch==2.5.1", "torchvision==0.20.1", pins=["torchvision==0.22.0"])
    assert fix(tmp_path, pins)[0] == {"torchvision": "0.20.1"}


@exhaustive
@pytest.mark.parametrize(("pin", "torch"), [("torchtext==0.18.0", "2.3."), ("dgl==2.1.0", "2.2.")])
def test_torch_goes_down(tmp_path, pin, torch):
    changes, _, _ = fix(tmp_path, stacks.pins("torch==2.5.1", "numpy<2", pin))
    assert changes["torch"].startswith(torch) and corpus.project(pin) not in changes


@exhaustive
def test_oldest_torch_for_a_new_gpu(tmp_path):
    changes, _, _ = fix(tmp_path, stacks.pins("torch==2.5.1"), "--gpu=B200")
    assert changes["torch"] == "2.8.0" and changes["nvidia-cublas-cu12"].startswith("12.8.")


@exhaustive
def test_no_release_has_code_for_the_gpu(tmp_path):
    _, result, _ = fix(tmp_path, stacks.pins("faiss-gpu-cu12==1.13.2"), "--gpu=H100")
    assert [each["code"] for each in result["unmended"]] == ["no-gpu-code"]


@exhaustive
def test_library_that_the_image_lacks(tmp_path):
    image = images.debian("trixie", "python3", "libstdc++6")
    _, result, _ = fix(tmp_path, stacks.pins("lightgbm==4.6.0"), "--image", image)
    assert not result["tries"] and "apt-get install libgomp1" in result["unmended"][0]["fix"]
