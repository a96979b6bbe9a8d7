"""The launcher loads nothing that the program did not ask for."""

import pytest

from harness.commands import launched, output, plain
from harness.small import CALL
from harness.wheel import FOREIGN, LOCKED, compile_elf

EXITS_ON_LOAD = "void _exit(int); __attribute__((constructor)) void probe(void) { _exit(42); }"
CAN_OPEN = {"opens": [("libother.so", "other")]}


def plugin_that_links(app, library, folder):
    app.library("app/plugins/libunused.so", needs=[library], runpath=f"$ORIGIN/../../{folder}")


def assert_both_print(expected, wheels, code, **options):
    assert output(plain(wheels.roots, "-c", code, **options)) == str(expected)
    done = launched(wheels.roots, "-c", code, **options)
    assert (output(done), done.stderr) == (str(expected), "")


@pytest.mark.parametrize("core", [{}, CAN_OPEN], ids=["plain", "calls dlopen"])
@pytest.mark.parametrize("rival", ["wheel", "host"])
def test_unused_plugin_does_not_displace_a_namesake(wheels, core, rival):
    app, old, video = (
        wheels.add("app"),
        wheels.add("old", code=rival == "host"),
        wheels.add("video"),
    )
    app.extension("app.core", **core)
    old.library("old/lib/libcodec.so.1", defines=["answer"], mark=3)
    plugin_that_links(app, "libcodec.so.1", "old/lib")
    env = wheels.host("libcodec.so.1") if rival == "host" else {}
    if rival == "wheel":
        video.library("video/lib/libcodec.so.1", defines=["answer"], mark=FOREIGN)
    video.extension("video.core", needs=["libcodec.so.1"], calls=["answer"], runpath="$ORIGIN/lib")
    code = "import app.core; " + CALL.replace("app.", "video.")
    assert_both_print(FOREIGN, wheels, code, env=env)


@pytest.mark.parametrize("reason", ["nothing can open it", "it is optional"])
def test_library_of_an_unused_plugin_is_not_run(wheels, tmp_path, reason):
    app = wheels.add("app")
    app.extension("app.core", **CAN_OPEN if reason == "it is optional" else {})
    wheels.add("fabric", code=False).library("fabric/lib/libfabric.so.1", source=EXITS_ON_LOAD)
    plugin_that_links(app, "libfabric.so.1", "fabric/lib")
    if reason == "it is optional":
        (tmp_path / "torchld.toml").write_text('optional = ["app/plugins/*"]')
    assert_both_print("ran", wheels, "import app.core; print('ran')", cwd=tmp_path)


@pytest.mark.parametrize("folder", ["_vendor", "lib"])
@pytest.mark.parametrize("code", [CALL, "import ctypes; print(ctypes.CDLL('libdb.so.0').answer())"])
def test_unrelated_packages_copy_does_not_replace_the_hosts(wheels, folder, code):
    wheels.add("app").extension("app.core", needs=["libdb.so.0"], calls=["answer"])
    wheels.add("other").library(f"other/{folder}/libdb.so.0", defines=["answer"])
    assert_both_print(FOREIGN, wheels, code, env=wheels.host("libdb.so.0"))
    # With no copy on the host, one that is not private is better than a failure.
    assert launched(wheels.roots, "-c", code).stdout.strip() == str(LOCKED) * (folder == "lib")


@pytest.mark.parametrize("code", [CALL, "import app.calls"])
def test_required_packages_copy_does_replace_the_hosts(wheels, code):
    wheels.add("aside", code=False).library("aside/libdb.so.0", defines=["answer"], mark=3)
    app = wheels.add("app", "Data.Base[fast] (>=1); os_name == 'posix'")
    app.extension("app.core", needs=["libdb.so.0"], calls=["answer"])
    app.text("app/calls.py", "import ctypes; print(ctypes.CDLL('libdb.so.0').answer())")
    wheels.add("data_base").library("data_base/lib/libdb.so.0", defines=["answer"])
    env = wheels.host("libdb.so.0")
    assert output(plain(wheels.roots, "-c", code, env=env)) == str(FOREIGN)
    assert output(launched(wheels.roots, "-c", code, env=env)) == str(LOCKED)


@pytest.mark.parametrize("leftover", ["build/temp", "out", "app/old"])
def test_leftover_in_a_source_tree_does_not_beat_the_runpath(wheels, tmp_path, leftover):
    app, sdk = wheels.add("app"), wheels.host("libengine.so.1")["LD_LIBRARY_PATH"]
    app.extension("app.core", needs=["libengine.so.1"], calls=["answer"], runpath=str(sdk))
    app.library(f"{leftover}/libengine.so.1", defines=["answer"])
    app.info.rename(tmp_path / "not installed")
    assert_both_print(FOREIGN, wheels, CALL)
    if leftover == "build/temp":
        (sdk / "libengine.so.1").unlink()
        assert "libengine.so.1: cannot open" in launched(wheels.roots, "-c", CALL).stderr


def test_own_copy_that_the_loader_finds_beats_one_that_a_merge_would_put_first(wheels):
    app, _ = wheels.split()
    app.library("app/libdep.so.1", defines=["answer"], mark=3)
    runpath = "$ORIGIN/../dep/lib:$ORIGIN"
    app.extension("app.core", needs=["libdep.so.1"], calls=["answer"], runpath=runpath)
    assert_both_print(3, wheels, CALL)


def test_helpers_folder_means_nothing_to_other_programs(wheels, tmp_path):
    app, dep = wheels.split()
    app.extension("app.core")
    main = {"source": "int answer(void);", "needs": [dep.root / "dep/lib/libdep.so.1"]}
    helper = app.program(
        "app/bin/helper", "return answer();", runpath="$ORIGIN/../../dep/lib", **main
    )
    other = wheels.add("other")
    other.library("other/bin/libdep.so.1", defines=["answer"], mark=FOREIGN)
    tool = other.program("other/bin/tool", "return answer();", runpath="$ORIGIN", **main)
    code = f"import app.core, subprocess as s; print(s.call(['{helper}']), s.call(['{tool}']))"
    assert output(plain(wheels.roots, "-c", code)) == f"127 {FOREIGN}"
    assert output(launched(wheels.roots, "-c", code)) == f"{LOCKED} {FOREIGN}"


@pytest.mark.parametrize("subfolder", ["glibc-hwcaps/x86-64-v2", "tls", "tls/x86_64"])
def test_hosts_copy_for_this_processor_does_not_win(wheels, tmp_path, subfolder):
    app = wheels.add("app")
    app.library("app/lib/libdep.so.1", defines=["answer"])
    app.extension("app.core", needs=["libdep.so.1"], calls=["answer"], runpath="$ORIGIN/lib")
    compile_elf(tmp_path / "host" / subfolder / "libdep.so.1", defines=["answer"], mark=FOREIGN)
    env = {"LD_LIBRARY_PATH": tmp_path / "host"}
    if output(plain(wheels.roots, "-c", CALL, env=env)) != str(FOREIGN):
        pytest.skip(f"this glibc does not search {subfolder}")
    assert output(launched(wheels.roots, "-c", CALL, env=env)) == str(LOCKED)
