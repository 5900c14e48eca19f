"""Links a kernel's object file on Linux for x86-64, so that a process with a full cache need not load LLVM.

Loading LLVM takes some 50 MB. Kernels need little of its linker: they have no variables, and in the large
code model they refer to their constants and to the C library by absolute addresses alone.
"""

import ctypes
import functools
import mmap
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

# The names and the layouts are those of `elf.h`.
_MAGIC, _EM_X86_64 = b"\x7fELF\x02\x01", 62  # With 64 bits, little-endian.
_SHT_SYMTAB, _SHT_RELA, _SHT_X86_64_UNWIND = 2, 4, 0x70000001
_SHF_WRITE, _SHF_ALLOC = 1, 2
_SHN_UNDEF, _R_X86_64_64 = 0, 1
_HEADER, _SECTION, _SYMBOL, _RELOCATION = "<18xH20xQ12xH", "<4xIQ8xQQIIQ8x", "<I2xHQ8x", "<QIIq"
_MAP_FAILED = -1


class _Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class _Symbol(NamedTuple):
    name: str
    section: int
    value: int


class _Relocation(NamedTuple):
    section: int
    offset: int
    type: int
    symbol: int
    addend: int


def link(code: bytes, name: str) -> int | None:
    """The address of the function `name`, loaded for good. None leaves the file to LLVM's linker."""
    if sys.platform != "linux" or not code.startswith(_MAGIC):
        return None
    machine, table, count = struct.unpack_from(_HEADER, code)
    sections = [_Section(*row) for row in struct.iter_unpack(_SECTION, code[table:][: count * 64])]
    if machine != _EM_X86_64 or any(section.flags & _SHF_WRITE for section in sections):
        return None
    image, starts = _lay_out(code, sections)
    symbols = _symbols(code, sections)
    relocations = [each for each in _relocations(code, sections) if each.section in starts]
    if not all(each.type == _R_X86_64_64 and _is_found(symbols[each.symbol], starts) for each in relocations):
        return None
    base = _allocate(len(image))

    def address(symbol: _Symbol) -> int:
        if symbol.section == _SHN_UNDEF:
            return _c_function(symbol.name)
        return base + starts[symbol.section] + symbol.value

    for each in relocations:
        target = address(symbols[each.symbol]) + each.addend
        struct.pack_into("<q", image, starts[each.section] + each.offset, target)
    _install(bytes(image), base)
    return address(next(symbol for symbol in symbols if symbol.name == name))


def _content(code: bytes, section: _Section) -> bytes:
    return code[section.offset : section.offset + section.size]


def _lay_out(code: bytes, sections: Sequence[_Section]) -> tuple[bytearray, dict[int, int]]:
    """The sections that running needs, end to end, and by its index where each one starts."""
    image, starts = bytearray(), {}
    for index, section in enumerate(sections):
        # No exception passes through a kernel, so it needs no unwind table.
        if section.flags & _SHF_ALLOC and section.type != _SHT_X86_64_UNWIND:
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[index] = len(image)
            image += _content(code, section)
    return image, starts


def _symbols(code: bytes, sections: Sequence[_Section]) -> list[_Symbol]:
    (table,) = (section for section in sections if section.type == _SHT_SYMTAB)
    names = _content(code, sections[table.link])
    return [
        _Symbol(names[start : names.index(0, start)].decode(), section, value)
        for start, section, value in struct.iter_unpack(_SYMBOL, _content(code, table))
    ]


def _relocations(code: bytes, sections: Sequence[_Section]) -> list[_Relocation]:
    return [
        _Relocation(section.info, *row)
        for section in sections
        if section.type == _SHT_RELA
        for row in struct.iter_unpack(_RELOCATION, _content(code, section))
    ]


def _is_found(symbol: _Symbol, starts: dict[int, int]) -> bool:
    return hasattr(_libc(), symbol.name) if symbol.section == _SHN_UNDEF else symbol.section in starts


def _c_function(name: str) -> int:
    return ctypes.cast(_libc()[name], ctypes.c_void_p).value or 0


@functools.cache
def _libc() -> Any:
    """The symbols of this process, which include those of the C library and its mathematics."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def _allocate(size: int) -> int:
    """Pages that are never freed. Python frees an `mmap.mmap` on exit, when a thread may still be in it."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    base: int = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    if base == _MAP_FAILED:
        raise MemoryError("there is no memory for a kernel's code")
    return base


def _install(image: bytes, base: int) -> None:
    ctypes.memmove(base, image, len(image))
    if _libc().mprotect(base, len(image), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "the system refuses to make a kernel's code executable")
