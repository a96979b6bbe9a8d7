"""Reads the GNU hash table of an ELF file, in which glibc looks up a symbol by its name."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, repeat

from torchld.runtime.formats import elf
from torchld.runtime.formats.file import MAX_SYMBOLS

_MASK = 0xFFFFFFFF
_BLOCK_BYTES = 256
_POWERS_OF_33 = list(accumulate(repeat(33, _BLOCK_BYTES), lambda a, b: a * b & _MASK, initial=1))


class HashTable:
    """The `DT_GNU_HASH` table, which finds a symbol without reading the names of the others."""

    def __init__(self, image: elf.ElfImage, address: int) -> None:
        """Read the table at `address`. Raise `Unloadable` if it is damaged."""
        bucket_count, self._first_index, bloom_words = image.unpack("III", address)
        buckets_address = address + 16 + bloom_words * image.machine.bits // 8
        chains_address = buckets_address + 4 * bucket_count
        self._buckets = unpack_integers(image, "I", image.data(buckets_address, 4 * bucket_count))
        self.symbol_count = 0  # It stays 0 if the file defines no symbol.
        last = max(self._buckets, default=0)
        if last and last >= self._first_index:
            # Follow the last chain to its end, which is the last symbol of the file.
            base = chains_address - 4 * self._first_index
            while last <= MAX_SYMBOLS and not image.unpack("I", base + 4 * last)[0] & 1:
                last += 1
            self.symbol_count = last + 1
        chains = b""
        if 0 < self.symbol_count <= MAX_SYMBOLS:
            chains = image.data(chains_address, 4 * (self.symbol_count - self._first_index))
        self._chains = unpack_integers(image, "I", chains)

    def find_candidates(self, names: Iterable[bytes]) -> Iterator[tuple[bytes, int]]:
        """Yield each name with the index of each symbol that has the same hash.

        Two names can have one hash, so the caller must still compare the names.
        """
        if not self.symbol_count:
            return
        buckets = self._buckets
        chains = self._chains
        first = self._first_index
        bucket_count = len(buckets)
        for name in names:
            name_hash = _gnu_hash(name)
            index = buckets[name_hash % bucket_count]
            while index and index >= first:
                word = chains[index - first]
                if word ^ name_hash <= 1:  # They are equal, apart from the lowest bit.
                    yield name, index
                index = 0 if word & 1 else index + 1  # The lowest bit ends a chain.


def unpack_integers(image: elf.ElfImage, code: str, data: bytes) -> array[int]:
    """Decode integers in the file's byte order. `code` is a type code of the `array` module."""
    values = array(code, data)
    if (image.machine.byte_order == "<") != (sys.byteorder == "little"):
        values.byteswap()
    return values


@lru_cache(1 << 16)
def _gnu_hash(name: bytes) -> int:
    """Return the GNU hash of a name, which is `value = value * 33 + byte` for each byte.

    A Python loop over the bytes would be slow. `int(digits, 33)` computes the same kind of sum in
    C, so it is applied once to the high and once to the low hex digits of the bytes.
    """
    value = 5381
    for start in range(0, len(name), _BLOCK_BYTES):
        digits = name[start : start + _BLOCK_BYTES].hex()
        block = 16 * int(digits[::2], 33) + int(digits[1::2], 33)
        value = value * _POWERS_OF_33[len(digits) // 2] + block & _MASK
    return value
