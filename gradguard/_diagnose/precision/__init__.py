"""Gradients that are right as formulas, and spoiled by rounding.

The gradient is replayed with a switch at each operation, which `arithmetic` gives its meaning. `errors` measures such
runs, and `search` finds the lines that matter. `mechanism` says how the digits are lost, and `remedy` proves an edit.
`blame` does all that for a step as it is, and `simulate` for a step in a narrower format.
"""
