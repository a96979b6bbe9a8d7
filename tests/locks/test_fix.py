"""`torchld fix`, with real uv on an index that the test serves."""

import json

import pytest

from harness import images
from harness.commands import output, refusal
from harness.wheel import Wheel, pack


def fixed(index, text, *arguments, **env):
    """The changes, and the number of tries. What it has written must pass."""
    lock = index.write(text)
    done = index.torchld("fix", lock, "--format=json", "--output=new.txt", *arguments, **env)
    (result,) = json.loads(output(done))["installs"]
    assert (index.folder / lock).read_text() == text and index.report("new.txt", **env)["ok"]
    assert done.stderr.count("Try ") == result["tries"]
    return {each["project"]: each["new"] for each in result["changes"]}, result["tries"]


def unmended(index, text, *arguments):
    done = index.torchld("fix", index.write(text), "--output=new.txt", *arguments)
    assert done.returncode == 1 and not (index.folder / "new.txt").exists(), done.stderr
    return done


def test_green_lock_is_left_alone(index):
    index.add("dep", "1.1")
    assert fixed(index, "app==1.0\ndep==1.0") == ({}, 0)


def test_lost_wheel_is_added_and_no_other_moves(index):
    for version in ("1.0", "2.0"):
        index.add("other", version)
    assert fixed(index, "app==1.0\nother==1.0") == ({"dep": "1.0"}, 1)


def test_file_that_lacks_two_wheels_which_it_does_not_require(index):
    libraries = {"nvidia-cublas-cu12": "libcublas.so.12", "nvidia-curand-cu12": "libcurand.so.10"}
    index.add("plugin", "1.0", list(libraries.values()))
    for name, library in libraries.items():
        nvidia = Wheel(index.folder / name, name, "1.0")
        nvidia.library(f"nvidia/{name.split('-')[1]}/lib/{library}")
        pack(nvidia.root, index.served / name)
    assert fixed(index, "plugin==1.0") == (dict.fromkeys(libraries, "1.0"), 2)


def test_nearest_release_that_passes(index):
    index.dep.unlink()
    index.add("dep", "2.0")
    for minor in range(1, 16):
        index.add("app", f"1.{minor}", [f"libdep.so.{1 + (minor >= 6)}"], ["dep"])
    changes, tries = fixed(index, "app==1.0\ndep==2.0")
    assert changes == {"app": "1.6"} and tries <= 4
    assert fixed(index, "app==1.0\ndep==2.0", "--tries=1") == ({"app": "1.8"}, 1)


def test_limit_on_tries(index):
    index.dep.unlink()
    index.add("dep", "2.0")
    for minor in range(1, 5):
        index.add("app", f"1.{minor}", ["libdep.so.1"], ["dep"])
    done = unmended(index, "app==1.0\ndep==2.0", "--tries=2")
    assert "limit of 2 tries" in done.stdout and done.stderr.count("Try ") == 2


def test_advice_that_would_run_in_a_circle(index):
    """Each of two wheels wants another `dep`, and only one of them has another release."""
    index.add("dep", "2.0")
    index.add("app", "1.1", ["libdep.so.1"], ["dep<2"])
    index.add("app", "1.2", ["libdep.so.2"], ["dep"])
    index.add("viewer", "1.0", ["libdep.so.2"], ["dep"])
    assert fixed(index, "app==1.0\ndep==2.0\nviewer==1.0")[0] == {"app": "1.2"}


@pytest.mark.parametrize(
    ("older_requires", "expected"),
    [("torch<2", {"plugin": "1.0", "dep": "1.0"}), ("torch", {"torch": "2.0"})],
)
def test_torch_stays_only_for_a_release_that_says_it_fits(index, older_requires, expected):
    index.add("torch", "1.0", ["libdep.so.1"], ["dep"])
    index.add("torch", "2.0")
    index.add("plugin", "1.0", requires=[older_requires])
    index.add("plugin", "2.0", requires=["torch>=2"])
    assert fixed(index, "torch==1.0\nplugin==2.0")[0] == expected


def test_two_problems(index):
    index.add("base")
    index.add("viewer", "1.0", ["libbase.so.1"], ["base"])
    assert fixed(index, "app==1.0\nviewer==1.0") == ({"dep": "1.0", "base": "1.0"}, 1)


def test_release_with_no_wheel_for_the_target(index):
    index.add("dep", "0.9", tag="cp310-cp310-manylinux_2_17_x86_64")
    index.add_source("dep", "0.9")
    assert fixed(index, "dep==0.9")[0] == {"dep": "1.0"}


def test_source_and_wheels_by_url_are_carried_over(index):
    index.add_source("raw", "2.0")
    changes, _ = fixed(index, f"app @ {index.url}app/{index.app.name}\nraw==2.0")
    assert changes == {"dep": "1.0"} and "raw==2.0" in (index.folder / "new.txt").read_text()


def test_no_project_is_dropped_to_get_to_green(index):
    index.add("dep", "2.0")
    index.dep.unlink()
    assert "No release that the index has" in unmended(index, "app==1.0\ndep==2.0").stdout


def test_library_that_the_image_lacks(index, tmp_path):
    index.add("trees", "1.0", ["libgomp.so.1"])
    index.add("trees", "2.0", ["libgomp.so.1"])
    image = images.layout(tmp_path / "image", images.glibc())
    done = unmended(index, "trees==1.0", "--image", image, "--python=3.11")
    assert "No pin can help" in done.stdout and "libgomp" in done.stdout.splitlines()[-1]
    assert done.stderr == "Try 1 of at most 12: trees 1.0 -> 2.0.\n"


def test_index_of_the_lock_and_its_token(index, second):
    second.add("dep", "1.1")
    second.login, index.status_for_unknown = "user:hunter2hunter2", 404
    url = second.url.replace("://", "://user:${TOKEN}@")
    text = f"--extra-index-url {url}\napp==1.0"
    assert fixed(index, text, TOKEN="hunter2hunter2")[0] == {"dep": "1.1"}
    assert url in (index.folder / "new.txt").read_text()
    files = (path for path in index.folder.rglob("*") if path.is_file())
    assert not any(b"hunter2" in path.read_bytes() for path in files)


def test_bad_input(index):
    lock = index.write("app==1.0")
    assert "name the lock" in refusal(index.torchld("fix", index.app))
    assert "changes none of your files" in refusal(index.torchld("fix", lock, "--output", lock))
    output(index.torchld("fix", lock))
    index.is_down = True
    done = index.torchld("fix", lock, UV_NO_CACHE=1)
    assert (done.returncode, done.stdout) == (2, "") and "503" in done.stderr


def test_patch_release_that_no_longer_needs_what_the_image_lacks(index, tmp_path):
    index.add("trees", "1.0.0.90", ["libgomp.so.1"])
    index.add("trees", "1.0.0.92")
    index.add("trees", "2.0")
    image = images.layout(tmp_path / "image", images.glibc())
    options = ("--image", image, "--python=3.11")
    assert fixed(index, "trees==1.0.0.90", *options) == ({"trees": "1.0.0.92"}, 1)


def test_cpu_build_is_not_replaced_by_another_kind_of_build(index):
    index.add("fw", "2.0+cpu", ["libgone.so.1"])
    index.add("fw", "2.1")
    assert "Try " not in unmended(index, "fw==2.0+cpu").stderr


def test_gaps_that_no_finding_is_about_stay(index):
    """The user has left out one wheel, and has overridden a bound on another."""
    for name in ("spare", "colour"):
        for version in ("1.0", "2.0"):
            index.add(name, version, tag="py3-none-any")
    index.add("viewer", requires=["spare", "colour<2"], tag="py3-none-any")
    assert fixed(index, "app==1.0\nviewer==1.0\ncolour==2.0")[0] == {"dep": "1.0"}


def test_constraint_that_rules_out_the_fix_is_named(index):
    index.add("dep", "2.0")
    index.write("dep>=2", "constraints.txt")
    done = unmended(index, "-c constraints.txt\napp==1.0\ndep==2.0")
    assert "Your constraint `dep>=2` rules out dep==1.0." in done.stdout


def test_newer_cpu_build_on_an_extra_index(index, second):
    second.add("fw", "2.0.0+cpu", ["libgone.so.1"])
    second.add("fw", "2.0.1+cpu")
    index.add("fw", "2.0.1")
    assert fixed(index, f"--extra-index-url {second.url}\nfw==2.0.0+cpu")[0] == {"fw": "2.0.1+cpu"}


def test_output_may_not_be_an_included_file(index):
    index.write("app==1.0", "base.txt")
    done = index.torchld("fix", index.write("-r base.txt"), "--output=base.txt")
    assert "changes none of your files" in refusal(done)
