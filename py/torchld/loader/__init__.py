"""A model of the system's loader, and of where the wheels keep their libraries.

    roots -> search -> plan

It reads files and changes nothing. The launcher applies its plans, and the checker judges them.
"""
