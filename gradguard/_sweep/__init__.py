"""`gg.sweep`: a function's value and gradient over a range of inputs.

`sweep.py` is the way in. `inputs.py` makes the points, `evaluate.py` runs them, and `candidates.py` proposes more that
are likely to fail. `explain.py` diagnoses the failures, and `result.py` has what the user gets.
"""
