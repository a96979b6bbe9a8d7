"""A model of the system's loader, and of where the wheels keep their libraries."""
