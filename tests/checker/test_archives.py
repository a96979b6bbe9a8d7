"""Tars, zips and zipapps as PATHs. The oracle is to unpack the program, and to run it."""

import json
import shutil
import stat
import tarfile
import zipapp
import zipfile

import pytest

import torchld as api
from harness import images, tools
from harness.commands import check, errors, faults, only_fault, output, refusal, run, torchld
from harness.wheel import compile_elf, merge, pack

IMPORT = "import app; print('ran')"
COMPRESSIONS = {
    "tar": [],
    "tgz": ["-z"],
    "tar.bz2": ["-j"],
    "tar.xz": ["-J"],
    "tar.zst": ["--zstd"],
}


@pytest.fixture
def venv(wheels, tmp_path):
    """`app` needs a library of `dep`."""
    wheels.split()[0].text("app/__init__.py", "from . import core")
    tools.run(tools.python(), "-m", "venv", "--without-pip", folder := tmp_path / "top/opt/.venv")
    merge(wheels.roots, next(folder.glob("lib/*/site-packages")))
    return folder


def tar(file, folder, *options):
    tools.run("tar", "-cf", file, *options, "-C", folder, ".")
    return file


def zipped(file, folder):
    """Links stay links, as with `zip --symlinks`."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.rglob("*")):
            if path.is_symlink():
                member = zipfile.ZipInfo(str(path.relative_to(folder)))
                member.external_attr = (stat.S_IFLNK | 0o777) << 16
                archive.writestr(member, str(path.readlink()))
            else:
                archive.write(path, path.relative_to(folder))
    return file


def unpacked(file):
    (folder := file.with_name(f"{file.name}.unpacked")).mkdir()
    if file.suffix == ".zip":
        tools.run("unzip", file, "-d", folder)
    else:
        tools.run("tar", "-xf", file, "-C", folder)
    return folder


@pytest.mark.parametrize("suffix", [*COMPRESSIONS, "zip"])
def test_packed_venv(venv, tmp_path, suffix):
    tools.system_packages({"zstd": "zstd", "xz": "xz-utils", "bzip2": "bzip2", "unzip": "unzip"})
    for is_whole in (True, False):
        if not is_whole:
            next(venv.rglob("libdep.so.1")).unlink()
        file, top = tmp_path / f"{is_whole}.{suffix}", tmp_path / "top"
        zipped(file, top) if suffix == "zip" else tar(file, top, *COMPRESSIONS[suffix])
        there = unpacked(file) / "opt/.venv"
        assert (run(there / "bin/python", "-c", IMPORT).returncode == 0) == is_whole
        report = check(file)
        assert (report["ok"], report["distributions"]) == (is_whole, 2)
        assert json.dumps(report | {"start": None}) == json.dumps(check(there)).replace(
            str(there), f"{file.name}/opt/.venv"
        )


def test_files_are_named_by_their_place_in_the_archive(venv, tmp_path):
    compile_elf(tmp_path / "top/code/op.so", needs=["libgone.so.1"], runpath="$ORIGIN/lib")
    file = tar(tmp_path / "app.tar", tmp_path / "top")
    (fault,) = check(file)["findings"]
    assert fault["needed_by"] == "app.tar/code/op.so"
    site = "app.tar/opt/.venv/lib/python3.11/site-packages"
    assert f"  at {site}/dep/lib/libdep.so.1" in output(torchld("why", "libdep", file))
    assert "torchld-" not in output(torchld("graph", file))
    assert api.check(file).distributions == 2
    assert "must be unpacked" in refusal(torchld("env", file))


def test_live_check_of_an_archive(wheels, tmp_path):
    abort = "#include <stdlib.h>\n__attribute__((constructor)) static void f(void) { abort(); }"
    (app := wheels.add("app")).extension("app.core", source=abort)
    app.text("app/__init__.py", "from . import core")
    file = tar(tmp_path / "app.tar", app.root)
    assert not faults(file, "--no-live")
    assert only_fault(file)["code"] == "live-crash"


def test_zipped_folder_of_wheels(stack, tmp_path):
    for root in stack.roots:
        pack(root, tmp_path / "top/wheels")
    assert check(zipped(tmp_path / "a.zip", tmp_path / "top"), "--strict")["distributions"] == 11
    next(tmp_path.glob("top/wheels/*cudnn*")).unlink()
    fault = only_fault(zipped(tmp_path / "b.zip", tmp_path / "top"))
    assert "nvidia-cudnn-cu12==9.1.0.70" in fault["fix"]
    assert "torchld-" not in str(fault)


def in_image(folder, file):
    return images.layout(folder, images.glibc(), images.python(), {f"app/{file.name}": file})


def test_zipapp_cannot_load_a_native_file(wheels, tmp_path):
    (app := wheels.add("app")).extension("app.core")
    app.text("__main__.py", IMPORT)
    guarded = "try:\n    from . import core\nexcept ImportError:\n    pass"
    for name, code in (("guarded", guarded), ("needed", "from . import core")):
        app.text("app/__init__.py", code)
        zipapp.create_archive(app.root, file := tmp_path / f"{name}.pyz")
        runs = run(tools.bare_python(), file).returncode == 0
        assert runs == (name == "guarded") and not faults(app.root)
        image = in_image(tmp_path / name, file)
        for given in ([file], [f"/app/{file.name}", "--image", image]):
            report = check(*given, "--no-live")
            found = [(each["code"], each["severity"]) for each in report["findings"]]
            assert found == [("badly-packed", "warning" if runs else "error")]
            assert ("imports" in report["not_checked"]) == runs


def test_shiv(wheels, tmp_path):
    shiv = tools.venv("shiv", "shiv==1.0.8").with_name("shiv")
    wheels.split()[0].text("app/__init__.py", "from . import core\ndef main(): pass")
    files = [pack(root, tmp_path / "files") for root in wheels.roots]
    for name, chosen in (("whole", files), ("broken.pyz", files[:1])):
        (folder := tmp_path / f"{name}-top").mkdir()
        options = ["--no-index", "--no-deps", *chosen]
        tools.run(shiv, "-e", "app:main", "-o", file := folder / name, *options)
        runs = run(tools.bare_python(), file, env={"SHIV_ROOT": tmp_path}).returncode == 0
        assert runs == (name == "whole")
        forms = [
            [file],
            [f"/app/{name}", "--no-live", "--image", in_image(tmp_path / f"{name}-image", file)],
        ]
        for given in (*forms, [tar(tmp_path / "outer.tar", folder)]):
            assert [each["library"] for each in errors(*given)] == ["libdep.so.1"] * (not runs)


def test_several_programs_and_a_path_inside(venv, tmp_path):
    other = shutil.copytree(venv, tmp_path / "top/other", symlinks=True)
    next(other.rglob("libdep.so.1")).unlink()
    file = tar(tmp_path / "two.tar", tmp_path / "top")
    assert "two.tar/other, two.tar/opt/.venv" in refusal(torchld("check", file))
    assert check(file / "opt")["ok"] and not check(file / "other")["ok"]
    assert "two.tar/third: no such file" in refusal(torchld("check", file / "third"))
    image = images.layout(
        tmp_path / "image", images.glibc(), images.python(), images.below("/nowhere", other.parent)
    )
    assert check("/nowhere/opt/.venv", "--image", image, "--no-live")["ok"]
    assert not check("/nowhere/other", "--image", image, "--no-live")["ok"]
    assert "no program at that path" in refusal(torchld("check", "/nowhere/x", "--image", image))


def test_nothing_in_an_archive_leads_to_this_machine(venv, wheels, tmp_path):
    site, outside = next(venv.glob("lib/*/site-packages")), wheels.add("outside").root
    (site / "more.pth").write_text(f"{outside}\n{'../' * 30}{outside}")
    (library := site / "dep/lib/libdep.so.1").rename(tmp_path / library.name)
    library.symlink_to(tmp_path / library.name)
    assert (check(venv)["ok"], check(venv)["distributions"]) == (True, 3)
    report = check(tar(tmp_path / "app.tar", venv))
    assert (report["ok"], report["distributions"]) == (False, 2)
    assert "broken symlink" in str(report["findings"])


def _zip(file, members):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)


def _tar(file, members, mode="w"):
    file.write_bytes(images.layer(members))
    if mode != "w":
        with tarfile.open(file) as source, tarfile.open(new := f"{file}.new", mode) as target:
            for member in source:
                target.addfile(member, source.extractfile(member))
        shutil.move(new, file)


def _cut(file, write, *options):
    write(file, {"app.py": "".join(map(str, range(9999)))}, *options)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def _changed(file, write, *options):
    write(file, {"app.py": "".join(map(str, range(9999)))}, *options)
    file.write_bytes(file.read_bytes()[:900] + bytes(50) + file.read_bytes()[950:])


BAD = {
    "empty.tar": (lambda file: file.touch(), "not a readable tar"),
    "text.tar.gz": (lambda file: file.write_text("text\n" * 999), "not a readable tar"),
    "text.pyz": (lambda file: file.write_text("text"), "not a readable zip"),
    "cut.tar": (lambda file: _cut(file, _tar), "not a readable tar"),
    "cut.tgz": (lambda file: _cut(file, _tar, "w:gz"), "cut short"),
    "cut.tar.xz": (lambda file: _cut(file, _tar, "w:xz"), "not a readable tar"),
    "cut.zip": (lambda file: _cut(file, _zip), "not a readable zip"),
    "changed.tar.xz": (lambda file: _changed(file, _tar, "w:xz"), "not a readable tar"),
    "changed.tar.bz2": (lambda file: _changed(file, _tar, "w:bz2"), "not a readable tar"),
    "changed.zip": (lambda file: _changed(file, _zip), "not a readable zip"),
    "climbs.tar": (lambda file: _tar(file, {"a/../../x.py": ""}), "'a/../../x.py' lies outside"),
    "climbs.zip": (lambda file: _zip(file, {"../x.py": ""}), "'../x.py' lies outside"),
    "hard.tar": (lambda file: _tar(file, {"x.py": images.hard_link("../y")}), "lies outside"),
    "links.tar": (
        lambda file: _tar(file, {"a.runfiles/_main/a.py": images.link("/source/a.py")}),
        "tar --dereference",
    ),
    "deep.zip": (lambda file: _zip(file, {"a/" * 200 + "b.py": ""}), "100 folders deep"),
    "notes.zip": (lambda file: _zip(file, {"notes.md": "text"}), "nothing of Python there"),
    "wheel.zip": (lambda file: _zip(file, {"a-1-py3-none-any.whl": "x"}), "not a readable wheel"),
    "image.tar": (lambda file: _tar(file, {"oci-layout": "{}"}), "--image"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_archive_is_refused_by_name(tmp_path, name):
    write, words = BAD[name]
    write(tmp_path / name)
    (scratch := tmp_path / "scratch").mkdir()
    line = refusal(torchld("check", tmp_path / name, env={"TMPDIR": scratch}))
    assert name in line and words in line and str(scratch) not in line
    assert not list(scratch.iterdir())
