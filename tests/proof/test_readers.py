"""The hand-written readers give what pyelftools and pefile give."""

import pefile
import pytest
from elftools.elf.elffile import ELFFile

from harness import stacks, tools, wine
from harness.marks import repeat
from torchld.formats.elf_symbols import Reference, Symbols, Version
from torchld.formats.pe_symbols import DllSymbols
from torchld.runtime.formats import elf, pe
from torchld.runtime.formats.file import parse_binary

# For each machine: its Debian package of binutils, their prefix, and the class and byte order.
ELF_MACHINES = {
    "x86_64": ("binutils", "", 64, "<"),
    "i686": ("binutils-i686-linux-gnu", "i686-linux-gnu-", 32, "<"),
    "powerpc": ("binutils-powerpc-linux-gnu", "powerpc-linux-gnu-", 32, ">"),
    "s390x": ("binutils-s390x-linux-gnu", "s390x-linux-gnu-", 64, ">"),
}
PROVIDER = """
.data
.globl first, older, newer, bare
.symver older, twice@V1
.symver newer, twice@@V2
first: older: newer: bare: .long 0
"""
VERSIONS = "V1 { first; twice; }; V2 { twice; } V1;"
USER = ".data; .weak spare; .symver old, twice@V1; .dc.a first, twice, old, bare, spare"


def files(roots, magic):
    for path in (path for root in roots for path in sorted(root.rglob("*"))):
        if path.is_file() and path.suffix not in (".py", ".h"):
            with path.open("rb") as file:
                if file.read(len(magic)) == magic:
                    yield path


def their_versions(theirs):
    """The versions that a file needs and defines, by index, and each symbol's own entry."""
    needs, defines, entries = map(
        theirs.get_section_by_name, (".gnu.version_r", ".gnu.version_d", ".gnu.version")
    )
    needed = {
        each["vna_other"]: Version(library.name, each.name)
        for library, versions in (needs.iter_versions() if needs else ())
        for each in versions
        if not each["vna_flags"] & 2  # Weak.
    }
    defined = {
        version["vd_ndx"]: next(names).name
        for version, names in (defines.iter_versions() if defines else ())
        if version["vd_ndx"] > 1
    }
    indices = [each["ndx"] for each in entries.iter_symbols()] if entries else None
    return needed, defined, indices and [each if isinstance(each, int) else 0 for each in indices]


def compare_elf(path):
    with path.open("rb") as stream:
        theirs = ELFFile(stream)
        if not (table := theirs.get_section_by_name(".dynsym")):
            return None
        tags = list(theirs.get_section_by_name(".dynamic").iter_tags())
        rows = [(each.name.encode(), each.entry) for each in table.iter_symbols()]
        needed, defined, indices = their_versions(theirs)
    strings = {
        name: [getattr(tag, name) for tag in tags if hasattr(tag, name)]
        for name in ("needed", "soname", "rpath", "runpath")
    }
    header, symbols = parse_binary(str(path), elf.read_header), parse_binary(str(path), Symbols)
    assert header.machine[:2] == (theirs.elfclass, "<" if theirs.little_endian else ">"), path
    assert list(header.needed) == strings["needed"], path
    assert [header.soname] == (strings["soname"] or [None]), path
    folders = "".join(strings["runpath"] or strings["rpath"])
    assert ":".join(header.runpath or header.rpath) == folders, path
    assert (symbols.needed_versions, symbols.defined_versions) == (needed, defined), path
    rows = [(*row, index) for row, index in zip(rows, indices or [0] * len(rows))]
    assert symbols.references == [
        Reference(name, needed.get(index & 0x7FFF))
        for name, entry, index in rows
        if entry.st_shndx == "SHN_UNDEF" and entry.st_info.bind == "STB_GLOBAL"
    ], path
    exported = [
        r for r in rows if r[1].st_shndx != "SHN_UNDEF" and r[1].st_info.bind != "STB_LOCAL"
    ]
    # A reference with no version gets a hidden definition only if that is of the first version.
    assert symbols.definitions == {name for name, _, index in exported if index <= 0x8002}, path
    tagged = [(name, defined[i & 0x7FFF]) for name, _, i in exported if i & 0x7FFF in defined]
    assert not symbols.find_unsatisfied(
        [Reference(name, Version("", tag)) for name, tag in tagged]
    ), path
    untagged = {name for name, _, index in exported if index & 0x7FFF not in defined}
    wrong = [Reference(name, Version("", "no such")) for name, _ in tagged if name not in untagged]
    assert symbols.find_unsatisfied(wrong) == wrong, path
    return header, symbols


def compare_pe(path):
    theirs = pefile.PE(path, fast_load=True, max_symbol_exports=1 << 20)
    theirs.parse_data_directories([pe.EXPORTS, pe.IMPORTS, pe.DELAY_IMPORTS])
    imports = [
        (entry.dll.decode(), [each.ordinal or each.name for each in entry.imports])
        for kind in ("IMPORT", "DELAY_IMPORT")
        for entry in getattr(theirs, f"DIRECTORY_ENTRY_{kind}", ())
    ]
    exports = {}
    for each in getattr(getattr(theirs, "DIRECTORY_ENTRY_EXPORT", None), "symbols", ()):
        library, _, name = (each.forwarder or b"").rpartition(b".")
        name = int(name[1:]) if name.startswith(b"#") else name
        target = each.forwarder and (pe.library_name(library.decode()), name)
        exports.update(dict.fromkeys(filter(None, (each.name, each.ordinal)), target))
    header, symbols = parse_binary(str(path), pe.read_header), parse_binary(str(path), DllSymbols)
    assert header.machine.number == theirs.FILE_HEADER.Machine
    assert header.machine.bits == (32 if theirs.PE_TYPE == pefile.OPTIONAL_HEADER_MAGIC_PE else 64)
    assert {*header.needed, *header.delayed} == {name.lower() for name, _ in imports}
    assert [(entry.spelling, names) for entry, names in symbols.imports] == imports, path
    assert symbols.exports == exports, path
    return header, symbols


@pytest.fixture(autouse=True)
def pefile_without_limits(monkeypatch):
    for limit in ("MAX_IMPORT_SYMBOLS", "MAX_IMPORT_NAME_LENGTH", "MAX_SYMBOL_NAME_LENGTH"):
        monkeypatch.setattr(pefile, limit, 1 << 20)


@pytest.mark.parametrize("hashes", ["gnu", "sysv"])
@pytest.mark.parametrize("machine", ELF_MACHINES)
def test_elf_files_of_each_class_and_byte_order(tmp_path, machine, hashes):
    package, prefix, *kind = ELF_MACHINES[machine]
    tools.system_packages({f"{prefix}ld": package})
    (tmp_path / "versions").write_text(VERSIONS)

    def build(name, source, *options):
        tools.run(f"{prefix}as", "-o", "code.o", input=f"{source}\n", cwd=tmp_path)
        link = ["-shared", f"--hash-style={hashes}", "-soname", name, "-o", name, "code.o"]
        tools.run(f"{prefix}ld", *link, *options, cwd=tmp_path)
        return compare_elf(tmp_path / name)

    _, provider = build("libprovider.so", PROVIDER, "--version-script=versions")
    header, user = build("libuser.so", USER, "libprovider.so", "-rpath", "$ORIGIN:/lib")
    assert list(header.machine[:2]) == kind and header.needed == ("libprovider.so",)
    wanted = {(each.name, each.version and each.version.name) for each in user.references}
    assert wanted == {(b"first", "V1"), (b"twice", "V1"), (b"twice", "V2"), (b"bare", None)}
    assert not provider.find_unsatisfied(user.references)


@pytest.mark.parametrize(("machine", "bits"), [("i686", 32), ("x86_64", 64)])
def test_pe_files_of_each_width_with_forwarders(tmp_path, machine, bits):
    prefix, underscore = f"{machine}-w64-mingw32-", "_" * (bits == 32)
    tools.system_packages({f"{prefix}ld": f"binutils-mingw-w64-{machine.replace('_', '-')}"})
    (tmp_path / "need.def").write_text("EXPORTS\nnamed\nnumbered @7 NONAME\n")
    (tmp_path / "own.def").write_text('EXPORTS\nwork\nahead = low.f\nfar = "low.#9"\n')
    source = ".globl @work; @work: call @named; call @numbered\n".replace("@", underscore)
    tools.run(f"{prefix}dlltool", "-d", "need.def", "-D", "Need.dll", "-l", "need.a", cwd=tmp_path)
    tools.run(f"{prefix}as", "-o", "code.o", input=source, cwd=tmp_path)
    tools.run(f"{prefix}ld", "-shared", "-o", "a.dll", "code.o", "own.def", "need.a", cwd=tmp_path)
    header, symbols = compare_pe(tmp_path / "a.dll")
    assert header.machine.bits == bits and symbols.imports[0][1] == [b"named", 7]
    forwarders = [symbols.exports[name] for name in (b"work", b"ahead", b"far")]
    assert forwarders == [None, ("low.dll", b"f"), ("low.dll", 9)]


@pytest.mark.real
@pytest.mark.parametrize(("megabytes", "count"), [(20, 120), repeat(10_000, 150)])
def test_every_elf_file_of_a_torch_stack(megabytes, count):
    """pyelftools needs half a minute for the few large files."""
    paths = files(stacks.newest().values(), b"\x7fELF")
    chosen = (path for path in paths if path.stat().st_size < megabytes * 1e6)
    compared = filter(None, map(compare_elf, chosen))
    assert sum(bool(symbols.needed_versions) for _, symbols in compared) > count


@pytest.mark.real
def test_every_pe_file_of_a_torch_stack_and_of_python():
    torch = stacks.split("torch==2.16.0", "torchvision==0.29.2", platform=stacks.WINDOWS).values()
    dlls = [*files(torch, b"MZ"), *wine.python_home().glob("*.dll")]
    has_forwarders = [any(compare_pe(path)[1].exports.values()) for path in dlls]
    assert len(dlls) > 60 and sum(has_forwarders) > 10
