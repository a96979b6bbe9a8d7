"""Turns a container image into a root folder that has only what a check reads.

Nothing in it is run. Its links are resolved in memory, so none on the disk leads out of it.
"""
