"""Two or three small wheels, for cases in which torch plays no part."""

from harness.wheel import FOREIGN, Wheel, compile_elf

CALL = "import ctypes, app.core; print(ctypes.CDLL(app.core.__file__).call_answer())"


class Wheels:
    def __init__(self, folder):
        self.folder, self.roots = folder, []

    def add(self, name, *requires, code=True):
        """A wheel without `code` holds only libraries."""
        wheel = Wheel(self.folder / "wheels" / name, name, "1.0", requires)
        self.roots.append(wheel.root)
        for module in ("__init__", "api") if code else ():
            wheel.text(f"{name}/{module}.py")
        return wheel

    def split(self, library="libdep.so.1", **options):
        """`app` links a library in `dep`, through a RUNPATH that assumes one site-packages."""
        app, dep = self.add("app", "dep"), self.add("dep", code=False)
        dep.library(f"dep/lib/{library}", defines=["answer"], **options)
        app.extension("app.core", needs=[library], calls=["answer"], runpath="$ORIGIN/../dep/lib")
        return app, dep

    def host(self, library="libdep.so.1"):
        """The variables of a host that has its own copy."""
        compile_elf(self.folder / "host" / library, defines=["answer"], mark=FOREIGN)
        return {"LD_LIBRARY_PATH": self.folder / "host"}
