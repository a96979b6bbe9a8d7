"""A launch reads headers and never a library's body, and its shortcuts change no outcome."""

import os

import pytest

from harness.commands import launched, output, plain
from harness.small import CALL, OPENS_BY_NAME
from harness.tools import REPOSITORY
from harness.wheel import LOCKED, compile_elf

BODY = 'const char body[16 << 20] = "kernels";' + OPENS_BY_NAME
BYTES_READ = "print(open('/proc/self/io').read().split()[1])"
MOST = 4 << 20  # With all the Python that is read, a quarter of one library.


@pytest.mark.parametrize("way", ["preload", "env", "activate"])
def test_bytes_that_a_launch_reads(wheels, way):
    """Each large library can call `dlopen`, and has a namesake that it might ask for."""
    cudnn, app = wheels.add("cudnn", code=False), wheels.add("app", "cudnn")
    cudnn.library("nvidia/cudnn/lib/libcudnn_graph.so.9", source=BODY, runpath="$ORIGIN")
    cudnn.library("nvidia/cudnn/lib/libdep.so.1")
    app.library("app/lib/libdep.so.1", source=BODY)
    app.extension("app.core", needs=["libcudnn_graph.so.9"], source=BODY, runpath="$ORIGIN/lib")
    code, env = f"import app.core; {BYTES_READ}", wheels.host("libcudnn_newer.so.9")
    if way == "activate":
        code = f"import torchld; torchld.activate(); {code}"
        done = plain([*wheels.roots, REPOSITORY / "py"], "-c", code, env=env)
    else:
        done = launched(wheels.roots, "-c", code, strategy=way, env=env)
    assert int(output(done)) < MOST


@pytest.mark.parametrize("is_preloaded", [False, True])
def test_long_search_path_is_not_walked(wheels, is_preloaded):
    model = compile_elf(wheels.folder / "libmore.so")
    for number in range(70):
        wheels.add(f"more{number}", code=False).text(f"more{number}/README")
        os.link(model, wheels.roots[-1] / f"more{number}/libmore{number}.so")
    wheels.split()
    env = {"LD_PRELOAD": wheels.host()["LD_LIBRARY_PATH"] / "libdep.so.1"} if is_preloaded else {}
    done = launched(wheels.roots, "-c", CALL, env={**env, "LD_DEBUG": "libs"})
    assert "more0/libdep.so.1" not in done.stderr
    assert "is loaded already" in done.stderr if is_preloaded else output(done) == str(LOCKED)
