"""Plain PEX, old and new: the launcher in every mode, and the check of every layout."""

import os
import shutil
from pathlib import Path

import pytest

from harness import pants, tools, wheel
from harness.commands import TORCHLD, check, only_fault, output, refusal, run, torchld
from harness.marks import repeat
from harness.small import Wheels
from torchld.sources import pex as torchld_pex

# The tests of the Pants backend already build, run and check with the old release of pex.
# So this file's cases for that release run only with `--all`.
OLD, NEWEST, MODES = pants.PEX_VERSION, pants.NEWEST_PEX, pants.PEX_MODES


@pytest.fixture(scope="module")
def scratch(pristine_stack, module_folder):
    folder = module_folder("pex")
    for root in pristine_stack.roots:
        wheel.pack(root, folder / "wheels")
    pants.torchld_wheels(folder / "wheels")
    (folder / "src").mkdir()
    shutil.copy(Path(__file__).with_name("repository") / "main.py", folder / "src")
    return folder


@pytest.fixture
def build(scratch, tmp_path):
    def build(version, *arguments, name="app.pex", has_sources=True):
        common = ["-f", scratch / "wheels"]
        common += ["-D", scratch / "src"] if has_sources else []
        common += [] if "-c" in arguments or "--exe" in arguments else ["-m", "main"]
        pants.build_pex(version, *common, "-o", tmp_path / name, *arguments)
        return tmp_path / name

    return build


@pytest.mark.parametrize(
    ("version", "mode"),
    [
        *((NEWEST, mode) for mode in MODES),
        *(repeat(OLD, mode) for mode in MODES),
    ],
)
def test_launcher_in_every_mode(build, pristine_stack, tmp_path, version, mode):
    def start(pex, **env):
        return run(tools.python(), pex, env={"PEX_ROOT": tmp_path / "root", **env})

    foreign = {"LD_LIBRARY_PATH": pristine_stack.folder / "foreign"}
    pex = build(version, *MODES[mode], "torchvision", "torchld")
    assert "undefined symbol" in start(pex, **foreign, TORCHLD_DISABLE=1).stderr
    assert output(start(pex)) == output(start(pex, **foreign)) == "marks [1] [1] None"
    assert ": preloaded" not in start(pex, TORCHLD_LOG=1).stderr  # The search path has them all.
    env = "--inject-env=TORCHLD_STRATEGY=env"
    pex = build(version, *MODES[mode], env, "torchvision", "torchld", name="env.pex")
    done = start(pex, **foreign, TORCHLD_LOG=1)
    assert output(done) == "marks [1] [1] None"
    assert done.stderr.count("restarting with strategy env") == 1 and "preloaded" not in done.stderr


@pytest.mark.parametrize(
    ("version", "mode"),
    [
        (NEWEST, "packed"),
        repeat(OLD, "packed"),
        (NEWEST, "venv-copies"),
        repeat(OLD, "venv-copies"),
    ],
)
def test_wheel_data_is_found_by_name(build, tmp_path, version, mode):
    files = [wheel.pack(root, tmp_path / "dist") for root in Wheels(tmp_path).asker_and_data()]
    pex = build(version, *MODES[mode], *files, "torchld", "-m", "asker.main")
    env = {"PEX_ROOT": tmp_path / "root"}
    assert output(run(tools.python(), pex, env={**env, "TORCHLD_DISABLE": 1})) == "-1 -1"
    assert output(run(tools.python(), pex, env=env)) == "1 1"


def test_program_that_imports_a_pex_is_not_started_again(build, tmp_path):
    pex = build(NEWEST, "--layout=packed", "torch", "torchld")
    code = "print('once', flush=True); import __pex__, torch; print(set(torch.marks().values()))"
    env = {"PEX_ROOT": tmp_path / "root", "PYTHONPATH": pex}
    assert output(run(tools.python(), "-c", code, env=env)) == "once\n{1}"


@pytest.mark.parametrize(
    ("how", "layout"),
    [
        *((NEWEST, layout) for layout in ("zipapp", "packed", "loose")),
        *(repeat(OLD, layout) for layout in ("zipapp", "packed", "loose")),
        (f"{NEWEST} --no-pre-install-wheels", "zipapp"),
        (f"{NEWEST} --no-pre-install-wheels", "packed"),
        repeat(f"{NEWEST} --no-pre-install-wheels", "loose"),
    ],
)
def test_check_reads_every_layout(build, scratch, layout, how):
    how = how.split()
    wheels = list((scratch / "wheels").glob("*-none-linux_x86_64.whl"))
    wheels += (scratch / "wheels").glob("torchld-*.whl")
    wheels += (scratch / "wheels").glob("packaging-*.whl")
    whole = build(*how, f"--layout={layout}", "--intransitive", *wheels)
    report = check(whole, "--strict")
    assert (report["ok"], report["distributions"]) == (True, 13)
    kept = [path for path in wheels if "cudnn" not in path.name]
    broken = build(*how, f"--layout={layout}", "--intransitive", *kept, name="broken")
    assert "Add `nvidia-cudnn-cu12==9.1.0.70`" in only_fault(broken)["fix"]


@pytest.mark.parametrize("layout", ["zipapp", "packed"])
def test_check_covers_first_party_libraries(build, tmp_path, layout):
    wheel.compile_elf(tmp_path / "own/ops/op.so", needs=["libc10.so"], calls=["_ZN3c104goneEv"])
    pex = build(NEWEST, f"--layout={layout}", "-D", tmp_path / "own", "torch", "torchld")
    assert only_fault(pex)["needed_by"] == "ops/op.so"


@pytest.mark.parametrize("layout", ["zipapp", "packed", repeat("loose")])
def test_check_finds_what_pex_keeps_apart(build, tmp_path, layout):
    app = wheel.Wheel(tmp_path / "app", "app", "1.0")
    app.text("app-1.0.data/purelib/app/__init__.py", "from . import core")
    module = app.extension("app.core", needs=["libdep.so.1", "libgone-0123abcd.so.1"])
    module.rename(app.root / "app-1.0.data/purelib/app" / module.name)
    app.library("app-1.0.data/data/lib/libdep.so.1")
    pex = build(
        NEWEST, f"--layout={layout}", wheel.pack(app.root, tmp_path), "torchld", "-m", "app.core"
    )
    assert "libgone" in run(tools.python(), pex, env={"PEX_ROOT": tmp_path / "root"}).stderr
    fault = only_fault(pex)
    assert only_fault(next(tmp_path.glob("*.whl")))["message"] == fault["message"]
    assert (fault["library"], fault["severity"]) == ("libgone-0123abcd.so.1", "error")


def test_check_takes_the_strategy_that_the_pex_has(build, wheels, tmp_path):
    app, dep = wheels.split(soname="libother.so.1")
    dep.text("dep/api.py")  # With code of its own, its folder is not on the search path.
    app.text("app/__init__.py", "from . import core")
    files = ["torchld", *(wheel.pack(root, tmp_path / "dist") for root in wheels.roots)]
    assert check(build(NEWEST, *files, "--inject-env=TORCHLD_STRATEGY=env", name="env.pex"))["ok"]
    (tmp_path / "torchld.toml").write_text('strategy = "env"')
    assert only_fault(pex := build(NEWEST, *files), cwd=tmp_path)["code"] == "cannot-preload"
    assert check(pex, "--strategy=env")["ok"]


@pytest.fixture
def server(wheels, tmp_path):
    """A wheel with a submodule that only an import shows to fail, and two scripts that use it."""
    package = wheels.add("server")
    package.text("server/extra.py", "import ctypes; ctypes.CDLL('1.os.dcba3210-enogbil'[::-1])")
    package.text(
        "server-1.0.dist-info/entry_points.txt", "[console_scripts]\nserve=server.extra:go"
    )
    package.text("server-1.0.data/scripts/old-serve", "#!python\nimport server.extra").chmod(0o755)
    return wheel.pack(package.root, tmp_path)


@pytest.mark.parametrize(
    "how",
    [
        [NEWEST, "--layout=packed", "-c", "serve"],
        repeat([OLD, "--layout=packed", "-c", "serve"]),
        repeat([OLD, "--layout=zipapp", "-c", "old-serve"]),
        [NEWEST, "--layout=loose", "-c", "old-serve"],
        [NEWEST, "--no-pre-install-wheels", "-c", "old-serve"],
        [NEWEST, "--layout=packed", "-m", "serving:go"],
    ],
    ids=" ".join,
)
def test_check_imports_what_the_entry_point_imports(build, server, tmp_path, how):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/serving.py").write_text("from server import extra")
    pex = build(*how, "-D", tmp_path / "own", server)
    library = "libgone-0123abcd.so.1"
    assert library in run(tools.python(), pex, env={"PEX_ROOT": tmp_path / "root"}).stderr
    assert only_fault(pex)["library"] == library
    assert check(pex, "--no-live")["ok"]


def test_missing_module_is_no_error_in_a_part_of_a_program(build, server, tmp_path):
    (script := tmp_path / "script.py").write_text("import uvicorn")
    whole = build(NEWEST, server, "--exe", script)
    assert only_fault(whole, "--no-live")["code"] == "missing-module"
    assert check(build(NEWEST, server, "--exe", script, "--inherit-path=fallback", name="a"))["ok"]
    assert check(build(NEWEST, server, "-m", "elsewhere", name="b", has_sources=False))["ok"]


@pytest.mark.parametrize("layout", ["zipapp", "packed"])
@pytest.mark.parametrize("name", ["_torchld_settings.txt", "_torchld_settings/0123.txt"])
def test_check_reads_the_settings_that_each_release_has_put_in_a_pex(build, tmp_path, name, layout):
    (file := tmp_path / "own" / name).parent.mkdir(parents=True)
    file.write_text("strategy\tenv\nhost_libraries\tlibsite.so.1\n")
    pex = build(NEWEST, f"--layout={layout}", "-D", tmp_path / "own", "torchld")
    found = torchld_pex.read_settings(pex)
    assert (found.strategy, found.host_libraries) == ("env", ("libsite.so.1",))


def test_damaged_pex(build, tmp_path):
    packed = build(NEWEST, "--layout=packed", "torch", name="packed.pex")
    next(packed.glob(".deps/torch-*")).unlink()
    assert "does not hold it" in refusal(torchld("check", packed))
    (packed / "PEX-INFO").write_text("{")
    assert f"{packed}: its PEX-INFO is missing or damaged" in refusal(torchld("check", packed))
    (cut := tmp_path / "cut.pex").write_text("#!/usr/bin/env python\n")
    assert f"{cut}: not a readable PEX" in refusal(torchld("check", cut))


@pytest.mark.parametrize("mode", ["venv-symlinks", repeat("zipapp")])
def test_host_libraries_reach_the_launcher(build, wheels, tmp_path, mode):
    convolver = wheels.convolver("nvidia-cudnn-cu12", "libcudnn.so.9")
    files = [wheel.pack(convolver.root, tmp_path), "torchld", "packaging"]
    arguments = (
        NEWEST,
        *MODES[mode],
        "--intransitive",
        "--ignore-errors",
        *files,
        "-m",
        "convolver",
    )
    env = {"PEX_ROOT": tmp_path / "root", **wheels.host("libcudnn.so.9")}
    (tmp_path / "torchld.toml").write_text('host-libraries = ["libcudnn*"]')
    pex = build(*arguments)
    assert "Add nvidia-cudnn-cu12 to the lock" in run(tools.python(), pex, env=env).stderr
    assert not check(pex, cwd=tmp_path)["ok"]  # The PEX does not have that file.
    pex = build(*arguments, "--inject-env=TORCHLD_HOST_LIBRARIES=libcudnn*", name="named.pex")
    output(run(tools.python(), pex, env=env))
    assert check(pex)["ok"]


@pytest.mark.parametrize("version", [NEWEST, repeat(OLD)])
def test_script_that_a_pex_runs_is_served_and_runs_once(build, wheels, tmp_path, version):
    files = [wheel.pack(root, tmp_path / "dist") for root in wheels.asker_and_data()]
    (script := tmp_path / "script.py").write_text(
        "print('once', flush=True); import sys; sys.path += ['/more']\n"
        "import asker.main; print(asker.main.ask())"
    )
    env = {"PEX_ROOT": tmp_path / "root", "PEX_INTERPRETER": 1}
    assert (
        output(run(tools.python(), build(version, *files, "torchld"), script, env=env)) == "once\n1"
    )


def test_documented_recipe_for_a_lock(scratch, tmp_path):
    page = (tools.REPOSITORY / "docs/pants.md").read_text()
    (recipe,) = (block for block in page.split("```") if "pex --lock" in block)
    recipe = recipe.removeprefix("sh").replace("path/to/rules_pytorch", str(tools.REPOSITORY))
    recipe = recipe.replace("-f wheels", f"--no-index -f wheels -f {scratch / 'wheels'}")
    (tmp_path / "src").mkdir()
    shutil.copy(scratch / "src/main.py", tmp_path / "src/train.py")
    pex = tools.venv(f"pex-{NEWEST}", f"pex=={NEWEST}").parent
    path = f"{pex}:{TORCHLD.parent}:{os.environ['PATH']}"
    env = {"PATH": path, "PEX_ROOT": tmp_path / "root"}
    assert ": 0 errors, 0 warn" in output(run("sh", "-ec", recipe, cwd=tmp_path, env=env))
    assert output(run(tools.python(), tmp_path / "train.pex", env=env)) == "marks [1] [1] None"


def test_pants_check_passes_over_the_scie_of_a_binary(build, tmp_path):
    pex = build(NEWEST, "torchvision", "torchld")
    (tmp_path / "app").write_bytes(Path("/bin/true").read_bytes() + pex.read_bytes())
    done = run(tools.development_python(), "-m", "torchld.front_ends.pants", cwd=tmp_path)
    assert output(done).count("Checked") == 1
    (tmp_path / "damaged.pex").write_bytes(bytes(100))
    done = run(tools.development_python(), "-m", "torchld.front_ends.pants", cwd=tmp_path)
    assert done.returncode == 2 and "damaged.pex" in done.stderr
