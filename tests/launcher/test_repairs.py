"""Each kind of fault that the launcher repairs, first shown under plain Python."""

import ast

import pytest

from harness.commands import launched, output, plain, run, torchld
from harness.mini import CUDNN_PARTS
from harness.tools import REPOSITORY, bare_python
from harness.wheel import FOREIGN, LOCKED

MARKS = "import torch; print(torch.marks())"
HOST_CUDNN = ["libcudnn.so.9", *(f"libcudnn_{part}.so.9" for part in CUDNN_PARTS)]


def marks(done):
    return ast.literal_eval(output(done))


def assert_all_locked(done):
    assert set(marks(done).values()) == {LOCKED}


def test_split_wheels(stack, strategy):
    assert "cannot open shared object file" in plain(stack.roots, "-c", MARKS).stderr
    assert_all_locked(launched(stack.roots, "-c", MARKS, strategy=strategy))


def test_host_has_part_of_cuda(stack, strategy):
    env = {"LD_LIBRARY_PATH": stack.host("libcudart.so.12", "libcupti.so.12")}
    assert "libcusparse.so.12: cannot open" in plain(stack.roots, "-c", MARKS, env=env).stderr
    assert_all_locked(launched(stack.roots, "-c", MARKS, strategy=strategy, env=env))


@pytest.mark.parametrize(
    ("project", "library"),
    [
        ("nvidia-nvjitlink-cu12", "libnvJitLink.so.12"),  # Needed only by another CUDA wheel.
        ("nvidia-cusparselt-cu12", "libcusparseLt.so.0"),  # Not below nvidia/.
    ],
)
def test_one_wheel_apart(stack, strategy, project, library):
    apart = stack[project].rename(stack.folder / project)
    roots = [stack.flat(), apart]
    assert f"{library}: cannot open" in plain(roots, "-c", MARKS).stderr
    assert_all_locked(launched(roots, "-c", MARKS, strategy=strategy))


def test_silently_binding_to_the_hosts_runtime(stack, strategy):
    apart = stack["nvidia-cuda-runtime-cu12"].rename(stack.folder / "runtime")
    roots, env = [stack.flat(), apart], {"LD_LIBRARY_PATH": stack.host("libcudart.so.12")}
    assert marks(plain(roots, "-c", MARKS, env=env))["call_cudaMalloc"] == FOREIGN
    assert_all_locked(launched(roots, "-c", MARKS, strategy=strategy, env=env))


def test_older_host_library_beats_a_runpath(stack, strategy):
    roots, env = [stack.flat()], {"LD_LIBRARY_PATH": stack.host("libnvJitLink.so.12")}
    assert "undefined symbol: nvJitLinkComplete_12_4" in plain(roots, "-c", MARKS, env=env).stderr
    assert_all_locked(launched(roots, "-c", MARKS, strategy=strategy, env=env))


def test_host_cudnn_beats_parts_opened_by_name(stack, strategy):
    roots, env = [stack.flat()], {"LD_LIBRARY_PATH": stack.host(*HOST_CUDNN)}
    assert marks(plain(roots, "-c", MARKS, env=env))["open_cudnnOps"] == FOREIGN
    assert_all_locked(launched(roots, "-c", MARKS, strategy=strategy, env=env))


def test_library_needed_only_by_a_late_one(stack, strategy):
    apart = stack["nvidia-cusolver-cu12"].rename(stack.folder / "cusolver")
    roots = [stack.flat(), apart]
    assert marks(plain(roots, "-c", MARKS))["open_call_cusolverCreate"] == -1
    assert_all_locked(launched(roots, "-c", MARKS, strategy=strategy))


@pytest.mark.parametrize("link", ["files", "folders"])
def test_trees_of_symlinks(stack, strategy, tmp_path, link):
    """Bazel links each file, and a PEX venv each package."""
    roots = [tmp_path / "linked" / root.name for root in stack.roots]
    for source, root in zip(stack.roots, roots):
        files = [path for path in source.rglob("*") if path.is_file()]
        for path in files if link == "files" else source.iterdir():
            (root / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            (root / path.relative_to(source)).symlink_to(path)
    assert plain(roots, "-c", MARKS).returncode
    assert_all_locked(launched(roots, "-c", MARKS, strategy=strategy))


def test_wheels_that_no_list_knows(stack, strategy):
    engine = stack.wheel("acme-engine")
    engine.library("acme/x/y/libengine.so.3", defines=["start"])
    plugin = stack.wheel("acme")
    plugin.text("tool/__init__.py")
    rpath = "$ORIGIN/../../acme/x/y"
    plugin.library("tool/late/liblate.so", needs=["libengine.so.3"], calls=["start"], rpath=rpath)
    native = plugin.extension(
        "tool.native", opens=[("liblate.so", "call_start")], rpath="$ORIGIN/late"
    )
    code = f"import ctypes, tool.native; print(ctypes.CDLL('{native}').open_call_start())"
    assert output(plain(stack.roots, "-c", code)) == "-1"
    assert output(launched(stack.roots, "-c", code, strategy=strategy)) == str(LOCKED)


def test_user_names_what_is_opened_by_name(stack, strategy, tmp_path):
    stack.package("codec").library("codec/lib/libcodec.so.1", defines=["decode"])
    player = stack.wheel("player").library(
        "player/libplayer.so", opens=[("libcodec.so.1", "decode")]
    )
    code = f"import ctypes; print(ctypes.CDLL('{player}').open_decode())"
    assert output(launched(stack.roots, "-c", code, strategy=strategy, cwd=tmp_path)) == "-1"
    (tmp_path / "torchld.toml").write_text('[opens]\n"libplayer.so" = ["libcodec.so.1"]')
    assert output(launched(stack.roots, "-c", code, strategy=strategy, cwd=tmp_path)) == str(LOCKED)


def test_library_without_soname_in_a_package_with_code_needs_strategy_env(stack):
    stack.wheel("bare").library("bare/lib/libbare.so", soname=False)
    stack.wheel("user").extension("user", needs=["libbare.so"], rpath="$ORIGIN/bare/lib")
    output(launched(stack.roots, "-c", "import user"))
    (stack["bare"] / "bare/api.py").touch()  # Now it is no longer on the search path.
    assert "could not be preloaded" in launched(stack.roots, "-c", "import user").stderr
    output(launched(stack.roots, "-c", "import user", strategy="env"))


def test_env_strategy_needs_no_preload(stack):
    done = launched(stack.roots, "-c", MARKS, strategy="env", env={"TORCHLD_LOG": 1})
    assert_all_locked(done)
    assert "active" in done.stderr and "preloaded" not in done.stderr


def test_nothing_is_preloaded_that_glibc_would_find(stack):
    for roots in (stack.roots, [stack.flat()]):
        assert ": preloaded" not in launched(roots, "-c", MARKS, env={"TORCHLD_LOG": 1}).stderr
    code = "import torchld; torchld.activate(); import torch"
    done = plain([stack.flat(), REPOSITORY / "py"], "-c", code, env={"TORCHLD_LOG": 1})
    preloaded = [line for line in done.stderr.splitlines() if "preloaded" in line]
    assert len(preloaded) == 1 and "libnvrtc.so.12" in preloaded[0]


def test_env_command_is_enough_for_plain_python(stack, tmp_path):
    odd = stack.folder.rename(tmp_path / "it's $(odd) `here`")
    roots = sorted((odd / "wheels").iterdir())
    exports = output(torchld("env", *roots))
    env = {"PYTHONPATH": ":".join(map(str, roots))}
    script = f'{exports}\nexec "$0" -c "{MARKS}"'
    assert_all_locked(run("sh", "-c", script, bare_python(), env=env))
    shown = f'{exports}\necho "$LD_LIBRARY_PATH"'
    assert "" not in output(run("sh", "-c", shown)).split(":")
    assert output(run("sh", "-c", shown, env={"LD_LIBRARY_PATH": "/mine"})).endswith("/lib:/mine")


def test_isolated_interpreter_falls_back_to_strategy_env(stack, tmp_path):
    output(run(bare_python(), "-m", "venv", "--without-pip", tmp_path / "venv"))
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    (site / "wheels.pth").write_text("\n".join(map(str, stack.roots)))
    python = tmp_path / "venv/bin/python"
    assert run(python, "-I", "-c", MARKS).returncode
    assert_all_locked(torchld("run", "--", python, "-X", "utf8", "-BI", "-c", MARKS))
