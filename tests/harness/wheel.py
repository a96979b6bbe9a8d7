"""Builds small wheels with gcc.

Each function in a library is `int f(void)`, and returns the library's `mark`. That number tells a
test which copy of a library was loaded: the locked one, or a foreign one from the host.
"""

import base64
import functools
import hashlib
import os
import re
import shutil
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from harness import tools

EXTENSION = sysconfig.get_config_var("EXT_SUFFIX")
LOCKED, FOREIGN = 1, 2

_MODULE = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "NAME"};
PyMODINIT_FUNC PyInit_NAME(void) { return PyModule_Create(&module); }
"""
_OPENER = """
#include <dlfcn.h>
int FUNCTION(void) {
    void *library = dlopen("LIBRARY", RTLD_NOW);
    return library ? ((int (*)(void))dlsym(library, "TARGET"))() : -1;
}
"""


def compile_elf(
    path,
    *,
    defines=(),
    calls=(),
    opens=(),
    needs=(),
    rpath=None,
    runpath=None,
    soname=True,
    version=None,
    mark=LOCKED,
    source="",
    flags=("-shared",),
    compiler="gcc",
):
    """Build a library.

    It has a function for each name in `defines`, and any C code that you pass as `source`.
    Each of `calls` is imported, and gets a function `call_NAME`. Each of `opens`, a pair of
    library and function, gets `open_FUNCTION`, which goes through `dlopen`. A need is a soname,
    or a library to link against for its symbol versions.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    lines = [source, *(f"int {name}(void) {{ return {mark}; }}" for name in defines)]
    lines += [f"int {name}(void); int call_{name}(void) {{ return {name}(); }}" for name in calls]
    for library, function in opens:
        opener = _OPENER.replace("FUNCTION", f"open_{function}").replace("TARGET", function)
        lines.append(opener.replace("LIBRARY", library))
    link = ["--no-as-needed"]
    if soname:
        link += ["-soname", path.name if soname is True else soname]
    if rpath or runpath:
        link += [f"--{'dis' if rpath else 'en'}able-new-dtags", "-rpath", rpath or runpath]
    command = (compiler, *flags, *(word for each in link for word in ("-Xlinker", each)))
    # A file that the command names may have changed since the last call.
    names_files = any(isinstance(each, Path) for each in needs) or "/" in str(flags)
    build = _build if names_files else _build_once
    path.write_bytes(build(command, "\n".join(lines), path.name, version, tuple(needs)))
    path.chmod(0o755)
    return path


def _build(command, source, name, version, needs):
    """Run the compiler, and return the bytes of the file that it makes."""
    with tempfile.TemporaryDirectory() as scratch:
        link = []
        if version:
            Path(scratch, "versions").write_text(f"{version} {{ global: *; }};")
            link += ["--version-script", f"{scratch}/versions"]
        for number, need in enumerate(needs):
            if not isinstance(need, Path):
                need = compile_elf(Path(scratch, str(number), "stub.so"), soname=need, flags=_STUB)
            link.append(need)
        (output := Path(scratch, "output", name)).parent.mkdir()
        options = ["-fPIC", f"-I{sysconfig.get_path('include')}", "-o", output, "-xc", "-"]
        options += [word for each in link for word in ("-Xlinker", each)]
        tools.run(*command, *options, input=source)
        return output.read_bytes()


# Hundreds of tests build the same few libraries.
_build_once = functools.cache(_build)
_STUB = ("-shared", "-nostdlib")


class Wheel:
    """An installed wheel in an import root of its own."""

    def __init__(self, root, name, version, requires=(), tag="py3-none-linux_x86_64"):
        self.root = Path(root)
        self.info = self.root / f"{name.replace('-', '_')}-{version}.dist-info"
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {each}" for each in requires]
        self.text(self.info / "METADATA", "\n".join(lines) + "\n")
        self.text(self.info / "WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")

    def text(self, relative, content=""):
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        return self.record(path)

    def library(self, relative, **options):
        """Compile a library at this path. The options are those of `compile_elf`."""
        return self.record(compile_elf(self.root / relative, **options))

    def extension(self, module, suffix=EXTENSION, **options):
        """Compile an extension module, such as "app.core", with the options of `compile_elf`."""
        source = _MODULE.replace("NAME", module.rpartition(".")[2]) + options.pop("source", "")
        path = module.replace(".", "/") + suffix
        return self.library(path, soname=False, source=source, **options)

    def program(self, relative, body, **options):
        """Compile a program whose `main` has this C code, with the options of `compile_elf`."""
        flags = ("-Wl,--allow-shlib-undefined",)
        source = f"{options.pop('source', '')}\nint main(void) {{ {body} }}"
        return self.library(relative, soname=False, source=source, flags=flags, **options)

    def record(self, path, *more):
        """List all that is in the root, and these files, which may be outside it."""
        rows = [f"{self.info.name}/RECORD,,"]
        for file in sorted({*self.root.rglob("*"), path, *more}):
            if file.is_file() and file.name != "RECORD":
                data = file.read_bytes()
                digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
                name = os.path.relpath(file, self.root)
                rows.append(f"{name},sha256={digest.decode()},{len(data)}")
        (self.info / "RECORD").write_text("\n".join(rows) + "\n")
        return path


def set_machine(path, number):
    data = bytearray(path.read_bytes())
    data[18:20] = number.to_bytes(2, "little")
    path.write_bytes(data)


def pack(root, folder):
    """The `.whl` of an import root."""
    info = next(Path(root).glob("*.dist-info"))
    tag = re.search(r"Tag: (\S+)", (info / "WHEEL").read_text())[1]
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, f"{info.name.removesuffix('.dist-info')}-{tag}.whl")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(Path(root).rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                archive.write(file, file.relative_to(root))
    return path


def merge(roots, folder):
    """Install import roots over each other, as pip would."""
    for root in roots:
        shutil.copytree(root, folder, dirs_exist_ok=True)
    return Path(folder)
