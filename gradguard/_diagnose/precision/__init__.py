"""Gradients that are right as formulas, and spoiled by rounding.

The gradient is replayed with a switch at each operation that turns its rounding on or off (`arithmetic.py`). Runs with
only some switches on (`errors.py`) show which lines make the error (`search.py`). `mechanism.py` then says how the
digits are lost, and `edit.py` looks for an edit that keeps them. `blame.py` does all that for a step as it is, and
`simulate.py` for a step in a narrower format.
"""
