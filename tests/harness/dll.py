"""Builds small Windows wheels with mingw. As in `wheel`, a function returns its library's mark."""

import tempfile
from pathlib import Path

import pefile

from harness import tools, wine
from harness.wheel import LOCKED, Wheel

_GCC, _DLLTOOL = "x86_64-w64-mingw32-gcc", "x86_64-w64-mingw32-dlltool"
_MODULE = """
#include <Python.h>
static PyObject *call(PyObject *self, PyObject *none) { return PyLong_FromLong(BODY); }
static PyMethodDef methods[] = {{"call", call, METH_NOARGS}, {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "NAME", 0, -1, methods};
PyMODINIT_FUNC PyInit_NAME(void) { return PyModule_Create(&module); }
"""
OPENER = """
void *LoadLibraryA(const char *), *GetProcAddress(void *, const char *);
static int open_and_call(const char *name, const char *function) {
    void *library = LoadLibraryA(name);
    return library ? ((int (*)(void))GetProcAddress(library, function))() : -1;
}
"""
# GNU tools make delay imports that work, but do not list them in the header as Microsoft's do.
_DELAY_DIRECTORY = r"""
asm(".section .delay,\"dr\"; .long 1; .rva 1f; .long 0, 0; .rva 2f; .fill 11, 4, 0;"
    "2: .rva 3f; .fill 3, 4, 0; 3: .short 0; .asciz \"FUNCTION\"; 1: .asciz \"LIBRARY\"; .text");
"""


def compile_pe(
    path, *, defines=(), exports=(), imports=None, delayed=None, links=(), mark=LOCKED, source=""
):
    """Build a DLL, or for a name that ends in `.exe` a program.

    `exports` are further lines for its `.def` file, and `imports` gives such lines for each DLL
    that it needs. `delayed` is a DLL and the function that is imported from it late. `links` are
    DLLs to link against.
    """
    tools.system_packages({_GCC: "gcc-mingw-w64-x86-64-win32"})
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [f"int {name}(void) {{ return {mark}; }}" for name in defines]
    with tempfile.TemporaryDirectory() as scratch:
        scratch, inputs = Path(scratch), list(links)
        needs = [("-l", *need) for need in (imports or {}).items()]
        needs += [("-y", delayed[0], [delayed[1]])] if delayed else []
        for number, (kind, library, entries) in enumerate(needs):
            (scratch / "need.def").write_text("\n".join(["EXPORTS", *entries, ""]))
            inputs.append(f"{number}.a")
            tools.run(_DLLTOOL, "-d", "need.def", "-D", library, kind, inputs[-1], cwd=scratch)
            names = [entry.split()[0] for entry in entries]
            lines += [f"int {name}(void);" for name in names]
            lines.append(f"void *keep{number}[] = {{{', '.join(names)}}};")
        if delayed:
            lines.append(
                _DELAY_DIRECTORY.replace("LIBRARY", delayed[0]).replace("FUNCTION", delayed[1])
            )
        if defines or exports:
            (scratch / "own.def").write_text("\n".join(["EXPORTS", *defines, *exports, ""]))
            inputs.append("own.def")
        if "Python.h" in source:
            home = wine.python_home()
            inputs += ["-DMS_WIN64", f"-I{home / 'include'}", home / "libs/python311.lib"]
        (scratch / "main.c").write_text("\n".join([*lines, source]))
        kind = [] if path.suffix == ".exe" else ["-shared"]
        tools.run(_GCC, *kind, "-s", "-o", path, "main.c", *inputs, "-ldelayimp", cwd=scratch)
    if delayed:
        image = pefile.PE(data=path.read_bytes(), fast_load=True)
        (section,) = (each for each in image.sections if each.Name.startswith(b".delay"))
        directory = image.OPTIONAL_HEADER.DATA_DIRECTORY[13]
        directory.VirtualAddress, directory.Size = section.VirtualAddress, 64
        image.write(path)
    return path


class WindowsWheel(Wheel):
    def __init__(self, root, name, version="1.0", requires=(), tag="py3-none-win_amd64"):
        super().__init__(root, name, version, requires, tag)

    def library(self, relative, **options):
        return self.record(compile_pe(self.root / relative, **options))

    def extension(self, module, body="0", suffix=".cp311-win_amd64.pyd", **options):
        """A module whose function `call` returns the C expression `body`."""
        source = _MODULE.replace("NAME", module.rpartition(".")[2]).replace("BODY", body)
        return self.library(module.replace(".", "/") + suffix, source=OPENER + source, **options)
