"""Starts the launcher in a child, then gives way to the `sitecustomize` that it shadows.

Any Python may inherit this through PYTHONPATH, so the syntax stays within what 2.7 reads. That
is why the annotations are comments.
"""

import os
import sys


def _start_launcher(folder):
    # type: (str) -> None
    # Only for a moment: the folder may be a site-packages that is none of this program's.
    sys.path.insert(0, os.path.normpath(folder + "/../../../.."))
    try:
        __import__("torchld")
    finally:
        del sys.path[0]
    from torchld import launcher

    launcher.hide_frames()
    from torchld.launcher import restart

    # `torchld run` asks for `env` this way if it cannot tell which Python a command will start.
    if restart.is_starting():
        restart.apply("site", os.environ.pop("_TORCHLD_STRATEGY", "preload"))
    launcher.start()


def _run_pth_files():
    # type: () -> None
    """Those of the venvs that `torchld run --path` names, unless Python has run them itself."""
    import site

    own = [os.path.realpath(each) for each in getattr(site, "getsitepackages", list)()]
    for folder in os.environ["_TORCHLD_SITES"].split(os.pathsep):
        if folder in sys.path and os.path.realpath(folder) not in own:
            site.addsitedir(folder)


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
sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != _folder]
try:
    if sys.version_info >= (3, 9):  # noqa: UP036
        _start_launcher(_folder)
    if "_TORCHLD_SITES" in os.environ:
        _run_pth_files()
finally:
    _run_shadowed()
