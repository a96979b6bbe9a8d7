"""The checker. It imports the runtime's search and plan, so what is checked is what is launched.

    inputs -> inventory -> scopes -> diagnosis -> waivers -> reports

`pipeline` runs these stages.
"""
