"""Real wheels in real Debian images. A real import inside each image is the oracle."""

import subprocess

import pytest

from harness import images, stacks, tools
from harness.commands import check, errors, only_error, output, run, torchld

CXX = ("libstdc++6", "zlib1g")


def agreed(folder, suite, packages, roots, module):
    """The check's errors, once an import in the image has given the same verdict."""
    layout, root = images.built_with_umoci(folder, images.debian(suite, *packages))
    found, done = errors(*roots, "--image", layout), images.import_inside(root, roots, module)
    assert bool(found) == bool(done.returncode), (found, done.stderr)
    return found


def test_lightgbm_needs_libgomp(tmp_path):
    roots = stacks.split("lightgbm==4.6.0").values()
    (error,) = agreed(tmp_path / "without", "trixie", CXX, roots, "lightgbm")
    assert error["library"] == "libgomp.so.1" and "apt-get install libgomp1" in error["fix"]
    assert not agreed(tmp_path / "with", "trixie", (*CXX, "libgomp1"), roots, "lightgbm")


@pytest.mark.exhaustive
def test_opencv_needs_libgl_unless_it_is_headless(tmp_path):
    roots = stacks.split("opencv-python==4.12.0.88").values()
    fixes = {f["library"]: f["fix"] for f in agreed(tmp_path / "a", "trixie", CXX, roots, "cv2")}
    assert "opencv-python-headless" in fixes["libGL.so.1"] and "libgl1" in fixes["libGL.so.1"]
    headless = stacks.split("opencv-python-headless==4.12.0.88").values()
    assert not agreed(tmp_path / "b", "trixie", CXX, headless, "cv2")


@pytest.mark.exhaustive  # tests/checker covers this with small wheels.
def test_executable_stack_fails_only_on_a_new_glibc(tmp_path):
    roots = stacks.split("ctranslate2==4.5.0", "setuptools<80").values()
    (error,) = agreed(tmp_path / "new", "trixie", CXX, roots, "ctranslate2")
    assert error["code"] == "executable-stack"
    assert not agreed(tmp_path / "old", "bullseye", CXX, roots, "ctranslate2")
    assert check(*roots, "--image", tmp_path / "old/oci", "--strict")["ok"]


@pytest.mark.exhaustive  # tests/checker/test_images.py covers deleted files with small wheels.
@pytest.mark.parametrize("library", ["libz.so.1", "libstdc++.so.6"])
def test_torch_names_what_a_later_layer_has_deleted(tmp_path, library):
    roots = stacks.newest().values()
    assert not agreed(tmp_path, "trixie", CXX, roots, "torch")
    whiteout = ("--whiteout", f"/{images.LIBRARIES}/{library}")
    tools.run("umoci", "insert", f"--image={tmp_path / 'oci'}:app", *whiteout)
    (tmp_path / "bundle/rootfs" / images.LIBRARIES / library).unlink()
    assert images.import_inside(tmp_path / "bundle/rootfs", roots, "torch").returncode
    error = only_error(*roots, "--image", tmp_path / "oci")
    assert error["library"] == library and "cudnn" not in error["fix"] and "apt-get" in error["fix"]


def test_wheel_for_a_newer_glibc(tmp_path):
    roots = stacks.split("cryptography==46.0.3", platform="x86_64-manylinux_2_34").values()
    (error,) = agreed(tmp_path, "bullseye", CXX, roots, "cryptography.x509")
    assert error["code"] == "host-too-old" and "GLIBC_2.3" in error["message"]


def test_every_format_gives_the_same_report(tmp_path):
    roots = stacks.split("lightgbm==4.6.0").values()
    layout, root = images.built_with_umoci(tmp_path, base := images.debian("trixie", *CXX))
    images.converted(layout, f"docker-archive:{tmp_path}/docker.tar:app:latest")
    images.converted(layout, f"oci-archive:{tmp_path}/oci.tar:app")
    images.converted(layout, f"oci:{tmp_path}/zstd:app", "--dest-compress-format=zstd")
    subprocess.run(["gzip", "-1k", tmp_path / "docker.tar"], check=True)
    others = (tmp_path / name for name in ("docker.tar", "docker.tar.gz", "oci.tar", "zstd"))
    expected = check(*roots, "--image", layout)["findings"]
    for image in (base, root, *others):
        assert check(*roots, "--image", image, env={"TORCHLD_CACHE": 0})["findings"] == expected


def test_debians_own_python_inside_an_image():
    image = images.debian("trixie", "python3", "python3-yaml", "python3-cryptography")
    report = check("--image", image)
    assert (
        report["ok"] and report["files"] >= 2 and "libyaml-0.so.2" in report["needs"]["libraries"]
    )


def test_lock_for_an_image_of_another_architecture(tmp_path):
    (lock := tmp_path / "requirements.txt").write_text("lightgbm==4.6.0\n")
    image = images.debian("trixie", *CXX, architecture="arm64")
    waiver = 'waivers = [{ code = "unmet-requirement", reason = "Only LightGBM is fetched." }]'
    (tmp_path / "torchld.toml").write_text(waiver)
    done = torchld("check", lock, "--image", image, "--python=3.12", cwd=tmp_path)
    assert done.returncode == 1 and "libgomp1" in done.stdout and "aarch64" in done.stderr
    roots = stacks.split("lightgbm==4.6.0").values()
    assert {each["code"] for each in errors(*roots, "--image", image)} == {"wrong-architecture"}


@pytest.mark.exhaustive
def test_example():
    done = run(
        tools.REPOSITORY / "examples/run", "fleet", env={"XDG_CACHE_HOME": tools.CACHE.parent}
    )
    assert ": 0 errors" in output(done) and "no code that runs on B200" in done.stdout


@pytest.mark.exhaustive
def test_layered_example():
    stacks.make_room(25)
    env = {"XDG_CACHE_HOME": tools.CACHE.parent}
    text = output(run(tools.REPOSITORY / "examples/run", "ship", env=env, timeout=3600))
    assert "0 errors, 0 warnings" in text and "came from wheels, 0 from the host" in text
    tools.remove(tools.CACHE / "example/bazel-output")
