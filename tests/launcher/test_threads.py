"""The first native load may come from any thread, and a fork may come at any moment."""

from harness.commands import launched, output, plain
from harness.small import CALL

FORKS = """
import os, signal, sys, threading, time
sys.setswitchinterval(1e-5)
(thread := threading.Thread(target=__import__, args=["app.core"])).start()
children = []
while not children or (thread.is_alive() and len(children) < 30):
    if not (child := os.fork()):
        signal.alarm(20)
        import other.core
        os._exit(0)
    children.append(child)
    time.sleep(0.0005)
print({os.waitpid(child, 0)[1] for child in children})
"""
RAW_THREAD = """
import _thread
(done := _thread.allocate_lock()).acquire()
_thread.start_new_thread(lambda: (__import__("app.core"), done.release()), ())
done.acquire()
import threading
print(threading.main_thread().ident == _thread.get_ident())
"""
FINDER_THAT_LOADS = """
import sys, threading, time
class Finder:  # Finders run under the import lock.
    def find_spec(name, *_):
        if name == "absent":
            started.set(), time.sleep(0.2), __import__("other.core")
sys.meta_path.insert(0, Finder)
started = threading.Event()
threading.Thread(target=lambda: started.wait() and __import__("app.core")).start()
try:
    import absent
except ImportError:
    print("done")
"""
SLOW_TORCH = """
import ctypes, time
time.sleep(0.5)
ctypes.CDLL(__path__[0] + "/lib/libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
ctypes.CDLL(__path__[0] + "/lib/libtorch_cpu.so")
"""
TORCH_IN_A_THREAD = """
import sys, threading, time
threading.Thread(target=__import__, args=["torch"]).start()
while "torch" not in sys.modules:
    time.sleep(0.001)
"""


def two_modules(wheels):
    for name in ("app", "other"):
        wheels.add(name).extension(f"{name}.core")
    return wheels.roots


def test_child_that_is_forked_during_the_first_load_can_load(wheels):
    roots = two_modules(wheels)
    assert output(plain(roots, "-c", FORKS)) == "{0}"
    assert {output(launched(roots, "-c", FORKS)) for _ in range(3)} == {"{0}"}


def test_first_load_in_a_raw_thread_leaves_the_main_thread_alone(wheels):
    assert output(launched(two_modules(wheels), "-c", RAW_THREAD)) == "True"


def test_load_under_the_import_lock_beside_another_threads_first_load(wheels):
    assert output(launched(two_modules(wheels), "-c", FINDER_THAT_LOADS, timeout=60)) == "done"


def test_extension_waits_for_another_threads_import_of_its_framework(wheels):
    torch = wheels.add("torch")
    torch.text("torch/__init__.py", SLOW_TORCH)
    torch.library("torch/lib/libtorch_global_deps.so", source="int blas = 7;")
    torch.library(
        "torch/lib/libtorch_cpu.so", source="extern int blas; int answer() { return blas; }"
    )
    wheels.add("app", "torch").extension("app.core", needs=["libtorch_cpu.so"], calls=["answer"])
    assert plain(wheels.roots, "-c", TORCH_IN_A_THREAD + CALL).returncode
    assert output(launched(wheels.roots, "-c", TORCH_IN_A_THREAD + CALL)) == "7"
