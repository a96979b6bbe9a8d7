"""Reads a package's own Python, without running it, for how it gets to its native files.

    modules -> trace (with conditions and guards) -> a `Reach` for each import and each load

Only files that fail are asked about, so a healthy install pays little for this.
"""
