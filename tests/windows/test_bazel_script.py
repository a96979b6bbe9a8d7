"""The batch file that starts a Bazel check on Windows, with a checker that prints its arguments."""

import pytest

from harness import tools, wine

TEMPLATE = (tools.REPOSITORY / "rules/private/check.bat.tpl").read_text()


@pytest.mark.parametrize("way", ["beside the script", "TEST_SRCDIR", "manifest"])
def test_finds_the_checker_and_passes_everything_on(tmp_path, way):
    folder = tmp_path / "with space"
    tree = folder / ("other.runfiles" if way == "TEST_SRCDIR" else "t.check.bat.runfiles")
    checker = folder / "built" if way == "manifest" else tree / "rules/checker"
    checker.mkdir(parents=True)
    tree.mkdir(exist_ok=True)
    (checker / "__main__.py").write_text("import sys; print(*sys.argv[1:], sep='|'); sys.exit(3)")
    (tree / "MANIFEST").write_text(f"rules/other Z:/other\nrules/checker Z:{checker}\n")
    python = wine.windows_path(wine.python_home() / "python.exe")
    text = TEMPLATE.format(
        checker="rules/checker", python=f'"{python}"', listing='"_main/t.listing"'
    )
    (folder / "t.check.bat").write_text(text)
    done = wine.run("cmd", "/c", "t.check.bat", "-v", cwd=folder, env={"TEST_SRCDIR": f"Z:{tree}"})
    assert done.stdout.strip() == f"test|{wine.windows_path(tree)}|_main/t.listing|-v", done.stderr
    assert done.returncode == 3
