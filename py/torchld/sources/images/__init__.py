"""Turns a container image, or a program's archive, into a folder with only what a check reads.

Nothing in it is run. Its links are resolved in memory, so none on the disk leads out of it.
"""
