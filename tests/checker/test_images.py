"""Small images around this machine's glibc. `tests/real/test_images.py` has real ones."""

import gzip
import io
import json
import re
import shutil
import subprocess
import tarfile

import pytest

import torchld as api
from harness import images, tools
from harness.commands import check, faults, only_fault, output, refusal, torchld
from harness.images import LIBRARIES, below, glibc, hard_link, layer, layout, link
from harness.wheel import compile_elf
from torchld.sources.images.unpacking import unpack
from torchld.sources.store import Store
from torchld.targets.real_hosts import RealHost

DEP = f"{LIBRARIES}/libdep.so.1"
SITE = "lib/python3.11/site-packages"


@pytest.fixture
def app(wheels):
    """Its import needs the host's libdep.so.1."""
    (app := wheels.add("app")).text("app/__init__.py", "from . import core")
    app.extension("app.core", needs=["libdep.so.1"], calls=["answer"])
    return app


@pytest.fixture
def dep(tmp_path):
    return compile_elf(tmp_path / "built/libdep.so.1", defines=["answer"])


def verdict(app, image, *arguments):
    return [(f["code"], f["severity"]) for f in faults(app.root, "--image", image, *arguments)]


MISSING = [("missing-library", "error")]


def test_image_replaces_the_baseline(app, dep, tmp_path):
    assert only_fault(app.root)["library"] == "libdep.so.1"
    assert verdict(app, layout(tmp_path / "with", glibc(), {DEP: dep})) == []
    assert verdict(app, layout(tmp_path / "without", glibc())) == MISSING
    stale = compile_elf(tmp_path / "old/libdep.so.1")
    fault = only_fault(app.root, "--image", layout(tmp_path / "stale", glibc(), {DEP: stale}))
    assert (fault["code"], fault["symbols"]) == ("missing-symbol", ["answer"])
    assert f"/{DEP.removeprefix('usr/')}" in fault["message"] and "unpacked" not in str(fault)


def test_images_copy_of_a_lost_library_counts_only_if_it_is_named(wheels, dep, tmp_path):
    (app := wheels.add("app", "dep")).text("app/__init__.py", "from . import core")
    app.extension("app.core", needs=["libdep.so.1"], calls=["answer"])
    image, bare = layout(tmp_path / "with", glibc(), {DEP: dep}), layout(tmp_path / "bare", glibc())
    assert MISSING[0] in verdict(app, image)
    (settings := tmp_path / "settings.toml").write_text('host-libraries = ["libdep.*"]')
    assert MISSING[0] not in verdict(app, image, "--settings", settings)
    assert MISSING[0] in verdict(app, bare, "--settings", settings)


def test_needs_of_the_images_own_libraries_count(app, tmp_path):
    dep = compile_elf(tmp_path / "libdep.so.1", defines=["answer"], needs=["libmore.so.2"])
    fault = only_fault(app.root, "--image", layout(tmp_path / "image", glibc(), {DEP: dep}))
    assert (fault["library"], fault["severity"]) == ("libmore.so.2", "error")


@pytest.mark.parametrize(
    ("release", "words"),
    [
        ("ID=ubuntu", "apt-get install zlib1g"),
        ('ID=rocky\nID_LIKE="rhel"', "dnf install zlib"),
        ("", "Install it"),
    ],
)
def test_fix_names_the_package_of_the_distribution(wheels, tmp_path, release, words):
    (app := wheels.add("app", "absent")).text("app/__init__.py", "from . import core")
    app.extension("app.core", needs=["libz.so.1", "libcuda.so.1"])
    image = layout(tmp_path / "image", glibc(), {"etc/os-release": release})
    fault, lost = faults(app.root, "--image", image)
    assert lost["code"] == "unmet-requirement"
    assert fault["library"] == "libz.so.1" and words in fault["fix"]


CHANGES = {
    "whiteout": (lambda dep: [{DEP: dep}, {f"{LIBRARIES}/.wh.libdep.so.1": ""}], False),
    "whiteout, then again": (
        lambda dep: [{DEP: dep}, {DEP: dep, f"{LIBRARIES}/.wh.libdep.so.1": ""}],
        True,
    ),
    "whiteout of a folder": (
        lambda dep: [{"opt/a/x": dep, DEP: link("/opt/a/x")}, {"opt/.wh.a": ""}],
        False,
    ),
    "opaque folder": (
        lambda dep: [{"opt/x": dep, DEP: link("/opt/x")}, {"opt/.wh..wh..opq": ""}],
        False,
    ),
    "opaque folder, filled": (
        lambda dep: [{DEP: link("/opt/x")}, {"opt/x": dep, "opt/.wh..wh..opq": ""}],
        True,
    ),
    "hard link": (lambda dep: [{"opt/x": dep, DEP: hard_link("opt/x")}, {"opt/.wh.x": ""}], True),
    "absolute link": (lambda dep: [{"opt/x": dep, DEP: link("/opt/x")}], True),
    "link above the top": (lambda dep: [{"opt/x": dep, DEP: link("../" * 20 + "opt/x")}], True),
    "link to this machine": (lambda dep: [{DEP: link(str(dep))}], False),
    "link loop": (lambda dep: [{DEP: link("libdep.so.1")}], False),
    "through a linked folder": (lambda dep: [{DEP.removeprefix("usr/"): dep}], True),
    "replaced by a text": (
        lambda dep: [{"opt/x": dep, DEP: link("/opt/x")}, {"opt/x": "text"}],
        False,
    ),
    "in a folder that is not searched": (lambda dep: [{"usr/local/lib/libdep.so.1": dep}], False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_layers_are_applied_in_order(app, dep, tmp_path, name):
    layers, loads = CHANGES[name]
    assert verdict(app, layout(tmp_path / "image", glibc(), *layers(dep)), "--no-live") == (
        [] if loads else MISSING
    )


def test_library_path_comes_from_the_image_alone(app, dep, tmp_path):
    layers = (glibc(), {"opt/lib/libdep.so.1": dep})
    assert not verdict(
        app, layout(tmp_path / "set", *layers, variables=["LD_LIBRARY_PATH=/opt/lib"])
    )
    image = layout(tmp_path / "unset", *layers, variables=[f"LD_LIBRARY_PATH={dep.parent}"])
    assert not check(app.root, "--image", image, env={"LD_LIBRARY_PATH": dep.parent})["ok"]


def test_host_takes_this_machines_libraries(app, dep):
    assert only_fault(app.root, "--host")["severity"] == "error"
    assert not faults(app.root, "--host", env={"LD_LIBRARY_PATH": dep.parent})


def test_ld_so_conf_counts_once_ldconfig_has_run(app, dep, tmp_path):
    files = {"opt/lib/libdep.so.1": dep, "etc/ld.so.conf": "include ld.so.conf.d/*.conf\n"}
    root = images.root_folder(
        tmp_path / "root", glibc() | files | {"etc/ld.so.conf.d/a.conf": "/opt/lib # ours"}
    )
    fault = only_fault(app.root, "--image", root)
    assert "/opt/lib" in fault["message"] and "ldconfig" in fault["fix"]
    images.ldconfig(root)
    assert verdict(app, root) == []
    (root / "etc/ld.so.cache").write_bytes((root / "etc/ld.so.cache").read_bytes()[:61])
    assert verdict(app, root) == MISSING


@pytest.mark.parametrize("entry", ["{}", "$ORIGIN" + "/.." * 30 + "{}"])
def test_runpath_in_the_image_stays_in_it(app, dep, tmp_path, entry):
    more = compile_elf(tmp_path / "outside/libmore.so.1")
    dep = compile_elf(dep, defines=["answer"], needs=[more], runpath=entry.format(more.parent))
    assert verdict(app, layout(tmp_path / "a", glibc(), {DEP: dep})) == MISSING
    assert verdict(app, layout(tmp_path / "b", glibc(), {DEP: dep, str(more)[1:]: more})) == []


def test_nothing_is_written_outside(app, dep, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    members = {"../" * 30 + f"{outside}/liba.so": dep, f"{outside}/libb.so": dep}
    members |= {"out": link(str(outside)), "out/libc.so": dep, DEP: hard_link(str(dep))}
    assert verdict(app, layout(tmp_path / "image", glibc(), members)) == MISSING
    assert not list(outside.iterdir())


def test_old_host_library_is_one_finding(wheels, tmp_path):
    old, new = (
        compile_elf(
            tmp_path / name / "libstdc++.so.6", defines=["f"], version=f"GLIBCXX_3.4.{name}"
        )
        for name in ("20", "30")
    )
    for name in ("one", "two"):
        wheels.add(name).extension(f"{name}.core", needs=[new], calls=["f"])
    image = layout(tmp_path / "image", glibc(), {f"{LIBRARIES}/libstdc++.so.6": old})
    fault = only_fault(*wheels.roots, "--image", image)
    assert (fault["code"], fault["severity"]) == ("host-too-old", "error")
    assert "GLIBCXX_3.4.30" in fault["message"]


def test_plainest_variant_of_an_architecture_is_taken(app, dep, tmp_path):
    image = layout(tmp_path / "image", glibc(), {DEP: dep}, variant="v2")
    assert verdict(app, image) == []
    assert verdict(app, layout(image, glibc())) == MISSING


def test_zstd_that_starts_with_a_skippable_frame(app, dep, tmp_path):
    tools.system_packages({"zstd": "zstd"})
    tar = layer({**glibc(), DEP: dep})
    packed = subprocess.run(["zstd"], input=tar, capture_output=True, check=True).stdout
    (image := tmp_path / "root.tar.zst").write_bytes(b"\x53\x2a\x4d\x18\3\0\0\0abc" + packed)
    assert verdict(app, image) == []


def test_release_of_glibc_is_that_of_its_banner(wheels, tmp_path):
    """RHEL 9 has symbols of a later release, and 2.41 has hardly any of its own."""
    wheels.add("app").extension("app.core")
    libc = (members := dict(glibc()))[f"{LIBRARIES}/libc.so.6"].read_bytes()
    (tmp_path / "libc").write_bytes(
        re.sub(rb"release version 2\.\d\d", b"release version 2.34", libc)
    )
    image = layout(tmp_path / "image", members | {f"{LIBRARIES}/libc.so.6": tmp_path / "libc"})
    host = RealHost("", unpack(str(image), Store(None, tmp_path), str, with_python=False).root, {})
    assert host.libc.version == (2, 34)


@pytest.mark.parametrize("kind", [hard_link, link])
@pytest.mark.parametrize("form", ["tar", "image"])
def test_files_that_are_links_into_a_store(app, tmp_path, form, kind):
    files = below(f"opt/venv/{SITE}", app.root)
    members = {f"store/{number}": path for number, path in enumerate(files.values())}
    members |= {name: kind(f"/store/{number}") for number, name in enumerate(files)}
    (tmp_path / "app.tar").write_bytes(layer(members))
    given = ["--image", layout(tmp_path / "image", glibc(), members)]
    fault = only_fault(*(given if form == "image" else [tmp_path / "app.tar"]))
    assert (fault["library"], fault["distribution"]) == ("libdep.so.1", "app")
    assert fault["severity"] == "error"


def test_several_architectures_and_tags(app, dep, tmp_path):
    image = layout(tmp_path / "image", {"x": "for another machine"}, architecture="arm64")
    layout(image, glibc(), {DEP: dep})
    assert verdict(app, image) == []
    line = refusal(torchld("check", app.root, "--image", image, "--platform=linux_s390x"))
    assert "aarch64, x86_64, and not for s390x" in line
    layout(image, glibc(), tag="slim")
    assert "its tags: app, slim" in refusal(torchld("check", app.root, "--image", image))
    assert verdict(app, f"{image}:slim") == MISSING and verdict(app, f"{image}:app") == []


def test_tar_of_a_layout_or_of_a_root(app, dep, tmp_path):
    image = layout(tmp_path / "image", glibc(), {DEP: dep})
    for kind in ("tar", "gztar"):
        assert verdict(app, shutil.make_archive(tmp_path / "packed", kind, image)) == []
    (root := tmp_path / "root.tar").write_bytes(layer(glibc() | {DEP: dep}))
    assert verdict(app, root) == []
    root.write_bytes(gzip.compress(layer(glibc()), 1))
    assert verdict(app, root) == MISSING


def test_zstd_in_several_frames_or_damaged(app, dep, tmp_path):
    tools.system_packages({"zstd": "zstd"})
    tar = layer({"zeros": "\0" * (9 << 20), **glibc(), DEP: dep})
    frames = (subprocess.check_output(["zstd"], input=x) for x in (tar[: 8 << 20], tar[8 << 20 :]))
    (image := tmp_path / "root.tar.zst").write_bytes(data := b"".join(frames))
    assert verdict(app, image) == []
    for damaged in (data[:-2], data[:-9000] + bytes(100) + data[-8900:]):
        image.write_bytes(damaged)
        assert "not a readable image" in refusal(torchld("check", app.root, "--image", image))


def test_image_is_cached_by_digest(app, dep, tmp_path):
    image, env = layout(tmp_path / "image", glibc(), {DEP: dep}), {"XDG_CACHE_HOME": tmp_path / "c"}
    assert check(app.root, "--image", image, env=env)["ok"]
    next((tmp_path / "c").rglob("libdep.so.1")).unlink()
    assert check(app.root, "--image", image, env=env)["ok"]
    max(image.glob("blobs/*/*"), key=lambda path: path.stat().st_size).unlink()
    assert check(app.root, "--image", image, env=env)["ok"]
    assert "is not there" in refusal(
        torchld("check", app.root, "--image", image, env=env | {"TORCHLD_CACHE": 0})
    )


def test_image_in_the_settings_the_api_and_why(app, dep, tmp_path):
    layout(tmp_path / "project/base", glibc())
    (tmp_path / "project/torchld.toml").write_text('image = "base"')
    assert not check(app.root, "--settings", tmp_path / "project/torchld.toml")["ok"]
    good = layout(tmp_path / "good", glibc(), {DEP: dep})
    assert api.check(app.root, image=good, settings=tmp_path / "project/torchld.toml")
    text = output(torchld("why", "libdep", app.root, "--image", good))
    assert f"  at /{DEP.removeprefix('usr/')}" in text.splitlines()
    assert "digraph" in output(torchld("graph", app.root, "--image", good))
    assert "the image has no Python" in refusal(
        torchld("check", app.root, "--image", good, "--live")
    )


def test_environment_inside_the_image(app, dep, wheels, tmp_path):
    system = below(f"usr/local/{SITE}", wheels.add("pip").root) | {"usr/local/bin/python3": dep}
    venv = below(f"app/.venv/{SITE}", app.root) | {"app/.venv/pyvenv.cfg": ""}
    fault = only_fault("--image", layout(tmp_path / "one", glibc(), system, venv))
    assert (fault["distribution"], fault["severity"]) == ("app", "error")
    system |= below(f"usr/local/{SITE}", wheels.add("other").root)
    two = layout(tmp_path / "two", glibc(), system, venv)
    assert "/app/.venv" in refusal(torchld("check", "--image", two))
    assert not check("--image", two, "--python=/app/.venv/bin/python")["ok"]
    assert check("--image", two, "--python=python3")["distributions"] == 2
    variables = ["PATH=/app/.venv/bin:/usr/local/bin"]
    on_path = layout(tmp_path / "three", glibc(), system, venv, {DEP: dep}, variables=variables)
    report = check("--image", on_path)
    assert (report["ok"], report["distributions"], report["files"]) == (True, 1, 1)
    assert "no Python packages" in refusal(
        torchld("check", "--image", layout(tmp_path / "bare", glibc()))
    )


def test_pth_file_in_the_image_stays_in_it(app, wheels, tmp_path):
    site = below(f"usr/{SITE}", wheels.add("other").root) | {f"usr/{SITE}/more.pth": str(app.root)}
    assert check("--image", layout(tmp_path / "a", glibc(), site))["distributions"] == 1
    inside = below(str(app.root)[1:], app.root)
    options = ("--image", layout(tmp_path / "b", glibc(), site, inside), "--python=3.11")
    assert check(*options)["distributions"] == 2


def test_musl_gets_a_clear_answer(app, dep, tmp_path):
    image = layout(tmp_path / "alpine", {"lib/ld-musl-x86_64.so.1": dep})
    assert "alpine has musl, not glibc" in refusal(torchld("check", app.root, "--image", image))


def _header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def _largest(image):
    return max(image.glob("blobs/*/*"), key=lambda path: path.stat().st_size)


def _repacked(image):
    with io.BytesIO(layer({"other": "text"})) as other:
        _largest(image).write_bytes(gzip.compress(other.getvalue()))


def _index(image, **changes):
    index = json.loads((image / "index.json").read_text())
    index["manifests"][0] |= changes
    (image / "index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda image: _largest(image).write_bytes(_largest(image).read_bytes()[:9000]),
            "cut short",
        ),
        (_repacked, "does not match its digest"),
        (lambda image: (image / "index.json").write_text("{"), "index.json"),
        (lambda image: (image / "index.json").write_text("[3]"), "damaged"),
        (lambda image: _index(image, digest="sha256:../../x"), "is not a digest"),
        (lambda image: shutil.rmtree(image / "blobs"), "is not there"),
        (shutil.rmtree, "docker save"),
    ],
)
def test_damaged_layout_is_refused_by_name(app, tmp_path, damage, words):
    damage(image := layout(tmp_path / "image", glibc()))
    line = refusal(torchld("check", app.root, "--image", image, env={"TORCHLD_CACHE": 0}))
    assert str(image) in line and words in line


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (lambda: b"", "not a readable image"),
        (lambda: b"FROM debian\n" * 99, "not a readable image"),
        (lambda: layer(glibc())[:5120], "not a readable image"),
        (lambda: _header("a", 0) + b"x" * 512, "damaged"),
        (lambda: _header("a", 1 << 40), "256 GiB"),
        (lambda: _header("a", 1 << 30, tarfile.XHDTYPE), "16 MiB"),
        (lambda: layer({"a/" * 200 + "b": ""}), "100 folders deep"),
        (
            lambda: gzip.compress(_header("a", 2 << 30)) + gzip.compress(bytes(1 << 24)) * 128,
            "unpacks to over",
        ),
    ],
)
def test_damaged_or_oversized_tar_is_refused_by_name(app, tmp_path, data, words):
    (image := tmp_path / "image.tar").write_bytes(data())
    line = refusal(torchld("check", app.root, "--image", image))
    assert str(image) in line and words in line


def test_too_many_layers_are_refused(app, tmp_path):
    image = layout(tmp_path / "image", *[{}] * 257)
    assert "over 256 layers" in refusal(torchld("check", app.root, "--image", image))
