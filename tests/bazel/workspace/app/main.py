"""Does what its first argument names."""

import multiprocessing
import os
import signal
import subprocess
import sys


def marks():
    import torchvision

    return sorted({*torchvision.torch.marks().values(), torchvision.torch.helper()})


def children():
    results = []
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            results += pool.apply(marks)
    child = subprocess.check_output([sys.executable, __file__, "marks"], text=True)
    return sorted(set(results)), child.strip()


def portrait():
    print(sys.argv, __name__, __file__, __doc__, sys.path[0], sorted(globals()), __spec__)
    print(sys.modules["__main__"].__dict__ is globals(), os.environ.get("PASSED_ON"))
    print(sys.stdin.read(), flush=True)
    if "exit" in sys.argv:
        sys.exit(7)
    if "signal" in sys.argv:
        os.kill(os.getpid(), signal.SIGTERM)
    raise KeyboardInterrupt if "interrupt" in sys.argv else ValueError("mine")


def strategy():
    return "strategy env" if "cudnn" in os.environ.get("LD_LIBRARY_PATH", "") else "preload"


def modules():
    from importlib.util import find_spec

    import torchld

    names = ("py", "packaging", "torchld.checker", "torchld.settings")
    return torchld.__version__, [name for name in names if ".runfiles" in str(find_spec(name))]


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
