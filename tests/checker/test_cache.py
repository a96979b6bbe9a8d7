"""The command's cache is never stale, may be shared, and is never needed."""

import builtins
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

import torchld as api
from harness.commands import TORCHLD, environment, output, run, torchld
from harness.wheel import compile_elf
from torchld import sources
from torchld.checking import checks
from torchld.checking.request import Request
from torchld.runtime import disk
from torchld.settings import Settings


@pytest.fixture
def ask(stack, tmp_path):
    """Returns the report, and whether it came from the cache."""

    def ask(*options, **env):
        time.sleep(0.06)  # A file that has only just changed is not trusted.
        env = {"XDG_CACHE_HOME": tmp_path / "cache", "TORCHLD_LOG": 1, **env}
        done = torchld("check", "--format=json", *options, *stack.roots, env=env)
        return json.loads(done.stdout), "nothing has changed" in done.stderr

    return ask


def overwrite_keeping_size_and_time(stack):
    path = stack.file("libnccl.so.2")
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"ncclCommRegister", b"ncclCommRegistex"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def add_a_broken_module(stack):
    compile_elf(stack["torch"] / "torch/lib/new/op.so", needs=["libc10.so", "libabsent.so"])


def delete_a_library(stack):
    stack.file("libcudnn_ops.so.9").unlink()


def edit_metadata(stack):
    with next(stack["torch"].glob("*/METADATA")).open("a") as file:
        file.write("Requires-Dist: torchvision<0.1\n")


def open_a_folder_to_all(stack):
    stack.file("libnccl.so.2").parent.chmod(0o777)


@pytest.mark.parametrize(
    "change",
    [
        overwrite_keeping_size_and_time,
        add_a_broken_module,
        delete_a_library,
        edit_metadata,
        open_a_folder_to_all,
    ],
)
def test_change_is_seen(stack, ask, change):
    first = ask()
    assert ask() == (first[0], True) and not first[1]
    change(stack)
    changed = ask()
    assert changed == ask(TORCHLD_CACHE=0) and changed != first


def test_change_of_any_one_path_is_seen(tmp_path):
    """Two processes share the paths between them."""
    files = [tmp_path / str(number) for number in range(5)]
    for file in files:
        file.touch()
    script = f"""if True:
        from torchld.checking import report_cache
        from torchld.report.report import Report
        from torchld.runtime import disk

        def check():
            print("checked")
            list(map(disk.track, {list(map(str, files))}))
            return Report((), "", 0, 0, {{}})

        report_cache._record_own_code = lambda: None
        report_cache.load_or_check("", check, lambda report: True)
    """

    def is_checked_again():
        time.sleep(0.06)
        return bool(output(run(sys.executable, "-c", script)))

    assert is_checked_again()
    for file in files:
        assert not is_checked_again()
        file.write_text("changed")
        assert is_checked_again()


def test_options_are_part_of_the_question(stack, ask):
    edit_metadata(stack)
    assert ask()[0]["ok"] and not ask("--strict")[0]["ok"]
    assert not ask("--no-launcher")[1] and not ask("--no-launcher")[1]


def test_every_look_at_the_disk_is_recorded(stack, monkeypatch):
    delete_a_library(stack)
    stack.file("libnccl.so.2").write_text("damaged")
    compile_elf(stack["torch"] / "torch/op.so", needs=["libout.so"], rpath="$ORIGIN/../../../out")
    api.check(*stack.roots)  # So that nothing is left to import.
    install, seen = sources.resolve(list(map(str, stack.roots)), None), set()
    for module, name in [(os, "stat"), (os, "listdir"), (os, "scandir"), (builtins, "open")]:

        def spy(path, *arguments, real=getattr(module, name), **options):  # noqa: B008
            seen.add(str(path))
            return real(path, *arguments, **options)

        monkeypatch.setattr(module, name, spy)
    monkeypatch.setattr(disk, "record", {})
    checks.check(Request(install, Settings(), live=False))
    assert len(seen) > 100 and seen <= set(disk.record)


def test_damaged_unwritable_or_exposed_cache_is_passed_over(ask, tmp_path):
    report, _ = ask()
    (entry,) = (tmp_path / "cache/torchld").rglob("*.json")
    for damage in (b"", b"1\n[", entry.read_bytes().replace(b"note", b"nope")):
        entry.write_bytes(damage)
        assert ask() == (report, False)
    (tmp_path / "cache/torchld").chmod(0o777)
    assert ask() == (report, False)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert ask() == (report, False)


def test_parallel_runs_share_it(stack, ask, tmp_path):
    env = environment({"XDG_CACHE_HOME": tmp_path / "cache"})
    command = [TORCHLD, "check", "--format=json", *stack.roots]
    runs = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for _ in range(8)]
    reports = [json.loads(each.communicate()[0]) for each in runs]
    assert [(report, True) for report in reports] == [ask()] * 8
    assert len(list((tmp_path / "cache/torchld/store").iterdir())) == 1
