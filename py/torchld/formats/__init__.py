"""Bytes to values: what the checker reads of files, beyond the headers that a launch reads."""
