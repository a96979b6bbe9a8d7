"""All that is particular to Linux: ELF files, and how glibc finds and loads them."""
