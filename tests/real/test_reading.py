"""Real wheels on which reading alone must reach the verdict of a real import."""

import pytest

from harness import stacks, tools
from harness.commands import imports
from harness.reading import check, errors, faults, only_error

exhaustive = pytest.mark.exhaustive


def less(roots, project):
    return [root for name, root in roots.items() if name != project]


def in_a_venv(folder, *pins):
    """Install the wheels as an installer does, with their data below the prefix."""
    tools.run(tools.python(), "-m", "venv", "--without-pip", folder)
    stacks.install(folder, *pins)
    return folder


@pytest.mark.parametrize(
    ("pin", "module", "lost"),
    [
        pytest.param("PyQt6==6.7.1", "PyQt6.QtCore", "pyqt6-qt6", marks=exhaustive),
        pytest.param("mip==3.0.0", "mip.cbc", "cbcbox", marks=exhaustive),
    ],
)
def test_lost_wheel_is_one_finding(pin, module, lost):
    roots = stacks.split(pin)
    assert imports(roots.values(), module) and not errors(*roots.values())
    assert not imports(less(roots, lost), module)
    (fault,) = faults(*less(roots, lost))
    assert fault["severity"] == "error" and fault["fix"].lower().startswith(f"add `{lost}")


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
