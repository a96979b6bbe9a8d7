"""The store's copy of unpacked layers. The oracle is an unpacking that uses no store."""

import os
import random
import shutil
import tarfile

import pytest

from harness import images, tools
from harness.commands import torchld
from harness.wheel import merge
from torchld.layers import entries, tars
from torchld.layers.entries import Entry, LayerKind
from torchld.sources import store as store_module
from torchld.sources.images import kept_layers, streams
from torchld.sources.images.layers import apply_layers
from torchld.sources.store import Store
from torchld.sources.unpacker import Unpacker

NAMES = ["a", "b", "lib.so", "x" * 120, "é"]


def described(top):
    """Return what a program could learn of each path, with the other names of each file."""
    paths = sorted(top.rglob("*"))
    files = [path for path in paths if path.is_file() and not path.is_symlink()]
    found = {path.relative_to(top): path.is_symlink() and os.readlink(path) for path in paths}
    for path in files:
        names = [each.relative_to(top) for each in files if each.samefile(path)]
        found[path.relative_to(top)] = (path.read_bytes(), path.stat().st_mode, names)
    return found, top.with_name("permissions.json").read_text()


def without_store(files, folder):
    def add(layers):
        for file in files:
            with file.open("rb") as tar:
                layers.add_tar(streams.read_members(tar, file.stat().st_size))

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    apply_layers(folder / "contents", lambda: Unpacker(lambda _: True), add).write(folder / "files")
    return folder / "files"


def write_layer(file, members):
    file.unlink(missing_ok=True)
    tars.write_layer(
        file, [entries.from_content(x, LayerKind.CODE, text) for x, text in members.items()]
    )
    return file


def random_layer(chance, file, large):
    """Its members overlap those of other layers, and replace folders, files and links."""
    found = {}
    for _ in range(chance.randint(1, 8)):
        name = "/".join(["app", *chance.choices(NAMES, k=chance.randint(1, 3))])
        content = entries.from_content(name, LayerKind.CODE, chance.randbytes(3))
        link = chance.choice([*NAMES, "..", "/app/a", "../b"])
        twins = [entries.from_file(name + end, LayerKind.CODE, str(large)) for end in ("", ".1")]
        kinds = [[content], [content._replace(is_executable=True)], twins]
        kinds += [[Entry(name, LayerKind.CODE, link=link)], [Entry(name, LayerKind.CODE)]]
        found |= {each.name: each for each in chance.choice(kinds)}
    file.unlink(missing_ok=True)
    tars.write_layer(file, [found[name] for name in sorted(found)])


def damage(chance, folder):
    path = chance.choice(sorted(folder.rglob("*")))
    if path.is_file() and not path.is_symlink() and chance.random() < 0.5:
        times = path.stat()
        path.write_bytes(b"!" * times.st_size)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        return
    (shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink)(path)
    if path.parent != folder:
        chance.choice([path.touch, path.mkdir, lambda: path.symlink_to("."), lambda: None])()


@pytest.mark.parametrize("seed", range(12))
def test_folder_is_as_if_unpacked_afresh_after_any_change(tmp_path, seed):
    chance, files = random.Random(seed), [tmp_path / f"{number}.tar" for number in range(3)]
    (large := tmp_path / "large").write_bytes(chance.randbytes(70_000))
    for file in files:
        random_layer(chance, file, large)
    for _ in range(20):
        given = sorted(chance.sample(files, chance.choice([2, 3, 3])))
        store = Store(tmp_path, tmp_path / "scratch")
        top, _ = kept_layers.unpack(given, store)
        assert described(top) == described(without_store(given, tmp_path / "fresh"))
        assert store.was_reliable()
        store.close()
        random_layer(chance, chance.choice(files), large)
        if chance.random() < 0.5:
            damage(chance, top.parent)


def test_only_the_changed_layer_is_unpacked_again(tmp_path):
    files = [write_layer(tmp_path / f"{name}.tar", {f"app/{name}": b"old"}) for name in "ab"]
    states = []
    for _ in range(2):
        top, _ = kept_layers.unpack(files, store := Store(tmp_path, tmp_path / "scratch"))
        states.append([(x.read_text(), x.stat().st_ctime_ns) for x in sorted(top.glob("app/*"))])
        store.close()
        write_layer(files[1], {"app/b": b"new"})
    assert states[0][0] == states[1][0] and states[1][1][0] == "new"


def test_change_during_a_check_is_noticed_and_a_secret_does_not_stay(tmp_path):
    files = [write_layer(tmp_path / "a.tar", {"app/.env": b"token", "app/a": b"old"})]
    top, _ = kept_layers.unpack(files, store := Store(tmp_path, tmp_path / "scratch"))
    assert (top / "app/.env").read_text() == "token" and store.was_reliable()
    (top / "app/b").touch()
    assert not store.was_reliable()
    store.close()
    assert not (top / "app/.env").exists()


def test_store_is_passed_over(tmp_path, monkeypatch):
    """That is so while another check has the folder, for other tars, and for too large ones."""
    files = [write_layer(tmp_path / "a.tar", {"app/a": b""})]
    first, second = (Store(tmp_path, tmp_path / "scratch") for _ in range(2))
    assert kept_layers.unpack(files, first) and not kept_layers.unpack(files, second)
    first.close()
    assert kept_layers.unpack(files, second)
    second.close()
    (other := tmp_path / "b.tar").write_bytes(images.layer({"app/b": ""}))
    assert not kept_layers.unpack([*files, other], first)
    monkeypatch.setattr(store_module, "MAX_BYTES", 1000)
    assert not kept_layers.unpack(files, first)


def test_layer_has_the_bytes_that_tarfile_would_write(tmp_path):
    """So a wheel's layer keeps its digest from one release of torchld to the next."""
    (large := tmp_path / "large").write_bytes(random.Random(0).randbytes(70_001))
    members = [entries.from_file(f"app/{x}/{x}", LayerKind.CODE, str(large)) for x in NAMES]
    members += [
        entries.from_content("app/empty", LayerKind.CODE, b""),
        Entry("app/l", LayerKind.CODE, link="é"),
    ]
    tars.write_layer(ours := tmp_path / "ours.tar", members)
    with tarfile.open(ours) as old, tarfile.open(theirs := tmp_path / "theirs.tar", "w") as new:
        for member in old:
            new.addfile(member, old.extractfile(member) if member.isreg() else None)
    assert ours.read_bytes() == theirs.read_bytes()


def test_report_is_the_same_with_and_without_the_store(wheels, tmp_path):
    app, dep = wheels.split()
    app.text("app/__init__.py", "from . import core")
    dep.library("dep/lib/libspare.so.1")
    mine = wheels.add("mine", "dep")
    mine.text("mine-1.0.dist-info/direct_url.json", '{"dir_info": {}}')
    tools.run("/usr/bin/python3.11", "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    site = merge(wheels.roots, venv / "lib/python3.11/site-packages")

    def report(name, **env):
        done = torchld("layers", venv, "--output", tmp_path / name, env=env)
        return done.returncode, done.stdout.replace(str(tmp_path / name), "out")

    def both():
        kept = report("kept", XDG_CACHE_HOME=tmp_path / "cache", TORCHLD_CACHE=1)
        assert kept == report("fresh", TORCHLD_CACHE=0)
        return kept[0], "exclude: libspare.so.1" in kept[1]

    assert both() == (0, True)
    (unpacked,) = tmp_path.glob("cache/torchld/store/layers-*/files/app/venv")
    next(unpacked.rglob("libdep.so.1")).write_text("damaged")
    (site / "mine/api.py").write_text("LIBRARY = 'libspare.so.1'")
    assert both() == (0, False)
    (site / "mine/__init__.py").write_text("import absent")
    assert both() == (1, False)
