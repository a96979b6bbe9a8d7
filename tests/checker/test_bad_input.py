"""Damaged and outsized input gets a clear answer, quickly and within 2 GB."""

import os
import random
import struct
import zipfile

import pytest

import torchld as api
from harness.commands import TORCHLD, check, faults, only_fault, refusal, run
from harness.wheel import pack


def capped(*arguments, **options):
    """Under a memory cap, and without root's right to read everything."""
    command = ("prlimit", f"--as={2 << 30}", "unshare", "--user", TORCHLD, "check", *arguments)
    return run(*command, timeout=60, **options)


@pytest.fixture
def packed(stack, tmp_path):
    return pack(stack["torch"], tmp_path / "packed")


def test_symlink_loop_and_dangling_link(stack):
    (stack["torch"] / "torch/loop").symlink_to("..")
    (stack["torch"] / "torch/self").symlink_to("self")
    os.mkfifo(stack["torch"] / "torch/pipe")
    assert not faults(*stack.roots)
    (stack["torch"] / "torch/libgone.so").symlink_to("nowhere")
    assert "broken symlink" in only_fault(*stack.roots)["message"]


@pytest.mark.parametrize("name", ["libcudnn_ops.so.9", "image.so", "torchvision", "METADATA"])
def test_unreadable(stack, name):
    root = stack["nvidia-cudnn-cu12" if "cudnn" in name else "torchvision"]
    next(root.rglob(name)).chmod(0)
    done = capped("--strict", *stack.roots)
    assert done.returncode == 1 and name in done.stdout and "ermission denied" in done.stdout


@pytest.mark.parametrize("name", ["METADATA", "RECORD"])
@pytest.mark.parametrize("content", [b"", b"\0\xff\xfe" * 99, b"just\nwords\n", "pipe", "huge"])
def test_damaged_metadata(stack, name, content):
    (path := next(stack["torch"].glob(f"*/{name}"))).unlink()
    if content == "pipe":
        os.mkfifo(path)
    elif content == "huge":
        with path.open("wb") as file:
            file.truncate(3 << 30)
    else:
        path.write_bytes(content)
    done = capped("--strict", *stack.roots)
    assert done.returncode == 1 and f"torch-2.5.1.dist-info/{name} cannot be used" in done.stdout


def test_metadata_as_windows_saves_it(stack):
    report = check(*stack.roots)
    for path in stack.folder.glob("wheels/*/*.dist-info/*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert check(*stack.roots) == report


def test_settings_that_never_end(stack, tmp_path):
    assert "is over 4 MiB" in refusal(capped("--settings=/dev/zero", *stack.roots))
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "not a regular file" in refusal(capped("--settings", pipe, *stack.roots))
    (deep := tmp_path / "deep.toml").write_text("a = " + "[" * 100_000)
    assert str(deep) in refusal(capped("--settings", deep, *stack.roots))


def test_cut_or_doubled_wheel(packed, tmp_path):
    (cut := tmp_path / packed.name).write_bytes(packed.read_bytes()[:3000])
    assert f"{cut}: not a readable wheel" in refusal(capped(cut))
    assert "are both torch" in refusal(capped(packed, cut))
    os.mkfifo(pipe := tmp_path / "pipe-1-py3-none-any.whl")
    assert "not a regular file" in refusal(capped(pipe))


@pytest.mark.parametrize("name", ["torch/__init__.py", "torch/lib/libbig.so"])
def test_wheel_with_a_flipped_bit(stack, tmp_path, name):
    noise = random.Random(1).randbytes(1 << 20)
    (stack["torch"] / "torch/lib/libbig.so").write_bytes(
        stack.file("libc10.so").read_bytes() + noise
    )
    wheel = pack(stack["torch"], tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        member = archive.getinfo(name)
    data = bytearray(wheel.read_bytes())
    data[member.header_offset + 30 + len(name) + member.compress_size // 2] ^= 1
    wheel.write_bytes(data)
    assert f"{wheel}: not a readable wheel" in refusal(capped(wheel))


@pytest.mark.parametrize(
    "name", ["../../libout.so", "/libout.so", "..\\libout.so", "x.data/../../../libout.so"]
)
def test_member_cannot_escape(packed, name):
    with zipfile.ZipFile(packed, "a") as archive:
        archive.writestr(zipfile.ZipInfo(name), "")
    assert "outside the wheel" in refusal(capped(packed))


def test_member_that_is_a_symlink_is_not_followed(packed, tmp_path):
    link = zipfile.ZipInfo("torch/out")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(packed, "a") as archive:
        archive.writestr(link, str(tmp_path))
        archive.writestr("torch/out/libout.so", "")
    assert "cannot unpack it" in refusal(capped(packed)) and not (tmp_path / "libout.so").exists()


def test_limits_of_an_archive(packed):
    original = packed.read_bytes()

    def refusal_with(*members, size=None, **options):
        packed.write_bytes(original)
        with zipfile.ZipFile(packed, "a") as archive:
            for name in members:
                archive.writestr(name, "", **options)
            archive.filelist[-1].file_size = size or 0
        return refusal(capped(packed))

    assert "would unpack to 20480 MiB" in refusal_with("torch/libzeros.so", size=20 << 30)
    assert "METADATA is over 64 MiB" in refusal_with("x.dist-info/METADATA", size=65 << 20)
    assert "over 100 folders deep" in refusal_with("a/" * 101 + "b")
    assert "listing is over 32 MiB" in refusal_with(*(f"{n}{'x' * 60000}" for n in range(600)))
    assert "neither stored nor" in refusal_with("a", compress_type=zipfile.ZIP_BZIP2)


@pytest.mark.parametrize("info", ["", "[]", '{"distributions": [1]}', "[" * 100_000])
def test_damaged_pex(tmp_path, info):
    with zipfile.ZipFile(pex := tmp_path / "app.pex", "w") as archive:
        archive.writestr("PEX-INFO", info)
    assert str(pex) in refusal(capped(pex))


def test_library_that_claims_a_huge_table(stack):
    path = stack.file("libc10.so")
    data = path.read_bytes()
    size_of_strings = data.index(struct.pack("<Q", 10), data.index(struct.pack("<Q", 0x6FFFFEF5)))
    with path.open("r+b") as file:
        file.seek(size_of_strings + 8)
        file.write(struct.pack("<Q", 3 << 30))
        file.truncate(4 << 30)
    done = capped(*stack.roots)
    assert done.returncode == 1 and "a table of more than 256 MiB" in " ".join(done.stdout.split())


def test_very_deep_folder(stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(1100):
        os.mkdir("d")
        os.chdir("d")
    try:
        assert "nothing of Python there" in refusal(capped(tmp_path / "d"))
    finally:
        run("rm", "-r", tmp_path / "d")


def test_randomly_damaged_libraries_never_raise(stack):
    path = stack.file("libcusparse.so.12")
    original, chance = path.read_bytes(), random.Random(1)
    tables = [at for at, byte in enumerate(original) if byte]
    verdicts = set()
    for _ in range(150):
        data = bytearray(original)
        for offset in chance.sample(tables, 6):
            data[offset] = chance.randrange(256)
        path.write_bytes(data)
        verdicts.add(api.check(path, stack["nvidia-nvjitlink-cu12"], strict=True).ok)
    assert verdicts == {True, False}
