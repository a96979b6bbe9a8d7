"""Packs a program as the layers of a container image, for `torchld layers` and for Bazel.

runfiles, or selection and venvs -> entries -> exclusion -> plan -> tars
"""
