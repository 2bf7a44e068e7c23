"""Why a leaf's gradient is all zero.

`explain.py` is the way in. `search.py` finds the operation that blocks the gradient, and `reasons.py` says why it does.
`overflow.py`, `events.py` and `tolerance.py` each look for one cause that this search can't see.
"""
