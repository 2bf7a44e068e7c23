"""Patches for gradients that are finite, but zero or wrong.

`search.py` leads. It gets `Repair`s from one module for each kind of fault, and runs the user's source with each:

    rules.py         a custom derivative rule
    quantisers.py    a rounding that passes no gradient
    ties.py          a guard or a kink, exactly where it switches
    cuts.py          a `stop_gradient`, or a clip that keeps a formula from overflowing
    overflow.py      a 16-bit value that overflows
    outside.py       code that the user only calls

`judge.py` then compares the result with the finite differences of `differences.py`, here and at other inputs.
"""
