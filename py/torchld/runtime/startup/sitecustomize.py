"""Starts the launcher in a child, then gives way to the `sitecustomize` that it shadows.

Any Python may inherit this through PYTHONPATH, so the syntax stays within what 2.7 reads. That
is why the annotations are comments.
"""

import os
import sys


def _start_launcher(folder):
    # type: (str) -> None
    if "torchld" not in sys.modules:
        # By location: the folder above may be a site-packages that is none of this program's.
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec("torchld", [os.path.normpath(folder + "/../../..")])
        if not (spec and spec.loader):
            return
        module = sys.modules["torchld"] = type(sys)("torchld")
        module.__spec__, module.__loader__, module.__package__ = spec, spec.loader, "torchld"
        module.__file__, module.__path__ = spec.origin, spec.submodule_search_locations or []
        spec.loader.exec_module(module)
    from torchld.runtime import hook

    hook.install()


def _run_shadowed():
    # type: () -> None
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
try:
    if sys.version_info >= (3, 9):  # noqa: UP036
        _start_launcher(_folder)
finally:
    _run_shadowed()
