"""The checker. It judges the plans that the launcher would apply.

    analysis (scopes, symbol tables) -> rules -> faults -> roles -> grading

A fault is data. `reports` puts it into words.
"""
