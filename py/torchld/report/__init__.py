"""Grades the faults, applies the settings to them, and puts them into words."""
