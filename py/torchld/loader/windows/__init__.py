"""All that is particular to Windows: PE files, and how it finds and loads DLLs."""
