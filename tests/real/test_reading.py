"""Real wheels on which reading alone must reach the verdict of a real import."""

import pytest

from harness import corpus, images, stacks, tools
from harness.commands import imports, output, run, torchld
from harness.reading import check, errors, faults, only_error

exhaustive = pytest.mark.exhaustive


def less(roots, project):
    return [root for name, root in roots.items() if name != project]


def lock_of(roots, folder):
    folder.mkdir(exist_ok=True)
    (folder / "requirements.txt").write_text("".join(f"{root.name}\n" for root in roots))
    return folder / "requirements.txt"


def each_form(roots, folder):
    """Return the same wheels as a lock, as wheel files, and installed into a venv."""
    files, venv = stacks.wheel_files(roots, folder / "wheels"), folder / "venv"
    tools.run(tools.python(), "-m", "venv", "--without-pip", venv)
    install = ("--python", venv, "install", "--no-index", "--no-deps", "--no-compile")
    tools.run(tools.venv("pip"), "-m", "pip", *install, *files.iterdir())
    return lock_of(roots, folder), files, venv


@exhaustive
@pytest.mark.parametrize(
    ("pin", "code", "lost"),
    [
        ("PyQt6==6.7.1", "PyQt6.QtCore", "pyqt6-qt6"),
        ("mip==3.0.0", "mip; mip.Model(solver_name='CBC')", "cbcbox"),
    ],
)
def test_lost_wheel_is_one_finding_and_fix_adds_it(tmp_path, pin, code, lost):
    roots = stacks.split(pin)
    assert imports(roots.values(), code) and not errors(*roots.values())
    assert not imports(less(roots, lost), code)
    (fault,) = faults(*less(roots, lost))
    assert fault["severity"] == "error" and fault["fix"].lower().startswith(f"add `{lost}")
    lock, new = lock_of(less(roots, lost), tmp_path), tmp_path / "new.txt"
    output(torchld("fix", lock, "--python=3.11", f"--output={new}", env=corpus.FOR_FIX))
    assert imports(map(stacks.root, new.read_text().split()), code)


def test_deleted_library_whose_name_is_computed(tmp_path):
    roots = stacks.split("adbc-driver-sqlite==1.13.0")
    code = "adbc_driver_sqlite; adbc_driver_sqlite.connect()"
    assert imports(roots.values(), code) and check(*roots.values())["ok"]
    roots["adbc-driver-sqlite"] = stacks.merge([roots["adbc-driver-sqlite"]], tmp_path)
    (library,) = tmp_path.rglob("*.so")
    library.unlink()
    assert not imports(roots.values(), code)
    assert only_error(*roots.values())["library"] == library.name


def test_vendored_library_that_is_gone_from_record_too(tmp_path):
    roots, name = stacks.split("tblite==0.8.0"), "libblas-86127935.so.3.8.0"
    assert imports(roots.values(), "tblite.interface") and check(*roots.values())["ok"]
    roots["tblite"] = stacks.merge([roots["tblite"]], tmp_path)
    next(tmp_path.rglob(name)).unlink()
    record = next(tmp_path.glob("*.dist-info/RECORD"))
    rows = [row for row in record.read_text().splitlines(keepends=True) if name not in row]
    record.unlink()  # It is a hard link into the cache.
    record.write_text("".join(rows))
    assert not imports(roots.values(), "tblite.interface")
    assert only_error(*roots.values())["library"] == name


@exhaustive
def test_library_among_the_data_on_a_slim_image(tmp_path):
    roots = stacks.split("gmsh==4.15.0").values()
    image, root = images.built_with_umoci(tmp_path / "image", images.with_python())
    assert "libGLU.so.1" in images.import_inside(root, roots, "gmsh").stderr
    for path in each_form(roots, tmp_path):
        report = check(path, "--image", image)
        lacking = [each["library"] for each in report["findings"]]
        assert report["files"] == 1 and not report["ok"] and "libGLU.so.1" in lacking, path


@exhaustive
def test_packages_among_the_data(tmp_path):
    roots = stacks.split("scikit-learn-intelex==2026.2.0")
    assert not imports(roots.values(), "sklearnex")
    assert only_error(*roots.values())["code"] == "split-package"
    whole = each_form(roots.values(), tmp_path / "whole")
    output(run(whole[-1] / "bin/python", "-c", "import sklearnex"))
    assert all(check(path, "--python=3.11")["ok"] for path in whole)
    broken = each_form(less(roots, "daal"), tmp_path / "broken")
    assert "libonedal" in run(broken[-1] / "bin/python", "-c", "import sklearnex").stderr
    for path in broken:
        assert only_error(path, "--python=3.11")["fix"].startswith("Add `daal"), path


@exhaustive
def test_library_that_is_preloaded_under_another_file_name():
    roots = stacks.split("ngsolve==6.2.2608").values()
    assert imports(roots, "ngsolve") and check(*roots)["ok"]


@exhaustive
def test_wheel_that_extends_another_wheels_package(tmp_path):
    roots, code = stacks.split("itk-filtering==5.4.7").values(), "itk; itk.MedianImageFilter"
    assert not imports(roots, code) and only_error(*roots)["code"] == "split-package"
    merged = stacks.merge(roots, tmp_path)
    assert imports([merged], code) and check(merged)["ok"]
