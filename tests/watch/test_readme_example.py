"""The README's warm rerun, on a small wheel that stands for torch."""

import re

from harness import tools
from harness.watching import WatchSession, save

README = (tools.REPOSITORY / "README.md").read_text()
SECTION = README.split("## Rerun a test after each edit")[1].split("\n## ")[0]
TEST = "import framework\ndef test_model(): assert framework.READY\n"


def without_figures(text):
    return re.sub(r"\d[\d.]+", "N", text).split()


def test_command_prints_what_is_shown(project):
    command = re.search(r"`(torchld run --watch .*?)`", SECTION)[1].split()
    shown = re.search(r"(?s)```text\n(.*?)```", SECTION)[1]
    project.wheel("framework", "READY = True")
    file = project.write("test_model.py", TEST)
    env = {**project.env, "PATH": tools.development_python().parent}
    with WatchSession(*command, cwd=project.folder, env=env) as session:
        printed = session.wait_until_warm()
        save(file, TEST + "\n")
        printed += session.read_until(r"the warm run .*\n")
    assert without_figures(printed) == without_figures(shown)
