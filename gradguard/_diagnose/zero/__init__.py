"""Why a leaf's gradient is all zero.

`explain.py` is the way in. `search.py` finds the operation that blocks the gradient, and `reasons.py` says why it does.
`details.py` adds the figures that a report shows. `piecewise.py`, `stationary.py`, `overflow.py`, `events.py` and
`tolerance.py` each look for one cause that this search can't see.
"""
