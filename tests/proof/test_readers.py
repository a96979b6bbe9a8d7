"""The hand-written readers: equal to pyelftools and pefile on real files, safe on damaged ones."""

import io
import random

import pefile
import pytest
from elftools.elf.elffile import ELFFile

from harness import stacks
from harness.dll import compile_pe
from torchld.binaries import elf, pe
from torchld.binaries.elf_symbols import Symbols
from torchld.binaries.file import File, Unloadable, parse
from torchld.binaries.pe_symbols import DllSymbols


def files(roots, magic):
    for path in (path for root in roots.values() for path in sorted(root.rglob("*"))):
        if path.is_file() and path.suffix not in (".py", ".h"):
            with path.open("rb") as file:
                if file.read(len(magic)) == magic:
                    yield path


@pytest.mark.real
def test_every_elf_file_of_a_torch_stack():
    count = 0
    for path in files(stacks.newest(), b"\x7fELF"):
        with path.open("rb") as stream:
            theirs = ELFFile(stream)
            if not (table := theirs.get_section_by_name(".dynsym")):
                continue
            tags = list(theirs.get_section_by_name(".dynamic").iter_tags())
            rows = [(each.name.encode(), each.entry) for each in table.iter_symbols()]
        strings = {
            name: [getattr(tag, name) for tag in tags if hasattr(tag, name)]
            for name in ("needed", "soname", "rpath", "runpath")
        }
        header, symbols = parse(str(path), elf.read), parse(str(path), Symbols)
        assert list(header.needed) == strings["needed"], path
        assert [header.soname] == (strings["soname"] or [None]), path
        assert ":".join(header.runpath or header.rpath) == "".join(
            strings["runpath"] or strings["rpath"]
        )
        wanted = [(n, e.st_info.bind) for n, e in rows if e.st_shndx == "SHN_UNDEF"]
        assert [r.name for r in symbols.references] == [n for n, b in wanted if b == "STB_GLOBAL"]
        offered = {
            n for n, e in rows if e.st_shndx != "SHN_UNDEF" and e.st_info.bind != "STB_LOCAL"
        }
        assert symbols.definitions == offered, path
        count += 1
    assert count > 150


@pytest.mark.real
def test_every_pe_file_of_a_torch_stack(monkeypatch):
    for limit in ("MAX_IMPORT_SYMBOLS", "MAX_IMPORT_NAME_LENGTH", "MAX_SYMBOL_NAME_LENGTH"):
        monkeypatch.setattr(pefile, limit, 1 << 20)
    count = 0
    for path in files(
        stacks.split("torch==2.4.1", "torchvision==0.19.1", platform=stacks.WINDOWS), b"MZ"
    ):
        theirs = pefile.PE(path, fast_load=True, max_symbol_exports=1 << 20)
        theirs.parse_data_directories([pe.EXPORTS, pe.IMPORTS, pe.DELAY_IMPORTS])
        imports = [
            (entry.dll.decode(), [each.ordinal or each.name for each in entry.imports])
            for kind in ("IMPORT", "DELAY_IMPORT")
            for entry in getattr(theirs, f"DIRECTORY_ENTRY_{kind}", ())
        ]
        exports = getattr(getattr(theirs, "DIRECTORY_ENTRY_EXPORT", None), "symbols", ())
        header, symbols = parse(str(path), pe.read), parse(str(path), DllSymbols)
        assert header.machine.number == theirs.FILE_HEADER.Machine
        assert {*header.needed, *header.delayed} == {name.lower() for name, _ in imports}
        assert [(entry.spelling, names) for entry, names in symbols.imports] == imports, path
        assert set(symbols.exports) == {x for e in exports for x in (e.name, e.ordinal) if x}, path
        count += 1
    assert count > 40


def read_elf(file):
    symbols = Symbols(file)
    return elf.read(file), symbols.lacking(symbols.references), symbols.bound_at_load


def read_pe(file):
    return pe.read(file), DllSymbols(file).imports


@pytest.fixture(params=[read_elf, read_pe])
def sample(request, pristine_stack, tmp_path):
    """A function that reads bytes, and a healthy file for it."""
    path = pristine_stack.file("libcusparse.so.12")
    if request.param is read_pe:
        options = {"exports": ["g = b.h"], "imports": {"b.dll": ["i"]}, "delayed": ("c.dll", "j")}
        path = compile_pe(tmp_path / "a.dll", defines=["f"], **options)

    def read(data):
        try:
            return request.param(File(io.BytesIO(data), len(data), "a"))
        except Unloadable:
            return None

    return read, path.read_bytes()


def test_damage_gives_a_result_or_a_refusal(sample):
    (read, original), chance = sample, random.Random(1)
    offsets = [at for at, byte in enumerate(original) if byte]
    extremes = [b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\1", b"\x80"]
    outcomes = set()
    for _ in range(5000):
        data = bytearray(original)
        for at in chance.sample(offsets, chance.randint(1, 8)):
            patch = chance.choice([*extremes, chance.randbytes(2)])
            data[at : at + len(patch)] = patch
        outcomes.add(read(bytes(data)) is None)
    assert outcomes == {True, False}


def test_a_cut_file_is_refused_or_reads_as_the_whole(sample):
    read, original = sample
    whole = read(original)
    assert whole and all(
        read(original[:size]) in (None, whole) for size in range(0, len(original), 7)
    )
