"""The backend under real Pants."""

import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from harness import images, pants, small, tools, wheel
from harness.commands import output, run, torchld

LOCKED = "marks [1] [1]"
NO_BACKEND = (
    "--backend-packages=-['torchld_pants']",
    "--build-patterns=['BUILD']",
    "--pants-subprocessdir=.pids-without-backend",  # These runs have a daemon of their own.
)


@pytest.fixture(scope="module")
def repository(pristine_stack, module_folder):
    scratch = module_folder("pants")
    folder = shutil.copytree(Path(__file__).with_name("repository"), scratch / "repository")
    for template in folder.glob("*.in"):
        template.rename(template.with_suffix(""))
    # A wheel whose pin is dropped on this platform, as by a marker that the lock got wrong.
    lossy = wheel.Wheel(
        scratch / "lossy", "lossy", "1", ["nvidia-cufft-cu12==11.2.1.3; os_name == 'nt'"]
    )
    lossy.library("lossy/ops.so", needs=["libc10.so", "libcudart.so.12", "libcufft.so.11"])
    more = small.Wheels(scratch)
    more.zipper()
    # Only an import of this submodule shows the name of the library.
    opens = "import ctypes; ctypes.CDLL('1.os.dcba3210-enogbil'[::-1])"
    more.add("wrapper").text("wrapper/extra.py", opens)
    more.add("embedder", "torchvision").text("embedder/__init__.py", "import torchvision")
    more.convolver("nvidia-curand-cu12", "libcurand.so.10")
    more.add("nvidia-curand-cu12", code=False)  # An empty wheel, as teams lock to save room.
    for root in (*pristine_stack.roots, lossy.root, *more.roots):
        wheel.pack(root, scratch / "wheels")
    images.with_and_without_zlib(folder / "images")
    shutil.make_archive(folder / "bare", "tar", folder / "images/bare")
    tools.run(tools.venv("pip"), "-m", "pip", "download", "--dest", scratch / "wheels", "pytest<9")
    repository = pants.Repository(folder, scratch / "state", scratch / "wheels")
    output(repository.pants("--pantsd", "generate-lockfiles", text=True, capture_output=True))
    yield repository
    stop_daemons(folder)


def stop_daemons(folder):
    for pid in folder.glob(".pids*/*/pantsd/pid"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid.read_text()), signal.SIGTERM)


@pytest.fixture
def goal(repository, pristine_stack):
    """Runs Pants with another CUDA on LD_LIBRARY_PATH. Gives the exit status and the output."""

    def goal(*arguments, **options):
        env = {"LD_LIBRARY_PATH": str(pristine_stack.folder / "foreign"), **options.pop("env", {})}
        options = {"input": "", "text": True, "capture_output": True, **options}
        # Without the daemon, Pants takes 15 seconds to start.
        done = repository.pants("--pantsd", *arguments, env=env, **options)
        return done.returncode, done.stdout + done.stderr

    return goal


def test_plain_pex_binary_fails_without_the_backend(goal):
    status, log = goal(*NO_BACKEND, "run", ":plain", env={"LD_LIBRARY_PATH": ""})
    assert status and "cannot open shared object file" in log, log


@pytest.mark.parametrize("target", [":app", ":plain", "main.py:sources"])
def test_run(goal, target):
    status, log = goal("run", target)
    assert status == 0 and LOCKED in log, log


def test_package_then_run(goal, repository, pristine_stack, tmp_path):
    status, log = goal("package", ":app", ":restarted")
    assert status == 0, log
    dist = repository.folder / "dist"
    env = {"LD_LIBRARY_PATH": pristine_stack.folder / "foreign", "PEX_ROOT": tmp_path}
    assert (dist / "app.pex").is_dir()
    assert output(run(tools.python(), dist / "app.pex", env=env)) == f"{LOCKED} None"
    done = run(tools.python(), dist / "restarted.pex", env={**env, "TORCHLD_LOG": 1})
    assert output(done) == f"{LOCKED} yes"
    assert done.stderr.count("restarting with strategy env") == 1 and "preloaded" not in done.stderr


def test_test(goal):
    status, log = goal(*NO_BACKEND, "test", "main_test.py")
    assert status and "undefined symbol" in log, log
    status, log = goal("test", "main_test.py")
    assert status == 0, log


def test_repl(goal):
    status, log = goal(
        "repl", "main.py:sources", input="import main\nprint('marks', main.marks())\n"
    )
    assert status == 0 and "marks [1]" in log, log


def test_target_whose_only_route_to_torch_is_another_wheel(goal):
    status, log = goal(*NO_BACKEND, "run", ":indirect", env={"LD_LIBRARY_PATH": ""})
    assert status and "cannot open shared object file" in log, log
    status, log = goal("run", ":indirect", env={"LD_LIBRARY_PATH": ""})
    assert status == 0, log


def test_settings_reach_the_launcher(goal, wheels):
    env = {"LD_LIBRARY_PATH": str(wheels.host("libcurand.so.10")["LD_LIBRARY_PATH"])}
    status, log = goal("run", ":stripped", env=dict(env))
    assert status and "convolver 1.0 requires nvidia-curand-cu12" in log, log
    status, log = goal("run", ":stripped-on-purpose", env=dict(env))
    assert status == 0, log
    status, log = goal("test", "--output=all", ":check-stripped")
    assert status and log.count("error[missing-library]: libcurand.so.10") == 1, log
    assert log.count("OK if the host has libcurand.so.10: 0 errors") == 1, log
    status, log = goal("run", ":misspelt")
    assert status and 'misspelt/torchld.toml: unknown key "host-librarys"' in log, log


def test_check_of_two_binaries_with_different_settings(goal):
    status, log = goal("test", "--output=all", ":check-two-settings")
    assert status and log.count("error[missing-library]: libcurand.so.10") == 1, log
    assert log.count("OK if the host has libcurand.so.10: 0 errors") == 1, log


def test_check(goal):
    status, log = goal("test", "--output=all", ":check", ":check-waived")
    assert status == 0 and log.count(": 0 errors, 0 warnings") == 3, log
    # Each of the three has torch and torchvision, and torchld and packaging, which use ctypes.
    assert log.count("Imported 4 wheels.") == 3, log


def test_check_imports_unless_it_is_told_not_to(goal):
    status, log = goal("run", ":wrapping")
    assert status and "libgone-0123abcd.so.1" in log, log
    status, log = goal("test", ":check-wrapping")
    assert status and "`import wrapper.extra` needs libgone-0123abcd.so.1" in log, log
    status, log = goal("test", "--output=all", ":check-read")
    assert status == 0 and "Nothing was imported, because the check was told only" in log, log


def test_module_that_no_requirement_has(goal):
    status, log = goal("test", ":check-serving")
    assert status and "serving.py imports uvicorn" in log and "requirement's `modules`" in log, log


def test_lock_that_pants_has_made(repository):
    (lock,) = repository.folder.rglob("*.lock")
    done = torchld("check", lock, "--python=3.11")
    assert done.returncode == 1 and done.stdout.count("error[") == 2, done.stdout + done.stderr
    assert "libcufft.so.11" in done.stdout and "libcurand.so.10" in done.stdout


def test_released_fields_and_option(goal):
    status, log = goal("test", "--output=all", ":check-released")
    assert status == 0 and "manylinux_2_36_x86_64" in log, log
    for projects, has_launcher in (("['torch*']", False), ("['embed*']", True)):
        _, log = goal(f"--torchld-projects={projects}", "dependencies", ":embedder")
        assert ("//:torchld" in log) == has_launcher, log


def test_dropped_wheel_turns_the_check_red(goal):
    status, log = goal("test", ":check-dropped")
    assert status and "libcufft.so.11" in log and "Add `nvidia-cufft-cu12`" in log, log
    assert "pants generate-lockfiles" in log


def test_check_against_an_image_gpus_and_a_driver(goal):
    status, log = goal("test", "--output=all", ":check-image")
    assert status == 0 and "for the image whole, A100 (sm_80), driver 535" in log, log
    status, log = goal("test", ":check-fleet")
    assert status and "apt-get install zlib1g" in log and "no-gpu-code" in log, log


def test_check_of_something_else_than_a_binary_is_not_green(goal):
    status, log = goal("test", ":check-sources")
    assert status and "`binaries` must name torch_pex_binary" in log, log


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        ('torch_pex_binary(name="x", strategy="magic")', ["'strategy'", "'magic'", "'preload'"]),
        ('torch_check_test(name="x", binaries=[])', ["'binaries'", 'binaries=[":train"]']),
        (
            'torch_check_test(name="x", binaries=[":y"], platform="mac")',
            ["'platform'", "manylinux"],
        ),
    ],
)
def test_wrong_field_value(goal, repository, declaration, words):
    bad = Path(tempfile.mkdtemp(prefix="bad", dir=repository.folder))
    try:
        (bad / "BUILD").write_text(declaration)
        status, log = goal("list", f"{bad.name}:x")
    finally:
        shutil.rmtree(bad)
    assert status and all(word in log for word in [f"{bad.name}:x", *words]), log


def test_defaults_of_pex_binary_are_inherited(goal, repository):
    folder = Path(tempfile.mkdtemp(prefix="defaults", dir=repository.folder))
    try:
        (folder / "BUILD").write_text(
            '__defaults__({pex_binary: dict(tags=["theirs"], description="theirs"),'
            ' torch_pex_binary: dict(description="ours")})\n'
            'torch_pex_binary(name="x", entry_point="site")'
        )
        status, log = goal("peek", f"{folder.name}:x")
    finally:
        shutil.rmtree(folder)
    assert status == 0 and '"description": "ours"' in log and '"theirs"' in log, log


@pytest.fixture(scope="module")
def own_repository(module_folder):
    """A repository with this project's own `pants.toml`, and no requirements."""
    folder = module_folder("own")
    shutil.copy(tools.REPOSITORY / "pants.toml", folder)
    (folder / "BUILD").write_text('torch_pex_binary(name="app", entry_point="site")')
    yield pants.Repository(folder, folder / ".state")
    stop_daemons(folder)


def test_binary_without_the_torchld_requirement_says_what_to_add(own_repository):
    done = own_repository.pants("--pantsd", "dependencies", ":app", text=True, capture_output=True)
    assert done.returncode, done.stdout
    assert "//:app needs torchld. Add `torchld @ git+URL`" in done.stderr, done.stderr


def test_help_from_this_repositorys_own_pants_toml(own_repository):
    things = ("torch_pex_binary", "torch_check_test", "torchld")
    text = output(own_repository.pants("--pantsd", "help", *things, text=True, capture_output=True))
    assert all(
        word in text for word in ("strategy", "entry_point", "binaries", "--torchld-projects")
    )
