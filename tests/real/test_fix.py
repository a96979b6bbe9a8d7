"""`torchld fix` on real locks. What it calls green is installed and imported."""

import json
import os

import pytest

from harness import corpus, images, stacks, tools
from harness.commands import imports, output, run
from harness.marks import repeat

exhaustive = pytest.mark.exhaustive
PANDAS = ("pandas==2.0.3", "numpy==2.4.6")


@pytest.fixture(scope="module")
def installed(module_folder):
    """The command, freshly installed as the README says."""
    venv = module_folder("fresh")
    tools.run(tools.python(), "-m", "venv", "--without-pip", venv)
    pip = (tools.venv("pip"), "-m", "pip", "--python", venv)
    tools.run(*pip, "install", f"{tools.REPOSITORY}[uv]")
    return venv / "bin/torchld"


@pytest.fixture
def fix(installed, tmp_path):
    def mend(pins, *arguments):
        """The changes, the whole result, and the mended pins."""
        (tmp_path / "requirements.txt").write_text("\n".join(pins))
        options = ("--python=3.11", "--format=json", "--output=new.txt", *arguments)
        env = corpus.FOR_FIX | {"PATH": os.defpath}
        done = run(
            installed, "fix", "requirements.txt", *options, cwd=tmp_path, env=env, timeout=3600
        )
        assert done.returncode in (0, 1), done.stderr
        (result,) = json.loads(done.stdout)["installs"]
        assert result["tries"] <= 6
        lines = (tmp_path / "new.txt").read_text().split() if result["ok"] else []
        return {each["project"]: each["new"] for each in result["changes"]}, result, lines

    return mend


def forced(*requirements, pins=()):
    """What the requirements resolve to, with other releases or projects put in."""
    return {corpus.project(pin): pin for pin in (*stacks.pins(*requirements), *pins)}.values()


@pytest.mark.parametrize(
    ("pins", "module", "moved"),
    [
        repeat(PANDAS, "pandas", "numpy"),
        (("opencv-python-headless==4.9.0.80", "numpy==2.4.6"), "cv2", "numpy"),
        repeat((*PANDAS, "pyarrow==27.0.0"), "pandas, pyarrow", "pandas"),
    ],
)
def test_numpy_2(fix, pins, module, moved):
    pins = stacks.pins(*pins)
    assert not imports(map(stacks.root, pins), module)
    changes, _, lines = fix(pins)
    assert list(changes) == [moved] and imports(map(stacks.root, lines), module)


@exhaustive
def test_lost_wheel(fix):
    pins = [each for each in stacks.pins("rmm-cu12==26.10.0") if "rapids-logger" not in each]
    changes, _, lines = fix(pins)
    assert list(changes) == ["rapids-logger"] and imports(map(stacks.root, lines), "rmm")


@exhaustive
def test_torchvision_of_another_torch(fix):
    pins = forced("torch==2.5.1", "torchvision==0.20.1", pins=["torchvision==0.22.0"])
    assert fix(pins)[0] == {"torchvision": "0.20.1"}


@exhaustive
@pytest.mark.parametrize(("pin", "torch"), [("torchtext==0.18.0", "2.3."), ("dgl==2.1.0", "2.2.")])
def test_torch_goes_down(fix, pin, torch):
    changes, _, _ = fix(stacks.pins("torch==2.5.1", "numpy<2", pin))
    assert changes["torch"].startswith(torch) and corpus.project(pin) not in changes


@exhaustive
def test_oldest_torch_for_a_new_gpu(fix):
    changes, _, _ = fix(stacks.pins("torch==2.5.1"), "--gpu=B200")
    assert changes["torch"] == "2.8.0" and changes["nvidia-cublas-cu12"].startswith("12.8.")


@exhaustive
def test_no_release_has_code_for_the_gpu(fix):
    _, result, _ = fix(stacks.pins("faiss-gpu-cu12==1.13.2"), "--gpu=H100")
    assert [each["code"] for each in result["unmended"]] == ["no-gpu-code"]


@exhaustive
def test_library_that_the_image_lacks(fix):
    image = images.debian("trixie", "python3", "libstdc++6")
    _, result, _ = fix(stacks.pins("lightgbm==4.6.0"), "--image", image)
    assert result["tries"] <= 3 and "apt-get install libgomp1" in result["unmended"][0]["fix"]


@exhaustive
def test_patch_release_that_does_without_a_library_of_the_image(fix):
    image = images.debian("trixie", "python3", "libstdc++6")
    changes, _, _ = fix(stacks.pins("opencv-python-headless==4.13.0.90"), "--image", image)
    assert changes == {"opencv-python-headless": "4.13.0.92"}


@exhaustive
def test_cpu_torch_is_not_traded_for_an_old_cuda_torch(fix):
    """It needs an index, or pip's `find-links`, that has the CPU build."""
    pins = [*stacks.pins("torch==2.13.0+cpu"), "torchcodec==0.11.0"]
    changes, _, _ = fix(pins)
    assert "torch" not in changes


@exhaustive
def test_one_pin_moves_in_a_uv_lock_with_old_pins(installed, tmp_path):
    names = ["pandas", "numpy", "requests", "click==8.0.4", "pydantic<2"]
    project = (
        f'[project]\nname = "a"\nversion = "0"\nrequires-python = ">=3.11"\ndependencies = {names}'
    )
    (tmp_path / "pyproject.toml").write_text(project)
    env = corpus.FOR_FIX | {"PATH": f"{installed.parent}:{os.defpath}", "UV_PYTHON": tools.python()}

    def shell(command):
        return run("sh", "-ec", command, cwd=tmp_path, env=env)

    output(shell("uv lock -P pandas==2.0.3 -P numpy==2.4.6 -P requests==2.28.2"))
    assert "numpy.dtype size changed" in shell("uv run python -c 'import pandas'").stderr
    (result,) = json.loads(output(shell("torchld fix uv.lock --format=json")))["installs"]
    assert len(result["changes"]) == 1 and result["steps"][0] == "Run:"
    output(shell("\n".join([*result["steps"][1:], "uv run python -c 'import pandas'"])))
