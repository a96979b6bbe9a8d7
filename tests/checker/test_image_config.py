"""An image's USER, ENTRYPOINT and CMD. The oracle is to start what umoci makes of them."""

import json
import os
import tarfile

import pytest

from harness import images, tools
from harness.commands import faults
from harness.wheel import compile_elf, pack

SITE = "srv/venv/lib/python3.11/site-packages"
PYTHON = "/srv/venv/bin/python"
FILES = {
    "srv/venv/pyvenv.cfg": "home = /usr/bin\n",
    "srv/venv/bin/python": images.link("/usr/bin/python3.11"),
    "etc/passwd": "root:x:0:0::/root:/bin/sh\napp:hash-of-a-password:1000:1000::/:/bin/sh\n",
    "etc/group": "root:x:0:\napp:x:1000:\nml:x:50:other,app\n",
}


@pytest.fixture(scope="module")
def debian(module_folder):
    """Less most of what Python can start without, since each test packs and unpacks it."""
    root = images.apply_layers(module_folder("debian") / "root", images.with_python())
    spare = "share gconv sbin perl* libdb* libcrypto* libssl* libsqlite* libkrb* libgmp* libpcre*"
    spare += " _ssl.* _hashlib.* _dbm.* _sqlite3.* nis.*"
    tools.run(
        "tar", "-cf", f"{root}.tar", *(f"--exclude={x}" for x in spare.split()), "-C", root, "."
    )
    return root.with_suffix(".tar")


@pytest.fixture(scope="module")
def debian_image(debian):
    return images.configured(debian.with_name("oci"), [debian])


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    """Each test stores another image, which would add up to a gigabyte."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "store"))


@pytest.fixture
def program(wheels):
    """The members of a layer with a venv. Its wheel links the image's libstdc++."""
    (app := wheels.add("app")).text("app/__init__.py", "from . import core")
    app.extension("app.core", needs=["libstdc++.so.6"])
    app.text("app/tests/test_core.py")
    return FILES | images.below(SITE, app.root)


def tar_of(file, members, modes):
    """`modes` has an owner, a group and a mode for some files, and for folders to add."""
    file.write_bytes(images.layer(members))
    with tarfile.open(file) as plain, tarfile.open(final := file.with_suffix(".tar"), "w") as tar:
        for name in sorted(modes.keys() - members.keys()):
            folder = tarfile.TarInfo(name)
            folder.type, (folder.uid, folder.gid, folder.mode) = tarfile.DIRTYPE, modes[name]
            tar.addfile(folder)
        for each in plain:
            each.uid, each.gid, each.mode = modes.get(each.name, (0, 0, 0o755))
            tar.addfile(each, plain.extractfile(each) if each.isreg() else None)
    return final


@pytest.fixture
def verdicts(debian_image, tmp_path):
    """Whether the image starts, and what the check finds. Only root can give files their owners."""

    def run(members, modes, *config):
        layer = tar_of(tmp_path / "layer", members, modes)
        image = images.configured(tmp_path / "oci", [debian_image, layer], *config)
        found = faults("--image", image, "--python=/srv/venv")
        return not found if os.geteuid() else really_starts(image), found

    return run


def really_starts(image):
    bundle = image.with_name("bundle")
    try:
        # A plain `umoci unpack` would also hash every file, which these tests do not need.
        bundle.mkdir()
        tools.run("umoci", "raw", "unpack", f"--image={image}:app", bundle / "rootfs")
        options = (f"--image={image}:app", f"--rootfs={bundle}/rootfs")
        tools.run("umoci", "raw", "runtime-config", *options, bundle / "config.json")
    except tools.SetupError as error:
        assert "unable to find" in str(error)
        return False
    process = json.loads((bundle / "config.json").read_text())["process"]
    return images.run_process(bundle / "rootfs", process).returncode == 0


IMPORT = [f"--config.cmd={each}" for each in (PYTHON, "-c", "import app")]


@pytest.mark.parametrize(
    ("user", "path", "mode", "starts"),
    [
        ("app", "srv", (0, 0, 0o700), False),
        ("app", "srv", (0, 0, 0o711), True),
        ("app", "srv", (1000, 0, 0o700), True),
        ("app", "srv", (0, 50, 0o750), True),
        ("app:app", "srv", (0, 50, 0o750), False),
        ("1000", "srv", (0, 1000, 0o750), True),
        ("2000", "srv", (0, 0, 0o750), True),
        ("2000:2000", "srv", (0, 0, 0o750), False),
        ("root", "srv", (1000, 1000, 0o700), True),
        ("", "srv", (1000, 1000, 0o700), True),
        ("app", SITE, (0, 0, 0o711), False),
        ("app", f"{SITE}/app/__init__.py", (0, 0, 0o600), False),
        ("app", f"{SITE}/app/core.cpython-311-x86_64-linux-gnu.so", (0, 0, 0o750), False),
        ("app", f"{SITE}/app/tests", (0, 0, 0o700), True),
        ("app", "usr/lib/python3.11", (0, 0, 0o700), False),
        ("app", "root", (0, 0, 0o700), True),
    ],
)
def test_what_the_user_may_read(program, verdicts, user, path, mode, starts):
    runs, found = verdicts(program, {path: mode}, f"--config.user={user}", *IMPORT)
    assert (runs, [each["severity"] for each in found]) == (starts, ["error"] * (not starts))
    assert all(f"user {user} may not use /{path} " in each["message"] for each in found)


def test_python_below_the_home_of_root(program, verdicts, debian):
    """As when root has uv fetch a Python for the venv."""
    python = debian.with_suffix("") / "usr/bin/python3.11"
    program |= {"root/python3.11": python, PYTHON[1:]: images.link("/root/python3.11")}
    modes = {"root": (0, 0, 0o700)}
    runs, (found,) = verdicts(program, modes, "--config.user=app", *IMPORT)
    assert (
        not runs
        and f"needs {PYTHON}, but the image's user app may not use /root " in found["message"]
    )


def test_library_of_the_image_that_the_user_may_not_read(program, verdicts, debian):
    name = f"{images.LIBRARIES}/libstdc++.so.6"
    program[name] = (debian.with_suffix("") / name).resolve()
    modes = {name: (0, 0, 0o600)}
    runs, (found,) = verdicts(program, modes, "--config.user=app", *IMPORT)
    assert not runs and found["severity"] == "error" and name in found["message"]


@pytest.mark.parametrize("closed", ["opt", "opt/libstdc++.so.6"])
def test_loader_passes_over_a_copy_that_the_user_may_not_read(program, verdicts, debian, closed):
    copy = (debian.with_suffix("") / images.LIBRARIES / "libstdc++.so.6").resolve()
    program["opt/libstdc++.so.6"] = copy
    config = ("--config.user=app", "--config.env=LD_LIBRARY_PATH=/opt", *IMPORT)
    assert verdicts(program, {closed: (0, 0, 0o700)}, *config) == (True, [])


def test_path_passes_over_a_folder_that_the_user_may_not_enter(program, verdicts):
    program |= {"root/bin/run": "#!/bin/sh\n", "usr/bin/run": "#!/bin/sh\n"}
    config = ("--config.user=app", "--config.env=PATH=/root/bin:/usr/bin", "--config.cmd=run")
    assert verdicts(program, {"root": (0, 0, 0o700)}, *config) == (True, [])


@pytest.mark.parametrize("user", ["nobody-here", "app:nobody-here"])
def test_user_whom_the_image_does_not_know(program, verdicts, user):
    runs, (found,) = verdicts(program, {}, f"--config.user={user}", *IMPORT)
    assert not runs and found["severity"] == "error" and "nobody-here" in found["message"]


@pytest.mark.parametrize(
    ("in_base", "in_tar", "starts"),
    [
        ({}, {"srv": (0, 0, 0o700)}, False),
        ({}, {"usr": (0, 0, 0o700)}, False),
        ({"srv": (0, 0, 0o700)}, {}, False),
        ({"srv": (0, 0, 0o700)}, {"srv": (0, 0, 0o755)}, True),
        ({"usr": (0, 0, 0o700)}, {"usr": (0, 0, 0o755)}, True),
    ],
)
def test_tar_is_judged_as_laid_over_its_base(
    program, debian_image, tmp_path, in_base, in_tar, starts
):
    """The tar brings the user's line in /etc/passwd too."""
    layers = [debian_image, tar_of(tmp_path / "folders", {}, in_base)]
    base = images.configured(tmp_path / "base", layers, "--config.user=app")
    tar = tar_of(tmp_path / "layer", program, in_tar)
    assert [x["code"] for x in faults(tar, "--image", base)] == ["cannot-start"] * (not starts)
    whole = images.configured(tmp_path / "oci", [*layers, tar], "--config.user=app", *IMPORT)
    assert os.geteuid() or really_starts(whole) == starts


@pytest.mark.parametrize(("mode", "is_closed"), [(0o600, True), (0o644, False)])
def test_archive_in_the_image(program, debian_image, wheels, tmp_path, mode, is_closed):
    file = pack(wheels.roots[0], tmp_path)
    members = program | {f"srv/{file.name}": file}
    modes = {f"srv/{file.name}": (0, 0, mode), "srv/venv": (0, 0, 0o711)}
    layer = tar_of(tmp_path / "layer", members, modes)
    image = images.configured(tmp_path / "oci", [debian_image, layer], "--config.user=app")
    assert len(faults(f"/srv/{file.name}", "--image", image)) == is_closed
    assert not faults("/srv/venv", "--image", image)


def test_no_password_is_stored(program, tmp_path):
    secrets = ("etc/shadow", "root/.aws/credentials", "srv/.env", "srv/venv/pip.conf")
    program |= dict.fromkeys(secrets, "hash-of-a-password")
    image = images.layout(tmp_path / "image", images.glibc(), images.python(), program)
    faults("--image", image, env={"XDG_CACHE_HOME": tmp_path / "cache"})
    (stored,) = (tmp_path / "cache").rglob("etc/passwd")
    files = (path for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert "app:" in stored.read_text() and not any(b"hash-of" in x.read_bytes() for x in files)


@pytest.mark.parametrize(
    ("command", "script", "mode", "named"),
    [
        ("/srv/run", "#!/bin/sh\n", 0o755, None),
        ("./run", "#!/bin/sh\n", 0o755, None),
        ("true", "", 0o755, None),
        ("/srv/run.py", f"#!{PYTHON}\nimport app", 0o755, None),
        ("run", "#!/bin/sh\n", 0o755, "needs run"),
        ("/srv/run", "#!/bin/sh\n", 0o644, "not executable"),
        ("/srv/run", "#!/bin/sh\r\n", 0o755, "needs /bin/sh\r"),
        ("/srv/run", "#!/builder/venv/bin/python\n", 0o755, "needs /builder/venv/bin/python"),
        ("/srv/run.py", "import app", 0o755, "needs /srv/run.py"),
    ],
)
def test_entry_point(program, verdicts, command, script, mode, named):
    program |= {"srv/run": script, "srv/run.py": script}
    modes = dict.fromkeys(["srv/run", "srv/run.py"], (0, 0, mode))
    config = (f"--config.entrypoint={command}", "--config.cmd=absent", "--config.workingdir=/srv")
    runs, found = verdicts(program, modes, *config)
    assert (runs, [each["severity"] for each in found]) == (not named, ["error"] * bool(named))
    assert all(named in each["message"] for each in found)


def test_command_is_only_a_default(program, verdicts):
    runs, (found,) = verdicts(program, {}, "--config.cmd=uvicorn")
    assert not runs and found["severity"] == "warning" and "CMD needs uvicorn" in found["message"]


def test_entry_point_of_a_base_is_not_judged(program, debian_image, wheels, tmp_path):
    image = images.configured(tmp_path / "oci", [debian_image], "--config.entrypoint=later")
    assert not faults(*wheels.roots, "--image", image)


def test_what_is_mounted_with_the_driver_may_be_absent(program, debian_image, tmp_path):
    program["srv/serve"] = compile_elf(tmp_path / "serve", needs=["libcuda.so.1"])
    for number, name in enumerate(("/srv/serve", "nvidia-smi")):
        layers = [debian_image, tar_of(tmp_path / "layer", program, {})]
        image = images.configured(tmp_path / str(number), layers, f"--config.entrypoint={name}")
        assert not faults("--image", image, "--python=/srv/venv")
