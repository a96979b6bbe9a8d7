"""The rules under real, sandboxed Bazel."""

import os
import re
import shutil
import subprocess

import pytest

import torchld
from harness import tools
from harness.bazel import AUDIT
from harness.commands import check, faults, output, plain, run

BINARIES = ("plain", "preload", "env", "module", "vendored", "dropped", "stripped", "by_name")
LOCKED = "[1]"


@pytest.fixture(scope="module")
def built(workspace):
    status, log = workspace.logged("build", *(f"//:{name}" for name in BINARIES))
    assert status == 0, log
    return (workspace.folder / "bazel-bin").resolve()


@pytest.fixture(params=["preload", "env"])
def binary(built, request):
    return built / request.param


def test_plain_binary_fails_where_torch_binary_works(workspace):
    status, log = workspace.logged("run", "//:plain", "--", "marks")
    assert status and "cannot open shared object file" in log
    status, log = workspace.logged("run", "//:preload", "--", "marks")
    assert status == 0 and LOCKED in log


def test_torch_test_passes_in_the_sandbox(workspace):
    status, log = workspace.test("//:main")
    assert status == 0 and LOCKED in log and "sandbox" in log


def test_run_directly_from_another_folder_beside_a_host_cuda(binary, stack, tmp_path):
    env = {"LD_LIBRARY_PATH": stack.folder / "foreign"}
    assert output(run(binary, "marks", env=env)) == LOCKED
    assert output(run(os.path.relpath(binary, tmp_path), "marks", cwd=tmp_path)) == LOCKED


def test_wheel_data_is_found_by_name(built):
    assert output(run(built / "by_name", env={"TORCHLD_DISABLE": 1})) == "-1 -1"
    assert output(run(built / "by_name")) == "1 1"
    assert "Reinstall" not in str(check(built / "by_name")["findings"])


def test_main_module_and_checked_in_wheels(built):
    assert output(run(built / "module", "marks")) == LOCKED
    assert output(run(built / "vendored", "marks")) == LOCKED


@pytest.mark.parametrize("ending", ["exit", "raise", "interrupt", "signal"])
@pytest.mark.parametrize("script_folder_first", [False, True])
def test_program_cannot_tell(built, binary, ending, script_folder_first, tmp_path):
    def portrait(program):
        if script_folder_first:  # As before Python 3.11.
            text = program.read_text().replace("new_env['PYTHONSAFEPATH'] = '1'", "")
            (tmp_path / program.name).write_text(text)
            (tmp_path / program.name).chmod(0o755)
            (tmp_path / f"{program.name}.runfiles").symlink_to(f"{program}.runfiles")
            program = tmp_path / program.name
        done = run(program, "portrait", ending, "a b", "", input="typed")
        streams = (done.stdout, done.stderr)
        own = rf"{program.name}(\.runfiles|_stage2)"
        return done.returncode, *(re.sub(own, "", text) for text in streams)

    expected = portrait(built / "plain")
    assert "typed" in expected[1]
    assert portrait(binary) == expected


def test_attributes_are_passed_on_and_may_be_selects(workspace):
    status, log = workspace.logged("run", "//:selected")
    assert status == 7 and "True yes" in log, log
    _, log = workspace.logged("query", "--output=build", "//:selected.check")
    assert '"manual"' in log and "//visibility:public" in log and "requires-gpu" not in log
    assert workspace.test("//:selected.check")[0] == 0


def test_check_can_be_left_out(workspace):
    assert "no such target" in workspace.logged("query", "//:module.check")[1]


def test_missing_main_is_explained(workspace):
    status, log = workspace.logged("build", "//:no_main")
    assert status and "no file is in srcs named 'no_main.py'" in log


def test_binary_gains_only_the_runtime(built):
    assert output(run(built / "preload", "modules")) == f"('{torchld.__version__}', [])"


@pytest.mark.parametrize("name", ["preload", "env", "main", "vendored"])
def test_check_passes(workspace, name):
    status, log = workspace.test(f"//:{name}.check")
    assert status == 0 and "OK: 0 errors, 0 warnings" in log and "11 distributions" in log


def test_check_names_the_library_of_a_dropped_wheel(workspace, built):
    status, log = workspace.test("//:dropped.check")
    assert status and "libcudnn.so.9" in log and "nvidia-cudnn-cu12==9.1.0.70" in log
    assert "add it to `deps`" in log
    assert "bazel test //:dropped.check" in run(built / "dropped", "marks").stderr


def test_hosts_cudnn_is_used_only_if_the_settings_name_it(workspace, built, stack):
    env = {"LD_LIBRARY_PATH": stack.folder / "foreign"}
    assert "Add nvidia-cudnn-cu12 to the lock" in run(built / "dropped", "marks", env=env).stderr
    assert output(run(built / "stripped", "marks", env=env)) == "[1, 2]"
    assert workspace.test("//:stripped.check")[0] == 0
    status, log = workspace.test("//:stripped_by_the_check_alone")
    assert status and "error[missing-library]: libcudnn.so.9" in log, log


def test_check_reads_the_wheels_python(workspace):
    status, log = workspace.logged("run", "//:lost_library")
    assert status and "libgone-0123abcd.so.1" in log, log
    status, log = workspace.test("//:lost_library.check")
    assert status and "error[missing-library]: libgone-0123abcd.so.1" in log, log


def test_one_targets_wheels_do_not_cover_for_anothers(workspace):
    status, log = workspace.test("//:both")
    assert status and log.count("OK: 0 errors") == 1 and log.count("FAILED: 1 error") == 1


def test_check_covers_first_party_libraries(workspace):
    status, log = workspace.test("//:stale_operator.check")
    assert status and "ops/stale.so" in log and "Rebuild it against torch 2.5.1" in log


def test_settings_reach_the_check(workspace):
    assert workspace.test("//:waived")[0] == 0


def test_check_against_an_image_is_sandboxed_and_cached(workspace):
    status, log = workspace.test("//:zipper.check")
    assert status == 0 and "for the image image" in log and "sandbox" in log, log
    assert "(cached) PASSED" in workspace.logged("test", "//:zipper.check")[1]
    status, log = workspace.test("//:in_bare_image")
    assert status and "apt-get install zlib1g" in log, log


def test_gpus_driver_and_the_repositorys_image(workspace):
    status, log = workspace.test("//:on_fleet")
    assert status and "driver-too-old" in log and "H100 (sm_90)" in log and "zlib1g" not in log, log
    flag = "--@rules_pytorch//rules:image=//:bare_image"
    assert "zlib1g" in workspace.logged("test", "--test_output=all", flag, "//:on_fleet")[1]
    status, log = workspace.logged("build", *AUDIT, flag, "//:zipper")
    assert status and "zlib1g" in log, log


def test_command_checks_a_runfiles_tree(built):
    assert check(built / "preload.runfiles")["distributions"] == 11
    assert not faults(built / "preload")
    assert [fault["library"] for fault in faults(built / "dropped")] == ["libcudnn.so.9"]


def test_children_get_the_locked_libraries(binary):
    assert output(run(binary, "children")) == f"({LOCKED}, '{LOCKED}')"


def test_copied_read_only_tree_with_no_environment(binary, tmp_path):
    folder = tmp_path / "dépôt à part"
    shutil.copytree(f"{binary}.runfiles", folder / "app.runfiles")
    (folder / "app.runfiles/MANIFEST").unlink()
    shutil.copy(binary, folder / "app")
    # Root writes regardless of modes, so it takes a read-only mount to stop it.
    script = (
        'mount --bind -o ro "$0" "$0" && ! touch "$0/x" 2>&- && exec env -i "$1" "$0/app" marks'
    )
    done = run("unshare", "--map-root-user", "--mount", "sh", "-c", script, folder, tools.python())
    assert output(done) == LOCKED


def test_many_processes_start_at_once(binary):
    starts = [subprocess.Popen([binary, "marks"], stdout=subprocess.PIPE) for _ in range(32)]
    assert {process.communicate()[0].decode().strip() for process in starts} == {LOCKED}


def test_python_zip(workspace, tmp_path):
    status, log = workspace.logged("build", "--build_python_zip", "//:preload", "//:env")
    assert status == 0, log
    for name in ("preload", "env"):
        archive = shutil.copy(workspace.folder / f"bazel-bin/{name}.zip", tmp_path)
        assert output(run(tools.python(), archive, "children")) == f"({LOCKED}, '{LOCKED}')"


def test_main_that_is_started_through_the_manifest_keeps_the_tree(built):
    tree = built / "module.runfiles"
    roots = [tree / "_main", *tree.glob("*/site-packages")]
    env = {"RUNFILES_MANIFEST_FILE": built / "module.runfiles_manifest"}
    assert output(plain(roots, built / "module.torchld.py", "marks", env=env)) == LOCKED


def test_runfiles_that_are_only_a_manifest(workspace, built, tmp_path):
    """What Bazel leaves on Windows by default. The bootstrap's part is done here by hand."""
    assert workspace.logged("build", "//:preload.check", "//:dropped.check")[0] == 0

    manifest = shutil.copy(built / "preload.runfiles_manifest", tmp_path)
    imports = (built / "preload.runfiles").glob("*/site-packages")
    imports = [tmp_path / each.relative_to(built) for each in imports]
    env = {"RUNFILES_MANIFEST_FILE": manifest}
    done = plain(imports, built / "preload.torchld.py", "children", env=env)
    assert output(done) == f"({LOCKED}, '{LOCKED}')"
    assert check(manifest)["distributions"] == 11

    def start(name):
        (tmp_path / f"{name}.runfiles").mkdir()
        shutil.copy(built / f"{name}.runfiles_manifest", tmp_path / f"{name}.runfiles/MANIFEST")
        return run(shutil.copy(built / name, tmp_path))

    assert "11 distributions" in output(start("preload.check"))
    assert "nvidia-cudnn-cu12==9.1.0.70" in start("dropped.check").stdout
