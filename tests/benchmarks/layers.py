"""`torchld layers` on the torch stack: packing it, and the rerun after an edit of the code."""

import os

from benchmarks.measure import compare, installed_torchld, process
from harness import stacks, tools

_PACK = "import sys; from torchld.layers import command; command.pack(*sys.argv[1:], ())"


def layers(scratch):
    """It needs 12 GB. Its venv has no interpreter at first, so that nothing is compiled."""
    torchld, venv, output = installed_torchld(scratch), scratch / "program", scratch / "output"
    site = venv / "lib/python3.11/site-packages"
    stacks.merge(stacks.newest().values(), site, headers=True, bytecode=False)
    (venv / "pyvenv.cfg").write_text("home = /usr/bin\n")
    env = {"XDG_CACHE_HOME": scratch}

    def afresh(run):
        def once():
            tools.remove(output)
            output.mkdir()
            os.sync()
            return run()

        return once

    pack = afresh(process(torchld.with_name("python"), "-c", _PACK, venv, output, env=env))
    tar = afresh(process("tar", "-cf", output / "all.tar", "-C", scratch, venv.name))
    yield compare("packing torch, without bytecode and the check", pack, "`tar -c`", tar, pairs=3)
    tools.remove(output)
    tools.run(tools.python(), "-m", "venv", "--without-pip", venv)
    (site / "train.py").write_text("import torch, torchvision\n")
    whole = process(torchld, "layers", venv, "--output", output, env=env)

    def edited():
        with (site / "train.py").open("a") as code:
            code.write("# An edit.\n")
        return whole()

    # Its first run writes the bytecode that the others read, as the layers have bytecode too.
    start = process(venv / "bin/python", "-m", "train", env={"PYTHONDONTWRITEBYTECODE": ""})
    what = "`torchld layers` and its check, after an edit of the code"
    yield compare(what, edited, "one start of the program", start, pairs=7)
