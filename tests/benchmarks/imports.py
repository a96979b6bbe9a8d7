"""The whole check, against one Python that imports the same modules."""

from benchmarks.measure import compare, installed_torchld, process
from harness import stacks, tools

_LIST_MODULES = """
import sys
from torchld.checking import checks, request
from torchld.settings import Settings
print(*checks.with_graph(request.Request(sys.argv[1:], Settings()), lambda x: x.observed.results))
"""
_IMPORT = """
import contextlib, os, sys
for name in sys.argv[1:]:
    with contextlib.suppress(Exception):
        __import__(name)
os._exit(0)
"""
_NO_CACHE = {"TORCHLD_CACHE": 0}


def imports(scratch):
    """Both read the bytecode that the peer's first run writes."""
    torchld = installed_torchld(scratch)
    for name, stack, pairs in (("torch", stacks.newest, 7), ("vLLM", stacks.vllm, 5)):
        venv = scratch / name
        tools.run(tools.python(), "-m", "venv", "--without-pip", venv)
        stacks.merge(stack().values(), venv / "lib/python3.11/site-packages", headers=True)
        modules = tools.run(torchld.with_name("python"), "-c", _LIST_MODULES, venv).split()
        # Some of these wheels probe the network as they are imported.
        peer = process("unshare", "-rn", venv / "bin/python", "-c", _IMPORT, *modules)
        _, reader_memory = process(torchld, "check", "--no-live", venv, env=_NO_CACHE)()
        whole = process(torchld, "check", venv, env=_NO_CACHE)

        def ours(whole=whole, reader_memory=reader_memory):
            """The system gives only the largest process, so the checker's own memory is added."""
            seconds, memory = whole()
            return seconds, memory + reader_memory

        against = f"one Python that imports the same {len(modules)} modules"
        yield compare(f"check of a venv with {name}", ours, against, peer, pairs=pairs)
