"""Describes where a program will run."""
