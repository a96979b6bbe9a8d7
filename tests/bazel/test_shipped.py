"""The tar and the zip of a built program. The oracle is to run it, away from Bazel."""

import shutil
import zipfile

from harness import tools
from harness.commands import errors, output, refusal, run, torchld


def built(workspace, *flags):
    workspace.must("build", *flags, "//:preload")
    return workspace.folder / "bazel-bin"


def test_tar_of_a_program_and_its_runfiles(workspace, tmp_path):
    tar = ["tar", "--dereference", "-cf"]
    tools.run(*tar, tmp_path / "whole.tar", "-C", built(workspace), "preload", "preload.runfiles")
    (top := tmp_path / "top").mkdir()
    tools.run("tar", "-xf", tmp_path / "whole.tar", "-C", top)
    output(run(top / "preload", "marks"))
    assert not errors(tmp_path / "whole.tar")

    shutil.rmtree(next(top.glob("preload.runfiles/*nvidia_cusparse_cu12")))
    tools.run(*tar, tmp_path / "lossy.tar", "-C", top, ".")
    assert run(top / "preload", "marks").returncode
    assert "badly-packed" in [each["code"] for each in errors(tmp_path / "lossy.tar")]

    tools.run(*tar, tmp_path / "bare.tar", "-C", top, "preload")
    assert "include_runfiles = True" in refusal(torchld("check", tmp_path / "bare.tar"))


def test_zip_of_a_program(workspace, tmp_path):
    whole, lossy = built(workspace, "--build_python_zip") / "preload.zip", tmp_path / "lossy.zip"
    output(run(tools.bare_python(), whole, "marks"))
    assert not errors(whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(lossy, "w") as target:
        for member in source.infolist():
            if not member.filename.endswith("/libcusparse.so.12"):
                target.writestr(member, source.read(member))
    assert run(tools.bare_python(), lossy, "marks").returncode
    assert any("libcusparse.so.12" in each["message"] for each in errors(lossy))
