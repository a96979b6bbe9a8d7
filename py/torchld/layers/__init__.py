"""Packs a program as the layers of a container image, for `torchld layers` and for Bazel.

runfiles, or interpreter, selection and venvs -> entries -> exclusion -> plan
-> relocation -> bytecode -> tars and dockerfile
"""
